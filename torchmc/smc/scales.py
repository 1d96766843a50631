"""Weighs the maps of a growing atlas."""

import math

import torch
from torch import Tensor

from torchmc.adaptation.tail_maps import student_radial
from torchmc.diagnostics.mixing import quantiles
from torchmc.execution.engine import Engine
from torchmc.model.starts import is_finite
from torchmc.smc.atlas import Atlas
from torchmc.smc.local_fits import draws_of
from torchmc.trees import each, joined, on_host, placed
from torchmc_flows import Bijection, Composed, Point

NEGLIGIBLE = 14.0  # In log mass under the heaviest.
_WEIGHING_DRAWS = 256
_WEIGHINGS = 4
_EVEN_SHARE = 0.15
_EXACT_SPREAD = 0.02  # Of the log ratio over a map's draws.
_GUARD_SHARE, _GUARD_FREEDOM = 0.25, 3.0


class Scales:
    """Draws from each map so far, from which all are weighed by importance sampling."""

    def __init__(self, engine: Engine, like: Tensor) -> None:
        self._engine, self._like = engine, like
        self.atlas = Atlas((), like.new_zeros(0))
        self._draws: list[Point] = []
        self._doubted: list[int] = []
        self._terms = like.new_zeros(0, 0)

    @property
    def draws(self) -> Point:
        return joined(*self._draws)

    def add(self, geometry: Bijection) -> None:
        drawn, maps = draws_of(self._engine, geometry, _WEIGHING_DRAWS, self._like), self.atlas.maps
        self._draws.append(drawn._replace(log_density=drawn.log_density.where(is_finite(drawn), -math.inf)))
        zero, terms = self._like.new_zeros(()), self._terms
        if maps:
            terms = torch.cat([terms, Atlas(maps, zero).log_terms(drawn.position)])
        newest = Atlas((geometry,), zero).log_terms(self.draws.position)
        self._terms = torch.cat([terms, newest], 1) if maps else newest
        log_weight, log_mass = self.log_weight[:, None], self._like.new_zeros(len(maps) + 1)
        for _ in range(_WEIGHINGS):
            shares = (self._terms + log_mass).log_softmax(1).nan_to_num(-math.inf, 0, -math.inf)
            log_mass = (log_weight + shares).logsumexp(0).clamp_min(-1e30)
        self.atlas = Atlas((*maps, geometry), log_mass)

    @property
    def log_weight(self) -> Tensor:
        """Of `draws`, each taken as a draw from the even mixture of all maps. They sum to the evidence."""
        ratio = self.draws.log_density - self._terms.logsumexp(1) - math.log(_WEIGHING_DRAWS)
        return ratio.nan_to_num(-math.inf, -math.inf, -math.inf)

    def doubtful(self, margin: float) -> Point | None:
        """The best draws of a map that looks light, but fits so poorly that it may hide a weighty mode."""
        log_mass, draws = self.atlas.log_mass, self.draws
        ratios = self.atlas.log_ratio(draws).view(len(log_mass), -1)
        low, middle, high = placed(
            quantiles(on_host(ratios).clamp_min(-1e30), [0.16, 0.5, 0.84]), ratios
        ).flatten(1)
        # Were the log ratio normal, the mass would exceed its median by half of its variance.
        hidden = (middle + (high - low).square() / 8).where(low > -1e29, 0)
        doubt = (log_mass + hidden - log_mass.max()).where(hidden > 1, -math.inf)
        doubt[self._doubted] = -math.inf
        if not doubt.max() > -margin:
            return None
        self._doubted.append(number := int(doubt.argmax()))
        rows = number * _WEIGHING_DRAWS + ratios[number].topk(_WEIGHING_DRAWS // 8).indices
        return each(lambda t: t[rows], draws)

    def proposal(self) -> Atlas:
        """The atlas to temper from, with a total mass of one.

        A poor fit understates its mass, so every map gets a fair share. One that is not exact also gets a
        heavy-tailed twin, without which rare, huge weights would escape both the evidence and its error.
        """
        maps, log_mass = self.atlas
        kept = log_mass > log_mass.max() - NEGLIGIBLE
        shares = (1 - _EVEN_SHARE) * log_mass.softmax(0) + _EVEN_SHARE / kept.sum()
        ratios = self.atlas.log_ratio(self.draws).view(len(maps), -1)
        exact = (ratios - ratios.median(1, True).values).abs().mean(1) < _EXACT_SPREAD
        everywhere = torch.ones(self._like.shape[1], dtype=torch.bool, device="cpu")
        guard, parts = placed(student_radial(everywhere, _GUARD_FREEDOM), self._like), []
        for number in kept.nonzero().flatten().tolist():
            parts.append((maps[number], shares[number]))
            if not exact[number]:
                parts.append((Composed(guard, maps[number]), _GUARD_SHARE * shares[number]))
        maps, weights = zip(*parts, strict=True)
        return Atlas(maps, torch.stack(weights).log().log_softmax(0))
