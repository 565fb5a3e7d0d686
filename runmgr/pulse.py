"""When this process last made progress, for the watchdog."""

import time

latest = 0.0  # By the monotonic clock.


def beat() -> float:
    global latest
    latest = time.monotonic()
    return latest
