"""A mixture of maps, each of which takes a standard normal to one part of the posterior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.execution.mover import standard_log_density
from torchmc_flows import Bijection, Point, Target, pull_back

_REACH = 0.35


class Atlas(NamedTuple):
    """The density `q` is the sum over `maps` of `exp(log_mass)` times a standard normal's image."""

    maps: tuple[Bijection, ...]
    log_mass: Tensor

    def log_terms(self, position: Tensor) -> Tensor:
        """Each map's term of `q`, as `[n, map]`."""
        inverses = (geometry.inverse(position) for geometry in self.maps)
        terms = torch.stack([standard_log_density(latent) + log_det for latent, log_det in inverses], -1)
        return terms.nan_to_num(-math.inf, -math.inf, -math.inf) + self.log_mass

    def log_density(self, position: Tensor) -> Tensor:
        return self.log_terms(position).logsumexp(-1)

    def log_ratio(self, point: Point, log_q: Tensor | None = None) -> Tensor:
        """Of the posterior to `q`; minus infinity where the posterior has no density or gradient."""
        ratio = point.log_density - (self.log_density(point.position) if log_q is None else log_q)
        # Where squares are about to overflow, `q` can vanish before the posterior does.
        sound = (point.position.abs() < torch.finfo(ratio.dtype).max ** _REACH) & point.gradient.isfinite()
        return ratio.where((ratio < math.inf) & sound.all(-1), -math.inf)

    def _by_label(self, direction: str, labels: Tensor, rows: Tensor) -> Tensor:
        order, counts = labels.argsort(stable=True), labels.bincount(minlength=len(self.maps)).tolist()
        groups = zip(self.maps, rows[order].split(counts), strict=True)
        images = [getattr(geometry, direction)(group)[0] for geometry, group in groups if len(group)]
        return torch.cat(images)[order.argsort()]

    def forward(self, labels: Tensor, latent: Tensor) -> Tensor:
        """Each row through the map that its label names."""
        return self._by_label("forward", labels, latent)

    def inverse(self, labels: Tensor, position: Tensor) -> Tensor:
        return self._by_label("inverse", labels, position)

    def latent_target(self, labels: Tensor, target: Target) -> Target:
        """Each label's share of the posterior in its own latent space: a standard normal times the ratio."""

        def direction(latent: Tensor) -> tuple[Tensor, Tensor]:
            position = self.forward(labels, latent)
            return position, standard_log_density(latent) - self.log_density(position)

        return lambda latent: pull_back(direction, target, latent)
