"""A folder of files means what it does to RabbitMQ. tests/reference proves these values there."""

from pathlib import Path

import pytest

from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.configuration import Configuration, Flags

VARIABLES = {"SITE": "eu#1", "NESTED": "<$(SITE)>", "EMPTY": "", "heartbeat": "99"}
REFUSED = "refused"
MEMORY, DISK = "vm_memory_high_watermark", "disk_free_limit"
TLS = "listeners.ssl.default = 5671\nssl_options.certfile = cert.pem\n"


def terms(text):
    return f"[{{rabbit, [{text}]}}].\n"


# The files, or the text of rabbitmq.conf alone, and what they make of RabbitMQ's settings.
CASES = [
    # Quotes and comments.
    (r"default_pass = 'a\\b'", {"default_pass": r"a\\b"}),
    ("default_pass = 'a\\'\n", {"default_pass": "a\\"}),
    ("default_pass = ' a#b ' # why", {"default_pass": " a#b "}),
    ("default_pass = '''abc'''", {"default_pass": "abc"}),
    ("default_pass = '''it's'''# why", {"default_pass": "it's"}),
    (
        "default_pass = '''\n a\n#b\n\n'''\nheartbeat = 5",
        {"default_pass": " a\n#b", "heartbeat": 5},
    ),
    ("default_pass = 'a\nheartbeat = 5\n'", {"default_pass": "a\nheartbeat = 5\n"}),
    ("default_pass = it's\n", {"default_pass": "it's"}),
    ("default_pass = 'open\n", {"default_pass": "'open"}),
    ('default_pass = "a b"#c', {"default_pass": '"a b"'}),
    ("default_pass = a = b\\ \t\n", {"default_pass": "a = b\\"}),
    ("cluster_name = é\u00a0\n", {"cluster_name": "é\u00a0"}),
    ("\ufeff# why\r\n\r\n\theartbeat\t=+5 \r\n", {"heartbeat": 5}),
    (r"default_pass = 'a\'b'", REFUSED),
    ("default_pass = 'a' 'b'", REFUSED),
    ("default_pass = 'a\n# it's open", REFUSED),
    ("default_pass = #a\n", REFUSED),
    ("default_pass =\nheartbeat = 5", REFUSED),
    # References.
    ("default_pass = $(SITE)-$( SITE )$(EMPTY)", {"default_pass": "eu#1-eu#1"}),
    ("default_pass = '$(NESTED)'", {"default_pass": "<eu#1>"}),
    ("default_pass = $SITE ${SITE} $(open", {"default_pass": "$SITE ${SITE} $(open"}),
    ("channel_max = $(heartbeat)0\nheartbeat = 5", {"channel_max": 50}),
    ("cluster_name = on $(listeners.tcp.a)\nlisteners.tcp.a = 1", {"cluster_name": "on 1"}),
    (
        {
            "rabbitmq.conf": "heartbeat = 1\nchannel_max = $(heartbeat)",
            "conf.d/a.conf": "heartbeat = 2",
        },
        {"channel_max": 2},
    ),
    (
        {"conf.d/a.conf": "default_pass = $(<../secret)", "secret": "a#b $(SITE)\n"},
        {"default_pass": "a#b eu#1"},
    ),
    ("default_pass = $(ABSENT)", REFUSED),
    ("default_pass = $(<absent)", REFUSED),
    ("default_pass = $(default_user)\ndefault_user = $(default_pass)", REFUSED),
    # Which line wins.
    ("heartbeat = soon\nheartbeat = $(ABSENT)\nheartbeat = 5", {"heartbeat": 5}),
    ("listeners.tcp = none\nlisteners.tcp.default = 5672", {"tcp_listeners": []}),
    ("listeners.tcp.default = 5672\nlisteners.tcp = none", {"tcp_listeners": []}),
    ("listeners.tcp.a = 1\nlisteners.tcp.b = 2\nlisteners.tcp.a = 3", {"tcp_listeners": [2, 3]}),
    ("listeners.ssl = none\n" + TLS, {"ssl_listeners": []}),
    ("loopback_users = none\nloopback_users.guest = true", {"loopback_users": []}),
    (f"{MEMORY}.absolute = 512MB\n{MEMORY}.relative = 0.9", {MEMORY: 512_000_000}),
    (f"{MEMORY}.relative = 0.9\n{MEMORY}.absolute = 512MB", {MEMORY: 512_000_000}),
    (
        {"rabbitmq.conf": f"{DISK}.absolute = 1GB", "conf.d/a.conf": f"{DISK}.relative = 2.0"},
        {DISK: 10**9},
    ),
    # Sizes.
    (f"{MEMORY}.absolute = 2G\n{DISK}.absolute = 3k", {MEMORY: 2 * 10**9, DISK: 3000}),
    (f"{MEMORY}.absolute = 2Gi\n{DISK}.absolute = 3MiB", {MEMORY: 2 << 30, DISK: 3 << 20}),
    ("frame_max = 128KB", {"frame_max": 128 << 10}),
    # Which file wins.
    (
        {
            "rabbitmq.conf": "heartbeat = 1",
            "conf.d/10.conf": "heartbeat = 2",
            "conf.d/9.conf": "heartbeat = 3",
        },
        {"heartbeat": 3},
    ),
    ({"conf.d/.a.conf": "heartbeat = 1", "conf.d/b.conf/c": "", "conf.d/d": "?"}, {"heartbeat": 1}),
    (
        {
            "rabbitmq.conf": "heartbeat = 1\ninclude more/*.conf\nchannel_max = 3",
            "more/a.conf": "heartbeat = 2\nchannel_max = 2",
        },
        {"heartbeat": 2, "channel_max": 3},
    ),
    (
        {"rabbitmq.conf": "heartbeat = 1", "rabbitmq.config": terms("{heartbeat, 2}")},
        {"heartbeat": 2},
    ),
    (
        {
            "rabbitmq.config": terms("{heartbeat, 1}"),
            "conf.d/a.conf": "heartbeat = 2\nchannel_max = 2",
            "advanced.config": terms("{heartbeat, 3}"),
        },
        {"heartbeat": 1, "channel_max": 2},
    ),
    (
        {
            "rabbitmq.conf": f"{MEMORY}.absolute = 1GB\nlisteners.tcp = none",
            "advanced.config": terms(f"{{{MEMORY}, 0.5}}, {{tcp_listeners, [1]}}"),
        },
        {MEMORY: 0.5, "tcp_listeners": [1]},
    ),
    (
        {
            "rabbitmq.conf": TLS + "ssl_options.depth = 3",
            "advanced.config": terms('{ssl_options, [{certfile, "cert.pem"}]}'),
        },
        {"ssl_options": ["certfile"]},
    ),
    # Erlang's strings.
    (
        {"advanced.config": terms(r'{default_pass, <<"a\sb\x41\101\\\"\q"/utf8>>}')},
        {"default_pass": 'a bAA\\"q'},
    ),
]


