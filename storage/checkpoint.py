"""The checkpoint: what was live when a segment began, so that recovery can start there.

"LEVERETC" | format version u16 | first segment to replay u64 | runs | CRC-32 of all that u32
run   base u64 | slots used u16 | bitmap size u8 | bitmap of settled slots
"""

import contextlib
from typing import Final

from librt.strings import BytesWriter, read_i64_be, read_u16_be, write_i64_be, write_u16_be

from leveret.storage.disk import Disk, replacing
from leveret.storage.ledger import Segment
from leveret.storage.runs import Run
from leveret.storage.segments import FORMAT_VERSION, check_file_start, with_checksum

CHECKPOINT: Final = "checkpoint"

_MAGIC: Final = b"LEVERETC"
_RUNS_AT: Final = 18


def snapshot(segments: list[Segment]) -> list[bytes]:
    return [_encode(segment) for segment in segments]


def _encode(segment: Segment) -> bytes:
    if segment.checkpointed is None:
        out = BytesWriter()
        for run in segment.runs.values():
            if run.live and run.has_persistent:
                write_i64_be(out, run.base)
                write_u16_be(out, run.count)
                out.append(len(run.settled))
                out.write(run.settled)
        segment.checkpointed = out.getvalue()
    return segment.checkpointed


def write_checkpoint(disk: Disk, replay_from: int, runs: list[bytes]) -> None:
    front = _MAGIC + FORMAT_VERSION.to_bytes(2, "big") + replay_from.to_bytes(8, "big")
    with replacing(disk, CHECKPOINT) as file:
        file.write(0, [with_checksum(b"".join([front, *runs]))])


def read_checkpoint(disk: Disk) -> tuple[int, list[Run]]:
    """The first segment to replay, and the runs, which do not know their lanes and sizes yet."""
    with contextlib.closing(disk.open(CHECKPOINT)) as file:
        data = file.read(0, file.size())
    check_file_start(disk.path(CHECKPOINT), data, _MAGIC)
    runs = []
    at = _RUNS_AT
    while at < len(data) - 4:
        run = Run(int(read_i64_be(data, at)), 0)
        bitmap = data[at + 11 : at + 11 + data[at + 10]]
        run.count = int(read_u16_be(data, at + 8))
        run.settled = bytearray(bitmap)
        run.live = run.count - int.from_bytes(bitmap, "little").bit_count()
        run.has_persistent = True
        runs.append(run)
        at += 11 + len(bitmap)
    return int(read_i64_be(data, _RUNS_AT - 8)), runs
