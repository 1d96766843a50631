"""A file that a run rewrites now and then, and resumes from when it is called again."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.ranks import Ranks
from torchmc.model.density import Density
from torchmc.results.storage import discard_partial, read, write


class Checkpoint:
    """`options`, and the density's values at `probe`, tell whether a file belongs to this call.

    The first rank reads and writes the one file for all, so that it never holds parts of different ages.
    """

    def __init__(
        self, path: Path, every: float, options: dict[str, str], density: Density, probe: Tensor, ranks: Ranks
    ) -> None:
        self._path, self._every, self._options = path, every, options
        self._density, self._probe = density, density(probe)
        self._ranks, self._due = ranks, 0.0

    def load(self) -> dict[str, Any] | None:
        """This rank's part, if there is a file."""
        return self._ranks.dealt([] if self._ranks.rank else self._parts())

    def _parts(self) -> list[Any]:
        if not self._path.exists():
            return [None] * self._ranks.size
        saved = read(self._path, "checkpoint")
        advice = "Repeat the call that wrote it, or delete it to start afresh."
        for name, then in saved["options"].items():
            if (now := self._options.get(name)) != then:
                raise ValueError(f"The checkpoint {self._path} has {name} {then}, not {now}. {advice}")
        position, log_density = (t.to(self._probe.position) for t in saved["probe"])
        rounding = 100 * torch.finfo(position.dtype).eps
        if not torch.allclose(self._density(position).log_density, log_density, rounding, rounding):
            raise ValueError(f"The checkpoint {self._path} is of another log_prob or other data. {advice}")
        discard_partial(self._path)
        return saved["ranks"]

    def offer(self, state: Callable[[], dict[str, Any]], now: bool = False) -> None:
        """Write `state()` if it is time to. Writing changes no draw, so the clock may decide."""
        if now or self._ranks.any(not self._ranks.rank and time.monotonic() >= self._due):
            if parts := self._ranks.collected(state()):
                content = {"options": self._options, "probe": list(self._probe[:2]), "ranks": parts}
                write(self._path, "checkpoint", content)
            self._due = time.monotonic() + self._every
