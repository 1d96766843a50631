"""What a worker process is told, and the limit on its time."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    """One sampler on one target. A peer gets `cap` seconds to warm up, and as many to sample.

    If it has not warmed up by the age of `deadline`, it is beaten.
    """

    target: str
    sampler: str
    posteriordb: str | None
    cap: float
    deadline: float = math.inf
    created: float = field(default_factory=time.time)

    def age(self) -> float:
        """Return the seconds since just before the worker process was started."""
        return time.time() - self.created

    def allowed(self, seconds: float) -> float:
        """Return `seconds`, or what is left before the deadline."""
        return max(0.01, min(seconds, self.deadline - self.age()))


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End the process by SIGALRM after `seconds`, which works inside native code too."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
