"""What a worker process is told, and the limit on its time."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    """One sampler on one target. A peer gets `cap` seconds to warm up, and as many to sample."""

    target: str
    sampler: str
    posteriordb: str | None
    cap: float
    created: float = field(default_factory=time.time)

    def age(self) -> float:
        """Return the seconds since just before the worker process was started."""
        return time.time() - self.created


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End the process by SIGALRM after `seconds`, which works inside native code too."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
