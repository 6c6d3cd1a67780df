"""What can be wrong with a data folder. Each message is one line for an operator."""

import errno


class StorageError(Exception):
    pass


class NewerFormatError(StorageError):
    def __init__(self, path: str, found: int, known: int) -> None:
        super().__init__(
            f"{path} has format version {found}, but this release reads up to {known}: "
            "upgrade Leveret"
        )


class DamageError(StorageError):
    def __init__(self, path: str, offset: int, problem: str) -> None:
        super().__init__(
            f"{path} is damaged at offset {offset}: {problem}; see 'leveret storage repair'"
        )
        self.path = path
        self.offset = offset
        self.problem = problem


class SyncError(StorageError):
    """Never retried: the kernel may have dropped the pages and would report success next time."""

    def __init__(self, path: str, cause: OSError) -> None:
        super().__init__(f"cannot sync {path}: {cause.strerror}")


class TryAgain(StorageError):
    """The disk cannot be written for now, but has lost nothing."""


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def will_pass(error: Exception) -> bool:
    return is_disk_full(error) or is_out_of_descriptors(error) or isinstance(error, TryAgain)


class Deposed(StorageError):
    """A cluster leader's term is over, or its database lacks something that it had committed."""

    def __init__(self, why: str = "this node no longer leads") -> None:
        super().__init__(why)
