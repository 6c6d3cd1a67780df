"""What every source of configuration is turned into."""

from dataclasses import dataclass, field
from pathlib import Path

# A key that ends in this cancels all earlier ones under it, as a list replaces another whole.
CLEAR = ". clear"


class ConfigError(Exception):
    """One line that says where the mistake is. It never holds a secret."""


@dataclass(frozen=True)
class Assignment:
    key: str
    text: str = field(repr=False)
    source: str  # A file and line, a variable or a flag.
    folder: Path = Path()  # Where a relative path starts.

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {problem}")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
