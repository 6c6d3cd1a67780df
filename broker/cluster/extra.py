"""Most of this folder needs the `cluster` extra, which a single node does without."""

import contextlib
from collections.abc import Iterator

from leveret.broker.cluster.database import ClusterError


@contextlib.contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ClusterError(
            "a cluster needs psycopg and cryptography: pip install 'leveret[cluster]'"
        ) from None
