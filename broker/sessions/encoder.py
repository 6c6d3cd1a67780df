"""What a protocol must be able to tell its client. Everything else about a channel is shared."""

from abc import abstractmethod

from mypy_extensions import i64

from leveret.broker.core.message import Message


class Encoder:
    """Each method writes to the connection's buffer. The caller tells the `Output` of that."""

    @abstractmethod
    def write_delivery(
        self, consumer: bytes, tag: i64, redelivered: bool, message: Message, header: bytes
    ) -> None:
        """`consumer` is its tag as a short string. `header` replaces the message's own."""

    @abstractmethod
    def write_fetched(
        self, tag: int, redelivered: bool, message: Message, header: bytes, left: int
    ) -> None:
        """A message that the client has asked for, and how many its queue has `left`."""

    @abstractmethod
    def write_confirm(self, tag: int, accepted: bool, multiple: bool) -> None: ...

    @abstractmethod
    def write_return(self, message: Message, is_ruled_out: bool) -> None:
        """A mandatory message had no route. See `Exchange.rules_out`."""

    @abstractmethod
    def write_cancel(self, consumer: str) -> None:
        """The consumer's queue is gone."""
