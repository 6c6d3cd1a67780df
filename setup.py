"""Compiles the modules that a message passes through. Everything else is in pyproject.toml."""

import atexit
import gc
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))
from compilation.command import BuildExtensions

PACKAGE = Path("src/leveret")
COMPILED = {
    "protocol": "buffer frames methods properties strings tables websocket writer",
    "protocol/stomp": "destinations frames properties",
    "protocol/mqtt": "codes crossing fields properties reader requests topics writer",
    "storage": "cached_reads checkpoint files index ledger reader records recovery replay "
    "rewriting runs store",
    "broker/core": "buffers clock context counters flows intake jobs memory message party "
    "stamps timers turns waits",
    "broker/lanes": "cursor deadlines deduplication delivery_counts dropped entry gathering "
    "id_table lane levels numbers packed_map paging recovered staging stretch window",
    "broker/routing": "consistent_hash erlang_hash exchange headers hops matchers picking "
    "promised recent_history resources router tap topic transfer",
    "broker/queues": "classic consumers deaths delays forwarding handovers kept limited offsets "
    "outbox queue quorum readers removals rules stream work_queue",
    "broker/queues/scheduling": "attempts cells grouping groups held key_notes keys ranks rate "
    "read_ahead retries rules schedule sorter",
    "broker/state": "firehose notes notices retained",
    "broker/operations": "followed publisher watch_filter watching",
    "broker/sessions": "blocks channel confirms deliveries direct_reply encoder half_sent output "
    "transaction unacked wire",
    "broker/amqp": "channel connection gets redeclaring",
    "broker/stomp": "channel connection declarations receipts receivers",
    "broker/mqtt": "channel clients connection feed filter_requests filters flights login "
    "messages publishing subscribing wills",
    "broker/client": "channel connection dialled receipts",
    "broker/links": "bookmark local_destination local_source pump remote_destination "
    "remote_source rewriting",
    "broker/runtime": "polling",
    "broker/bench": "traffic",
    "broker/cli/migrate": "gate rewriting",
}
MODULES = [f"{folder}/{name}" for folder, names in COMPILED.items() for name in names.split()]


def can_compile() -> bool:
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.c")
        probe.write_text("#include <Python.h>\n")
        command = [*shlex.split(compiler), "-I", sysconfig.get_path("include"), "-c", probe]
        try:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
        except OSError:
            return False


def extensions() -> list:
    if not all((PACKAGE / name).is_dir() for name in ("broker", "protocol", "storage")):
        sys.exit(
            f"{PACKAGE}/broker, protocol and storage must be symbolic links, but were checked out "
            "as plain files. Clone again with: git clone -c core.symlinks=true"
        )
    # An editable install, an sdist and the metadata need no build.
    if not {"bdist_wheel", "build", "build_ext"} & set(sys.argv):
        return []
    if not can_compile():
        print(
            "warning: no C compiler with Python's headers was found, so Leveret is installed "
            "interpreted, which is several times slower",
            file=sys.stderr,
        )
        return []

    from mypyc.build import mypycify

    # Collecting mypyc's millions of objects takes many seconds, most of them as Python exits.
    gc.disable()
    atexit.register(gc.freeze)
    paths = [f"{PACKAGE}/{module}.py" for module in MODULES]
    # The rest is only read for its types, and may import what the build does not install.
    flags = ["--config-file=", "--follow-imports=silent"]
    return mypycify(
        [*flags, *paths], debug_level="0", group_name="leveret.compiled", multi_file=True
    )


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtensions})
