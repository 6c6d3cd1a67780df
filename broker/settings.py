"""What can be set on a broker, with the defaults."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
CONTROL_SOCKET = "control.sock"  # In the data folder.


def default_data_dir() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/leveret"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "leveret"


class Address(NamedTuple):
    """`host` may be `localhost`, which stands for both loopback addresses. Port 0 is any."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass
class Settings:
    listeners: list[Address] = field(default_factory=lambda: [Address("localhost", 5672)])
    management_listeners: list[Address] = field(default_factory=list)
    metrics_listeners: list[Address] = field(default_factory=list)  # These ask for no login.
    management_hosts: list[str] = field(default_factory=list)  # More names allowed in `Host`.
    per_object_metrics: bool = False
    testing: bool = False  # Puts the test controls on the HTTP API.
    data_dir: Path | None = None  # None keeps everything in memory.
    cluster_name: str = "leveret"

    # What a blank data folder starts with.
    default_user: str = "guest"
    default_pass: str = field(default="guest", repr=False)
    default_vhost: str = "/"
    default_user_tags: list[str] = field(default_factory=lambda: ["administrator"])
    default_permissions: tuple[str, str, str] = (".*", ".*", ".*")  # Configure, write, read.

    loopback_users: set[str] = field(default_factory=lambda: {"guest"})
    auth_mechanisms: list[str] = field(default_factory=lambda: ["PLAIN", "AMQPLAIN"])
    password_hashing: str = "sha256"

    heartbeat_seconds: int = 60
    channel_max: int = 2047
    frame_max: int = 128 * 1024
    handshake_timeout_ms: int = 10_000
    max_message_size: int = 128 * MIB
    max_transaction_size: int = 256 * MIB
    consumer_timeout_ms: int | None = 30 * 60 * 1000
    default_queue_type: str = "classic"
    expire_at_head_only: bool = False

    memory_limit_ratio: float = 0.6
    memory_limit_bytes: int | None = None  # Wins over the ratio.
    # Enough for what is written between two measurements, and for one compaction.
    disk_free_limit_bytes: int = 64 * MIB
    # For waiting messages in all queues together; the rest wait on disk.
    message_memory_bytes: int = 64 * MIB
    segment_bytes: int = 32 * MIB
