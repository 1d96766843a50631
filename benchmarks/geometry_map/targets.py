"""Normal and Student-t targets and their mixtures, each with exact draws."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

ATTRIBUTES = "dimension", "correlation", "freedom", "distance"
_WEIGHTS = torch.tensor([0.7, 0.3], dtype=torch.float64)


@dataclass(frozen=True)
class Geometry:
    """Unit scales, one `correlation` between all coordinates, and two modes this `distance` apart."""

    dimension: int = 2
    correlation: float = 0.0
    freedom: float = math.inf
    distance: float = 0.0

    def __str__(self) -> str:
        texts = (
            f"d {self.dimension}",
            f"corr {self.correlation:g}",
            f"df {self.freedom:g}",
            f"gap {self.distance:g}",
        )
        stressed = (getattr(self, name) != getattr(Geometry, name) for name in ATTRIBUTES)
        return ", ".join(itertools.compress(texts, stressed)) or "plain"

    @cached_property
    def _means(self) -> Tensor:
        direction = torch.from_numpy(np.random.default_rng(0).standard_normal(self.dimension))
        return torch.stack([direction, -direction]) / direction.norm() * self.distance / 2

    @cached_property
    def _factor(self) -> Tensor:
        identity = torch.eye(self.dimension, dtype=torch.float64)
        return torch.linalg.cholesky(identity.lerp(torch.ones_like(identity), self.correlation))

    @cached_property
    def _whitening(self) -> Tensor:
        return self._factor.inverse().T.contiguous()

    def log_prob(self, x: Tensor) -> Tensor:
        squares, n = ((x - self._means) @ self._whitening).square().sum(-1), self.freedom
        shapes = -squares / 2 if n == math.inf else -(n + self.dimension) / 2 * torch.log1p(squares / n)
        return (shapes + _WEIGHTS.log()).logsumexp(0)

    def __post_init__(self) -> None:
        self.log_prob(torch.zeros(self.dimension))  # Fills the caches before any tracer sees them.

    def draws(self, count: int, rng: np.random.Generator) -> Tensor:
        noise = rng.standard_normal((count, self.dimension))
        if self.freedom < math.inf:
            noise /= np.sqrt(rng.chisquare(self.freedom, (count, 1)) / self.freedom)
        return torch.from_numpy(noise) @ self._factor.T + self._means[rng.choice(2, count, p=_WEIGHTS)]

    @property
    def moments(self) -> tuple[Tensor, Tensor] | None:
        """Means and variances; None where a sample's variance has no variance of its own."""
        if self.freedom <= 4:
            return None
        mean = _WEIGHTS @ self._means
        return mean, _WEIGHTS @ (self._means - mean).square() + 1 / (1 - 2 / self.freedom)


def cells(stress: Geometry) -> list[Geometry]:
    """The plain target, and then those with one, two, three and all four attributes as in `stress`."""
    subsets = (names for size in range(5) for names in itertools.combinations(ATTRIBUTES, size))
    return [replace(Geometry(), **{name: getattr(stress, name) for name in names}) for names in subsets]
