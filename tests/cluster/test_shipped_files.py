"""Nodes are started with the variables that the compose file and the manifest give them."""

import re
from pathlib import Path

import pika
import yaml

from tests.support.daemon import Daemon

REPOSITORY = Path(__file__).parents[2]


def roles_of_nodes_with(variables, tmp_path, login):
    """Each is a plain `leveret serve`."""
    first, second = (Daemon(tmp_path / str(n), env=each) for n, each in enumerate(variables))
    with first, second:
        url = second.url.replace("guest:guest", login)
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            connection.channel().queue_declare("through-the-standby", durable=True)
        return [re.search("this node leads|standing by.*", node.log)[0] for node in (first, second)]


def test_the_compose_file(postgres, tmp_path):
    text = (REPOSITORY / "docker/cluster.yaml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{\w+:[-?](.*?)\}", r"\1", text))["services"]
    database = {"LEVERET_CLUSTER": postgres.new_database()}
    variables = [services[name]["environment"] for name in ("one", "two")]
    assert all(database.keys() <= each.keys() for each in variables)
    roles = roles_of_nodes_with([each | database for each in variables], tmp_path, "guest:guest")
    assert roles == ["this node leads", "standing by; node 'one' leads"]


def test_the_manifest(postgres, tmp_path):
    *_, nodes = yaml.safe_load_all((REPOSITORY / "packaging/kubernetes.yaml").read_text())
    [container] = nodes["spec"]["template"]["spec"]["containers"]
    secret = {"database": postgres.new_database(), "user": "app", "password": "secret"}

    def value(variable, number):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                return secret[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return f"leveret-{number}"
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return f"127.0.7.{number + 1}"
        return variable["value"]

    variables = [{each["name"]: value(each, n) for each in container["env"]} for n in range(2)]
    roles = roles_of_nodes_with(variables, tmp_path, "app:secret")
    assert roles == ["this node leads", "standing by; node 'leveret-0' leads"]
