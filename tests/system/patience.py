"""Waiting for complaints to go away. Only one that lasts is a fault, so speed never decides."""

import time

PATIENCE_SECONDS = 30
POLL_SECONDS = 0.4  # Each look costs the brokers several requests.


def lasting(complaints, progress=lambda: None):
    """What `complaints()` still yields once `progress()` has long stayed the same."""
    mark, since = None, time.monotonic()
    # A repeat without end looks like progress.
    deadline = since + 6 * PATIENCE_SECONDS
    while found := list(complaints()):
        now = time.monotonic()
        if (latest := progress()) != mark:
            mark, since = latest, now
        if now > min(deadline, since + PATIENCE_SECONDS):
            break
        time.sleep(POLL_SECONDS)
    return found
