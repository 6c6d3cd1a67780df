"""`leveret serve`: the broker as a process of its own."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from pathlib import Path

import click
import uvloop

from leveret.broker.cli.logs import start_logging
from leveret.broker.server.listeners import ListenError
from leveret.broker.service import Service
from leveret.broker.settings import Address, Settings, default_data_dir
from leveret.storage.errors import StorageError

log = logging.getLogger("leveret")


@click.command()
@click.option("--bind", metavar="ADDR", default="localhost", help="Listen here, not on loopback.")
@click.option("--port", type=click.IntRange(0, 65535), default=5672, help="The AMQP port: 5672.")
@click.option("--data-dir", type=click.Path(path_type=Path), help="Keep the data in this folder.")
@click.option("--in-memory", is_flag=True, help="Keep nothing on disk.")
def serve(bind: str, port: int, data_dir: Path | None, in_memory: bool) -> None:
    """Run the broker until SIGTERM or Ctrl-C."""
    if in_memory and data_dir:
        raise click.UsageError("--in-memory and --data-dir exclude each other")
    folder = None if in_memory else data_dir or default_data_dir()
    settings = Settings(listeners=[Address(bind, port)], data_dir=folder)
    start_logging()
    _tune_process()
    try:
        uvloop.run(_run(settings))
    except (StorageError, ListenError) as error:
        raise click.ClickException(str(error)) from None


def _tune_process() -> None:
    """What an embedded broker must leave alone."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    # The thread that syncs must not wait long for the interpreter, nor the loop for it.
    sys.setswitchinterval(0.0005)
    gc.freeze()


async def _run(settings: Settings) -> None:
    service = Service(settings)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, service.stop_requested.set)
    await service.start()
    log.info("Server startup complete")
    await service.stop_requested.wait()
    await service.stop()
    log.info("stopped")
