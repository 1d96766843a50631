"""A bounded cache for graphs, whose builders hold user data that the keys must not keep alive."""

import threading
from collections.abc import Callable, Hashable

# One lock for all: PyTorch's tracers and compiler are not safe to enter from two threads.
_BUILD_LOCK = threading.RLock()


class Cache[Value]:
    def __init__(self, capacity: int = 64) -> None:
        self._capacity = capacity
        self._values: dict[Hashable, Value] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        with _BUILD_LOCK:
            value = self._values.pop(key) if key in self._values else build()
            self._values[key] = value
            if len(self._values) > self._capacity:
                del self._values[next(iter(self._values))]
            return value
