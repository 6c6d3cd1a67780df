"""Exports from before RabbitMQ 3.6.1 do not say how their passwords were hashed."""

from leveret.broker.access.passwords import hash_password
from tests.support.operator import Operator


def test_the_version_of_an_export_tells_the_algorithm(managed, unique):
    with Operator(managed) as operator:
        for origin, algorithm, logs_in in [
            ({"rabbit_version": "3.5.7"}, "md5", True),
            ({"rabbitmq_version": "3.0.4"}, "md5", True),
            ({"rabbit_version": "3.6.0"}, "sha256", True),
            ({"rabbit_version": "3.10.8"}, "sha256", True),
            ({"rabbit_version": "3.10.8"}, "md5", False),
            ({}, "md5", False),
        ]:
            name = unique()
            user = {"name": name, "password_hash": hash_password(b"secret", algorithm), "tags": ""}
            operator.call("POST", "definitions", body=origin | {"users": [user]})
            operator.permit(name)
            if logs_in:
                assert operator.connect(name).is_open
            else:
                assert "ACCESS_REFUSED" in operator.refusal(name)
