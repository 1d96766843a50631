"""A file that a run rewrites now and then, and resumes from when it is called again."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc.model.density import Density
from torchmc.storage import discard_partial, read, write


class Checkpoint:
    """`options`, and the density's values at `probe`, tell whether a file belongs to this call."""

    def __init__(
        self, path: Path, every: float, options: dict[str, str], density: Density, probe: Tensor
    ) -> None:
        self._path, self._every, self._options = path, every, options
        self._density, self._probe = density, density(probe)
        self._due = 0.0

    def load(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        saved = read(self._path, "checkpoint", "cpu")
        advice = "Repeat the call that wrote it, or delete it to start afresh."
        for name, then in saved["options"].items():
            if (now := self._options.get(name)) != then:
                raise ValueError(f"The checkpoint {self._path} has {name} {then}, not {now}. {advice}")
        position, log_density = (t.to(self._probe.position) for t in saved["probe"])
        rounding = 100 * torch.finfo(position.dtype).eps
        if not torch.allclose(self._density(position).log_density, log_density, rounding, rounding):
            raise ValueError(f"The checkpoint {self._path} is of another log_prob or other data. {advice}")
        discard_partial(self._path)
        return saved

    def offer(self, state: Callable[[], dict[str, Any]], now: bool = False) -> None:
        """Write `state()` if it is time to. Writing changes no draw, so the clock may decide."""
        if now or time.monotonic() >= self._due:
            identity = {"options": self._options, "probe": list(self._probe[:2])}
            write(self._path, "checkpoint", identity | state())
            self._due = time.monotonic() + self._every
