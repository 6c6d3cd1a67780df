"""What STOMP adds to a consumer: how its messages are named, and which an answer covers."""

from collections import deque
from typing import final

from leveret.protocol.stomp.destinations import Destination
from leveret.protocol.stomp.frames import escaped
from leveret.protocol.strings import to_bytes


@final
class Run:
    """Of delivery tags."""

    def __init__(self, first: int, last: int) -> None:
        self.first = first
        self.last = last


@final
class Receiver:
    """`tag` is the consumer's. As in RabbitMQ, it is `T_` and the id, or `Q_` and the destination.

    A message's id is that tag, the session and the delivery's tag, joined by `@@`.
    """

    def __init__(self, tag: str, session: bytes, names_ack: bool, is_cumulative: bool) -> None:
        self.tag = tag
        self.id_start = to_bytes(tag) + b"@@" + session + b"@@"
        self.written_id_start = escaped(self.id_start)
        named = b"subscription:" + escaped(to_bytes(tag[2:])) + b"\n" if tag[0] == "T" else b""
        self.frame_start = b"MESSAGE\n" + named + b"destination:"
        self.names_ack = names_ack
        self.destination: str | None = None  # As SUBSCRIBE named it.
        self.source: Destination | None = None
        # The channel's tags count all its consumers' deliveries, and a cumulative answer must
        # cover only this one's.
        self.unanswered: deque[Run] | None = deque() if is_cumulative else None

    def note(self, tag: int) -> None:
        runs = self.unanswered
        if runs is None:
            return
        if runs and runs[-1].last == tag - 1:
            runs[-1].last = tag
        else:
            runs.append(Run(tag, tag))

    def take_through(self, tag: int, most: int) -> list[Run]:
        """The oldest unanswered tags up to this one, and no more than `most` of them."""
        runs = self.unanswered
        taken: list[Run] = []
        while runs and most and runs[0].first <= tag:
            run = runs[0]
            last = min(run.last, tag, run.first + most - 1)
            taken.append(Run(run.first, last))
            most -= last + 1 - run.first
            run.first = last + 1
            if run.first > run.last:
                runs.popleft()
        return taken

    def has_before(self, tag: int) -> bool:
        runs = self.unanswered
        return runs is not None and len(runs) > 0 and runs[0].first <= tag

    def put_back(self, taken: list[Run]) -> None:
        """Their transaction has been aborted."""
        if self.unanswered is not None:
            self.unanswered = deque(sorted([*taken, *self.unanswered], key=lambda run: run.first))
