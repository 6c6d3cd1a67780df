"""Who is at the other end of a publish or a delivery, for those who trace messages."""

from typing import Final, final


@final
class Party:
    """A request over HTTP has no channel, and a link within this broker no connection either."""

    def __init__(self, user: str, connection: str, channel: int, owner_key: str) -> None:
        self.user = user
        self.owner_key = owner_key
        self.connection = connection
        self.channel = channel


NOBODY: Final = Party("", "", 0, "")
