"""Changes to a running broker's settings, which last until it restarts."""

from leveret.broker.cli.ctl.api import HttpError
from leveret.broker.cli.ctl.call import Call, Topic
from leveret.broker.cli.ctl.failure import BAD_DATA, USAGE, Failure

topic = Topic("Settings")
command = topic.command


def _set_limit(call: Call, key: str, value: str) -> None:
    try:
        call.api.put("settings", key, body={"value": value})
    except HttpError as refusal:
        if refusal.http_status != 400:
            raise
        raise Failure(BAD_DATA, refusal.reason) from None


def _value_after(word: str, first: str, second: str) -> str:
    if first != word:
        raise Failure(USAGE, f"give one value, or '{word}' and a value")
    return second


@command(
    "set_vm_memory_high_watermark [absolute] LIMIT",
    "Block publishers above a share of memory, or above a size",
)
def set_vm_memory_high_watermark(call: Call, first: str, second: str | None = None) -> None:
    value = first if second is None else _value_after("absolute", first, second)
    kind, unit = ("relative", "") if second is None else ("absolute", " bytes")
    call.banner(f"Setting memory threshold on {call.api.name} to {value}{unit} ...")
    _set_limit(call, f"vm_memory_high_watermark.{kind}", value)


@command(
    "set_disk_free_limit [mem_relative] LIMIT",
    "Block publishers below a size of free disk, or below a multiple of memory",
)
def set_disk_free_limit(call: Call, first: str, second: str | None = None) -> None:
    value = first if second is None else _value_after("mem_relative", first, second)
    kind, unit = ("absolute", "bytes") if second is None else ("relative", "times the total RAM")
    call.banner(f"Setting disk free limit on {call.api.name} to {value} {unit} ...")
    _set_limit(call, f"disk_free_limit.{kind}", value)


@command("set_log_level LEVEL", "Set the level of every output of the log")
def set_log_level(call: Call, level: str) -> None:
    call.banner(f'Setting log level to "{level}" ...')
    call.api.put("settings", "log.default.level", body={"value": level})


@command("reload", "Read the certificates and the log's settings again, as SIGHUP does")
def reload(call: Call) -> None:
    call.banner(f"Reloading {call.api.name} ...")
    waiting = call.api.post("reload", body={})["needs_restart"]
    rest = [f"These changes take a restart: {', '.join(waiting)}"] if waiting else []
    call.say("Reloaded", *rest, result="ok", needs_restart=waiting)
