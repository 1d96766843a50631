"""A file that a run rewrites now and then, and resumes from when it is called again."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.ranks import Ranks
from torchmc.model.agreement import matching_heights
from torchmc.model.density import Model
from torchmc.model.guard import Guard
from torchmc.model.layout import as_dict
from torchmc.model.route import DIRECT_POINTS, Route
from torchmc.model.tracing import sources
from torchmc.results.storage import discard_partial, read, write

_ADVICE = "Repeat the call that wrote it, naming any option that differs, or delete it to start afresh."


def _fingerprint(route: Route, position: Tensor) -> str | None:
    """A digest of the operations in the user's function and of the data that they read, if it has a graph."""
    model = route.model
    if route.recorded is None:
        return None
    values = {name: t.clone() for name, t in as_dict(model.parameters_at(position)).items()}

    def evaluate(*tensors: Tensor) -> None:
        with Guard():
            model.call(model.layout.structured(dict(zip(values, tensors, strict=True))))

    text, data = sources(evaluate, list(values.values()))
    digest = hashlib.sha256(text.encode())
    for tensor in data:
        digest.update(f"{tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


class Checkpoint:
    """`options` and the model's fingerprint tell whether a file belongs to this call.

    Another version of torch, or another kind of device, runs other operations. There, and for a model with no
    graph, the density's values decide: at `probe`, and wherever the caller has saved chains.

    The first rank reads and writes the one file for all, so that it never holds parts of different ages.
    """

    def __init__(
        self, path: Path, every: float, options: dict[str, str], route: Route, probe: Tensor, ranks: Ranks
    ) -> None:
        self._path, self._every, self._options = path, every, options
        self._model, self._probe = route.model, [probe, route.model.one_by_one(probe)[0]]
        self._platform = f"torch {torch.__version__} on {probe.device.type}"
        self._fingerprint = _fingerprint(route, probe[0])
        self._ranks, self._due = ranks, 0.0

    def require_same(self, saved: Sequence[Tensor], model: Model | None = None) -> None:
        """Refuse the file unless the density has these values at these positions."""
        position, log_density = (t[:DIRECT_POINTS].to(self._probe[0]) for t in saved[:2])
        if not matching_heights(log_density, (model or self._model).one_by_one(position)[0]).all():
            raise self._other_model()

    def _other_model(self) -> ValueError:
        return ValueError(f"The checkpoint {self._path} is of another log_prob or other data. {_ADVICE}")

    def load(self) -> dict[str, Any] | None:
        """This rank's part, if there is a file."""
        return self._ranks.dealt([] if self._ranks.rank else self._parts())

    def _parts(self) -> list[Any]:
        if not self._path.exists():
            return [None] * self._ranks.size
        saved = read(self._path, "checkpoint")
        for name, then in saved["options"].items():
            if (now := self._options.get(name)) != then:
                raise ValueError(f"The checkpoint {self._path} has {name} {then}, not {now}. {_ADVICE}")
        if saved.get("platform") == self._platform and saved["fingerprint"] != self._fingerprint:
            raise self._other_model()
        position, log_density = (t.to(self._probe[0]) for t in saved["probe"])
        rounding = 100 * torch.finfo(position.dtype).eps
        if not torch.allclose(self._model.one_by_one(position)[0], log_density, rounding, rounding):
            raise self._other_model()
        discard_partial(self._path)
        return saved["ranks"]

    def offer(self, state: Callable[[], dict[str, Any]], now: bool = False) -> None:
        """Write `state()` if it is time to. Writing changes no draw, so the clock may decide."""
        if now or self._ranks.any(not self._ranks.rank and time.monotonic() >= self._due):
            if parts := self._ranks.collected(state()):
                model = {"platform": self._platform, "fingerprint": self._fingerprint, "probe": self._probe}
                content = model | {"options": self._options, "ranks": parts}
                write(self._path, "checkpoint", content)
            self._due = time.monotonic() + self._every
