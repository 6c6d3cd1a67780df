"""What every stand-in for an asyncio transport has."""


class Transport:
    """A subclass writes and closes, and its `_read` hands on what has come."""

    def __init__(self, loop):
        self._loop = loop
        self._paused = self._closed = False

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def pause_reading(self):
        self._paused = True

    def resume_reading(self):
        self._paused = False
        self._loop.call_soon(self._read)

    def can_write_eof(self):
        return True

    def is_closing(self):
        return self._closed

    def get_extra_info(self, name, default=None):
        return ("127.0.0.1", 5672) if name in ("peername", "sockname") else default

    def get_write_buffer_size(self):
        return 0

    def set_write_buffer_limits(self, high, low=None):
        pass