def lay_out(folder, files):
    files = {"rabbitmq.conf": files} if isinstance(files, str) else files
    for name, text in (files | {"cert.pem": ""}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return str(folder)


def meaning(folder):
    """Leveret's settings, by RabbitMQ's names."""
    try:
        configuration = Configuration(Flags(config=Path(folder)), VARIABLES)
    except ConfigError:
        return REFUSED
    settings = configuration.settings
    return {
        "default_pass": settings.default_pass,
        "cluster_name": settings.cluster_name,
        "heartbeat": settings.heartbeat_seconds,
        "channel_max": settings.channel_max,
        "frame_max": settings.frame_max,
        "tcp_listeners": sorted(address.port for address in settings.listeners),
        "ssl_listeners": sorted(listener.address.port for listener in settings.tls_listeners),
        "ssl_options": [k.split(".")[1] for k in configuration.values if "ssl_options." in k],
        "loopback_users": sorted(settings.loopback_users),
        MEMORY: settings.memory_limit_bytes or settings.memory_limit_ratio,
        DISK: settings.disk_free_limit_ratio or settings.disk_free_limit_bytes,
    }


def as_far_as(expected, found):
    return found if REFUSED in (expected, found) else {name: found.get(name) for name in expected}


@pytest.mark.parametrize(("files", "expected"), CASES, ids=range(len(CASES)))
def test_what_the_files_mean(tmp_path, files, expected):
    assert as_far_as(expected, meaning(lay_out(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("name", "text"), [("a.cfg", "heartbeat = 1"), ("a.cfg", "% why\n" + terms("{heartbeat, 1}"))]
)
def test_a_main_file_with_another_suffix_is_known_by_its_content(tmp_path, name, text):
    lay_out(tmp_path, {name: text})
    assert Configuration(Flags(config=tmp_path / name), {}).get("heartbeat") == 1


def test_a_folder_of_more_files_is_read_whatever_their_suffixes(tmp_path):
    (tmp_path / "10-tuning").write_text("heartbeat = 1")
    assert Configuration(Flags(), {"RABBITMQ_CONFIG_FILES": str(tmp_path)}).get("heartbeat") == 1
