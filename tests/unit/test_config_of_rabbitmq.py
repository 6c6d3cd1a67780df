"""What RabbitMQ's set-ups say works, has no effect, or is refused by name. None of it is a typo."""

import contextlib
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from leveret.broker.cli.config import config
from leveret.broker.config.assignments import Refusals
from leveret.broker.core.settings import DefaultLimits, DefaultPolicy, DefaultUser
from tests.unit.test_config import complaint, load, write

SCHEMA_KEYS = Path(__file__).with_name("rabbitmq-keys.txt").read_text().partition("\n")[2].split()
BACKEND = "cluster_formation.peer_discovery_backend"
SIZE = "cluster_formation.target_cluster_size_hint"
NODE = "cluster_formation.classic_config.nodes"

# RabbitMQ's own defaults that have no key of the same name in rabbitmq.conf.
ADVANCED = """[{rabbit, [
    {num_tcp_acceptors, 10}, {num_ssl_acceptors, 10}, {backing_queue_module, rabbit_variable_queue},
    {msg_store_file_size_limit, 16777216}, {msg_store_credit_disc_bound, {4000, 800}},
    {server_properties, []}, {trace_vhosts, []}, {ssl_apps, [asn1, crypto, public_key, ssl]},
    {classic_queue_flow_control, true}, {credit_flow_default_credit, {400, 200}},
    {quorum_commands_soft_limit, 32}, {quorum_cluster_size, 3}, {channel_operation_timeout, 15000},
    {cluster_nodes, {[], disc}}, {config_entry_decoder, [{passphrase, undefined}]},
    {disk_monitor_failure_retries, 10}, {disk_monitor_failure_retry_interval, 120000},
    {default_consumer_prefetch, {false, 0}}, {channel_tick_interval, 60000},
    {writer_gc_threshold, 1000000000}, {tracking_execution_timeout, 15000},
    {stream_messages_soft_limit, 256}, {track_auth_attempt_source, false},
    {dead_letter_worker_consumer_prefetch, 32}, {vhost_process_reconciliation_enabled, true},
    {permit_deprecated_features, #{global_qos => true, transient_nonexcl_queues => true}}]},
  {rabbitmq_management, [{http_log_dir, none}, {load_definitions, none}, {cors_allow_origins, []},
    {cors_max_age, 1800}, {management_db_cache_multiplier, 5}, {stats_event_max_backlog, 250}]},
  {rabbitmq_management_agent, [{rates_mode, basic}]}]."""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_key_of_the_schemas_is_taken_or_refused_by_name():
    keys = [re.sub(r"\$\w+", "x", key) for key in SCHEMA_KEYS]
    with pytest.raises(Refusals) as caught:
        load("".join(f"{key} = 1\n" for key in keys))
    assert [line for line in caught.value.lines if "unknown key" in line] == []
    for line in caught.value.lines:
        assert keys[int(line.split(":")[1]) - 1] in line


def test_rabbitmqs_defaults_as_terms_change_nothing():
    plain = load().settings
    write("advanced.config", ADVANCED)
    assert load().settings == plain


def test_the_newer_names_of_two_limits():
    settings = load("max_connections = 7\nmax_channels_per_connection = 8").settings
    assert (settings.connection_max, settings.channel_max) == (7, 8)


DEFAULTS = r"""
default_users.a\.b.password = pw
default_users.a\.b.tags = management, monitoring
default_users.a\.b.read = ^r
default_policies.operator.cap.vhost_pattern = ^t
default_policies.operator.cap.message_ttl = 1h30m
default_policies.operator.cap.max_length_bytes = 1MB
default_limits.vhosts.b.max_queues = 2
default_limits.vhosts.a.pattern = ^t
default_limits.vhosts.a.max_connections = 1
protected_users.root = true
message_interceptors.incoming.set_header_timestamp.overwrite = false
"""
DEFAULTS_AS_TERMS = """[{rabbit, [
    {default_users, [{<<"a.b">>, [{<<"password">>, <<"pw">>}, {<<"read">>, "^r"},
        {<<"tags">>, [management, monitoring]}]}]},
    {default_policies, [{operator, [{<<"cap">>, [{<<"vhost_pattern">>, "^t"},
        {<<"message_ttl">>, 5400000}, {<<"max_length_bytes">>, 1048576}]}]}]},
    {default_limits, [{vhosts, [{<<"a">>, [{<<"pattern">>, "^t"}, {<<"max_connections">>, 1}]},
        {<<"b">>, [{<<"max_queues">>, 2}]}]}]},
    {protected_users, [<<"root">>]},
    {incoming_message_interceptors, [{set_header_timestamp, false}]}]}]."""


