"""A broker's memory, as the system counts it."""

import re
from pathlib import Path


def memory(daemon, figure="VmRSS"):
    """In bytes. `VmHWM` is the peak."""
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(rf"{figure}:\s+(\d+) kB", status)[1]) * 1024


def reset_peak(daemon):
    Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")
