"""Polling with a timeout, so that tests wait on conditions and not for fixed times."""

import time


def wait_for(condition, what, timeout=90, interval=0.02):
    """Poll `condition` and return its first true result, or raise a TimeoutError naming `what`."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
