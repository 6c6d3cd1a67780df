"""rabbitmq-env.conf is read as `sh` reads it, and is never run."""

import random
import subprocess
from pathlib import Path

import pytest

from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.configuration import Configuration, Flags
from leveret.broker.config.env_file import read_env_file

ENVIRON = {"HOME": "/home/op", "SITE": "eu  1*", "EMPTY": ""}
PIECES = [
    *("a", "é", "/", ":", "~", "#", "=", "*", "{", "}", "-", " ", ";", "\n", "\\", "'", '"', '"'),
    *("$", "$SITE", "${SITE}", "$B", "${EMPTY:-", "${EMPTY-", "${B:-", " B=", "\nexport B="),
]


def read(path, text):
    path.write_bytes(text.encode())
    found = read_env_file(path, ENVIRON, [])
    return [found[name].text if name in found else "" for name in "AB"]


def by_sh(path):
    script = '. "$0" && printf "%s\\0%s" "$A" "$B"'
    done = subprocess.run(["/bin/sh", "-ec", script, path], env=ENVIRON, capture_output=True)
    return None if b"syntax error" in done.stderr.lower() else done.stdout.decode().split("\0")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A=ab#cd", "ab#cd"),
        ("  A=ab # cd", "ab"),
        ("A=#ab", "#ab"),
        ("A=~/mq:~", "/home/op/mq:/home/op"),
        ("A='~'/a~", "~/a~"),
        (r"A='a\ $b`'\ \'", r"a\ $b` '"),
        (r'A="a\b\\\$\"$"', r'a\b\$"$'),
        ('A="-rabbit \\\n  heartbeat\n 5"', "-rabbit   heartbeat\n 5"),
        ("A=$SITE/${SITE}x$SITEx", "eu  1*/eu  1*x"),
        ('A="${EMPTY:-a $SITE}${EMPTY-b}${SITE:-c}"', "a eu  1*eu  1*"),
        ("A=${ABSENT:-~/'a b'}", "/home/op/a b"),
        ('A=1\nA="$A 2"; export A', "1 2"),
        ("B=1 A=$B", "1"),
        ("B=1; export B=2 A=$B", "1"),
        ("A=1\nA=\n", ""),
    ],
)
def test_what_a_script_sets(tmp_path, text, value):
    path = tmp_path / "env"
    assert read(path, text) == by_sh(path)
    assert read(path, text)[0] == read(path, "\ufeff" + text.replace("\n", "\r\n"))[0] == value


def test_random_scripts_are_read_as_sh_reads_them_or_refused(tmp_path):
    chance, path, differences, taken = random.Random(1), tmp_path / "env", {}, 0
    for _ in range(3000):
        text = f"A={''.join(chance.choices(PIECES, k=chance.randint(1, 7)))}\n"
        try:
            ours = read(path, text)
        except ConfigError:
            continue
        taken += 1
        if (theirs := by_sh(path)) not in (ours, None):
            differences[text] = ours, theirs
    assert differences == {} and taken > 1000


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("A=$(touch s3cr3t)", "runs no commands"),
        ('A="`touch s3cr3t`"', "runs no commands"),
        ("A=s3cr3t&more", "runs no commands"),
        ("A=s3cr3t$$", "expands only"),
        ("A=${SITE%s3cr3t}", "expands only"),
        ("touch s3cr3t", "expected NAME=value"),
        ("A = s3cr3t", "expected NAME=value"),
        ("A=two s3cr3t", "with quotes around any spaces"),
        ("A='s3cr3t\nB=1", "never closed"),
        ('A="s3cr3t\nB=1', "never closed"),
    ],
)
def test_anything_else_is_refused_by_its_line(tmp_path, monkeypatch, text, problem):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=f"^env:2: .*{problem}") as caught:
        read(Path("env"), f"# why\n{text}\n")
    assert "s3cr3t" not in str(caught.value) and not Path("s3cr3t").exists()


def test_how_the_variables_reach_the_settings(tmp_path):
    (tmp_path / "rabbitmq.conf").write_text("cluster_name = $(REGION)")
    (tmp_path / "rabbitmq-env.conf").write_text(
        "RABBITMQ_NODE_PORT=1\nNODE_PORT=2\nDEFAULT_USER=a\nDEFAULT_PASS=pa$word\n"
        "MNESIA_BASE=~/mq\nNODE_IP_ADDRESS=auto\nexport REGION=eu\n"
    )
    environ = {"HOME": "/home/op", "RABBITMQ_DEFAULT_USER": "b"}
    configuration = Configuration(Flags(config=tmp_path), environ)
    settings = configuration.settings
    assert (settings.listeners, settings.default_user) == ([("localhost", 1)], "b")
    assert (settings.data_dir, settings.cluster_name) == (Path("/home/op/mq/leveret"), "eu")
    (note,) = configuration.notes
    assert settings.default_pass == "pa" and "env.conf:4: a variable that is not set" in note
