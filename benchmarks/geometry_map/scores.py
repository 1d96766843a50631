"""Distances from a sample to a target, as Glass's delta against exact samples of the same size."""

import functools

import numpy as np
import torch
from torch import Tensor

from benchmarks.geometry_map.targets import Geometry

SIZE = 500
_REFERENCE = 4 * SIZE
_EXACT_SAMPLES = 100
_PROJECTIONS = 100


class Judge:
    """`box` `[2, d]` bounds its exact draws."""

    def __init__(self, target: Geometry) -> None:
        rng, self._moments = np.random.default_rng(1), target.moments
        self._reference = reference = target.draws(_REFERENCE, rng)
        self.box = torch.stack(reference.aminmax(dim=0))
        directions = torch.from_numpy(rng.standard_normal((target.dimension, _PROJECTIONS)))
        self._directions = directions / directions.norm(dim=0)
        self._sliced = (reference @ self._directions).sort(0).values.view(SIZE, -1, _PROJECTIONS)
        self._bandwidth = torch.pdist(reference).median()
        self._own_similarity = self._similarity(reference, reference)
        exact = [self._distances(target.draws(SIZE, rng)) for _ in range(_EXACT_SAMPLES)]
        self._exact = {name: np.array([row[name] for row in exact]) for name in exact[0]}

    def deltas(self, draws: Tensor) -> dict[str, float]:
        """Of `SIZE` evenly spaced draws among `[..., d]`."""
        rows = draws.reshape(-1, self.box.shape[1]).double()
        if len(rows) < SIZE:
            raise ValueError(f"A score needs {SIZE} draws or more; got {len(rows)}.")
        distances = self._distances(rows[torch.arange(SIZE) * len(rows) // SIZE])
        return {
            name: float((distances[name] - exact.mean()) / exact.std(ddof=1))
            for name, exact in self._exact.items()
        }

    def _similarity(self, first: Tensor, second: Tensor) -> Tensor:
        return (torch.cdist(first, second) / self._bandwidth).square_().div_(-2).exp_().mean()

    def _distances(self, sample: Tensor) -> dict[str, float]:
        sliced = (sample @ self._directions).sort(0).values[:, None] - self._sliced
        between = self._similarity(sample, self._reference)
        distances = {
            "wasserstein": sliced.abs().mean(),
            "mmd": (self._similarity(sample, sample) + self._own_similarity - 2 * between).sqrt(),
        }
        if self._moments:
            for name, found, true in zip(
                ("mean", "variance"), (sample.mean(0), sample.var(0)), self._moments, strict=True
            ):
                distances[name] = (found - true).square().mean().sqrt()
        return {name: float(distance) for name, distance in distances.items()}


judge_of = functools.cache(Judge)
