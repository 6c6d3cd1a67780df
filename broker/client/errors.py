"""How talking to a broker fails."""


class BrokerError(Exception):
    """A broker could not be reached, has gone, or has refused something with this reply code."""

    def __init__(self, reason: str, code: int = 0) -> None:
        super().__init__(reason)
        self.code = code