@pytest.mark.parametrize(("keys", "terms"), [(DEFAULTS, ""), ("", DEFAULTS_AS_TERMS)])
def test_the_defaults_of_vhosts_in_either_syntax(keys, terms):
    write("advanced.config", terms)
    configuration = load(keys)
    settings, tags = configuration.settings, ["management", "monitoring"]
    assert settings.default_users == [DefaultUser(".*", "a.b", tags, (".*", ".*", "^r"), "pw")]
    limits = {"message-ttl": 5_400_000, "max-length-bytes": 1 << 20}
    assert settings.default_policies == [DefaultPolicy("^t", "cap", ".*", "all", limits)]
    assert settings.default_limits == [
        DefaultLimits("^t", {"max-connections": 1}),
        DefaultLimits(".*", {"max-queues": 2}),
    ]
    assert (settings.protected_users, settings.stamp_overwrites_time) == ({"root"}, False)
    assert "pw" not in [value.shown for value in configuration.values.values()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("default_users.app.pasword = x", "did you mean 'default_users.app.password'?"),
        ("default_policies.operator.p.expires = 1 day", "must be a duration such as"),
        ("default_policies.operator.p.expires = 0s", "from 1 to"),
        ("default_policies.operator.p.queue_pattern = ^a", "the default policy 'p' sets no limit"),
        ("default_limits.vhosts.a.pattern = (", "must be a regular expression"),
    ],
)
def test_a_default_that_could_not_be_applied_is_refused_at_the_start(text, expected):
    assert expected in complaint(text)


@pytest.mark.parametrize(
    ("text", "node", "is_alone"),
    [
        (
            f"{BACKEND} = rabbit_peer_discovery_k8s\ncluster_formation.k8s.host = h\n{SIZE} = 1",
            "a@b",
            True,
        ),
        (f"{BACKEND} = k8s", "rabbit@mq-0.mq.svc", True),
        (f"{BACKEND} = k8s", "rabbit@mq-10.mq.svc", False),
        (f"{BACKEND} = k8s\ncluster_formation.k8s.ordinal_start = 1", "rabbit@mq-1", True),
        (f"{BACKEND} = k8s\ncluster_formation.k8s.seed_node = rabbit@old-0", "rabbit@mq-0", False),
        (f"{BACKEND} = k8s\n{SIZE} = 3", "rabbit@mq-0", False),
        (f"{BACKEND} = dns", "rabbit@mq-0", False),
        (f"{BACKEND} = classic_config\n{NODE}.1 = rabbit@one", "rabbit@one", True),
        (f"{NODE}.1 = rabbit@one\n{NODE}.2 = rabbit@two", "rabbit@one", False),
        (f"{NODE}.1 = rabbit@two\ncluster.url = postgresql:///db", "rabbit@one", True),
    ],
)
def test_discovery_is_harmless_only_if_it_leaves_the_node_alone(text, node, is_alone):
    with contextlib.nullcontext() if is_alone else pytest.raises(Refusals, match="clustering"):
        assert load(text, {"RABBITMQ_NODENAME": node}).without_effect


def test_peers_in_terms_are_refused_too():
    write("advanced.config", "[{rabbit, [{cluster_nodes, {['a@b', 'c@d'], disc}}]}].")
    assert "names another node" in complaint()


def test_plugins_that_were_only_dependencies_have_no_effect():
    write("enabled_plugins", "[amqp_client,cowboy,sockjs,rabbitmq_management].")
    assert {"plugins.cowboy", "plugins.sockjs"} < load().without_effect.keys()


def test_every_refusal_is_listed_at_once():
    text = "hartbeat = 1\nno value\nheartbeat = x\na = $(ABSENT)\namqp1_0.x = /\n" + f"{SIZE} = 3"
    write("advanced.config", "[{rabbit")
    write("enabled_plugins", "[rabbitmq_sharding,rabbitmq_tracing].")
    env = {"RABBITMQ_SSL_KEYFILE": "k"}
    assert complaint(text, env).endswith("(`leveret config` lists 9 more)")
    result = CliRunner().invoke(config, ["--config", "."], env=env)
    assert (result.exit_code, len(result.output.splitlines())) == (1, 10)
    sources = [f"rabbitmq.conf:{line}:" for line in range(1, 7)]
    for word in (*sources, "advanced.config", "_sharding", "_tracing", "RABBITMQ_SSL_KEYFILE"):
        assert word in result.output
