"""Calls RabbitMQ's own libraries in an Erlang machine, which is quicker than a broker per case."""

import json
import os
import subprocess
from pathlib import Path

# `thoas` is the JSON library that RabbitMQ ships.
_PROGRAM = """
    {ok, Json} = file:read_file("input.json"),
    {ok, Inputs} = thoas:decode(Json),
    logger:set_primary_config(level, none),
    {ok, Here} = file:get_cwd(),
    Outputs = lists:map(begin %s end, Inputs),
    ok = file:write_file(filename:join(Here, "output.json"), thoas:encode(Outputs)),
    halt().
"""


def erlang_map(function, inputs, folder, env=None):
    """What an Erlang function makes of each input. Both sides must be what JSON can hold."""
    prefix = os.environ.get("RABBITMQ_PREFIX")
    assert prefix, "set RABBITMQ_PREFIX to a conda environment that holds RabbitMQ 4"
    (folder / "input.json").write_text(json.dumps(inputs))
    done = subprocess.run(
        [Path(prefix, "bin/erl"), "-noshell", "+fnu", "-eval", _PROGRAM % function],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "ERL_LIBS": f"{prefix}/lib/rabbitmq/plugins"}
        | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "output.json").read_text())
