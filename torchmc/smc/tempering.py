"""Carries particles along `q^(1 - power) p^power`, from an atlas `q` to the posterior `p`.

Particles live on islands that resample apart, so each island gives its own estimate of the evidence.
"""

import math

import torch
from torch import Tensor

from torchmc.adaptation.fisher import columns_for, fit_linear
from torchmc.adaptation.step_size import nudged
from torchmc.execution.engine import Engine
from torchmc.execution.mover import KERNEL, Mover, tempered, tempered_target
from torchmc.kernels import select
from torchmc.sampling.conclusion import BLOCKED_SHARE
from torchmc.smc.atlas import Atlas
from torchmc.trees import each, on_host
from torchmc_flows import Linear, Point, pull_back, to_latent

_BISECTIONS = 30
_LOG_SHORTEST_STAGE = -60.0
_FIT_POINTS = 512
_STEP_RATE = 2.0
_CAREFUL_SHARE = 0.15  # Of the particles take much shorter steps, in case they are in a neck.
_MEMORY_LEFT = 0.3  # The correlation across a stage's moves that their number aims for.


def _next_increment(log_ratio: Tensor, room: float, kept: float) -> float:
    """The largest rise in power, up to `room`, that leaves the share `kept` of live particles effective."""
    ratio = on_host(log_ratio)
    ratio = ratio[ratio.isfinite()]
    ratio = ratio - ratio.max()

    def bearable(increment: float) -> bool:
        weights = (increment * ratio).exp()
        return bool(weights.sum().square() >= kept * len(ratio) * weights.square().sum())

    if bearable(room):
        return room
    low, high = _LOG_SHORTEST_STAGE, math.log(room)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if bearable(math.exp(middle)) else (low, middle)
    return math.exp(low)


def resampled(log_weight: Tensor, uniform: Tensor, count: int) -> Tensor:
    """Systematic resampling of each row: `count` indices, with copies side by side."""
    cumulative = log_weight.softmax(-1).nan_to_num(1 / log_weight.shape[-1]).cumsum(-1)
    marks = (torch.arange(count, device=uniform.device) + uniform[..., None]) / count * cumulative[..., -1:]
    return torch.searchsorted(cumulative, marks.clamp_min(1e-30)).clamp_max(log_weight.shape[-1] - 1)


class Population:
    """This rank's `islands` of `size` particles each. `atlas` must have a total mass of one."""

    def __init__(self, engine: Engine, atlas: Atlas, islands: int, size: int, most_moves: int) -> None:
        self._engine, self.atlas, self._most_moves = engine, atlas, most_moves
        like = self._like = atlas.log_mass
        self.power, self.stages, self.log_evidence = 0.0, 0, like.new_zeros(islands)
        self.moves, self.walled = min(3, most_moves), False
        self._step = like.new_full(like.shape, 0.7)
        self._count = islands * size

    def begin(self, dimension: int) -> Population:
        origin = self._like.new_zeros(dimension)
        self._linear = Linear.diagonal(origin, origin + 1, columns_for(dimension))
        self.point = self._drawn(self._engine.normal(self._count, dimension, like=origin))
        self.log_ratio = self.atlas.log_ratio(self.point)
        return self

    def advance(self, kept: float) -> None:
        """One stage: raise the power, resample, and move."""
        everyone = self._engine.ranks.gathered(self.log_ratio)
        if not everyone.isfinite().any():
            raise ValueError(
                "log_prob is not finite at any particle. Give a start that lies within its support."
            )
        room = 1 - self.power
        increment = self._engine.led(lambda: _next_increment(everyone, room, kept))
        self.power, self.stages = 1.0 if increment == room else self.power + increment, self.stages + 1
        log_weight = (increment * self.log_ratio).view(len(self.log_evidence), -1)
        islands, size = log_weight.shape
        self.log_evidence += log_weight.logsumexp(1) - math.log(size)
        chosen = resampled(log_weight, self._uniform(islands), size)
        chosen = (chosen + size * torch.arange(islands, device=chosen.device)[:, None]).flatten()
        self.point = each(lambda t: t[chosen], self.point)
        self.sweep()

    def sweep(self) -> None:
        """Moves within each particle's own map, and then a jump between maps."""
        labels, latent = self.labelled()
        position = self._glide(labels, tempered(latent, self.power))
        self.point = self._engine.evaluate(self.atlas.forward(labels, position), 1)
        self.log_ratio = self.atlas.log_ratio(self.point)
        if len(self.atlas.maps) > 1 or self.power == 1:
            self._jump(position)

    def labelled(self) -> tuple[Tensor, Point]:
        """A map for each particle, drawn by its share of `q` there, and the particle in that map's space."""
        position = self.point.position
        labels = self._choice(self.atlas.log_terms(position))
        return labels, self.atlas.latent_target(labels, lambda _: self.point)(
            self.atlas.inverse(labels, position)
        )

    def jump_log_acceptance(self, log_ratio: Tensor) -> Tensor:
        return self.power * (log_ratio - self.log_ratio)

    def _jump(self, latent: Tensor) -> None:
        """To a fresh draw of `q`, or to the same place in another map, which cancels a shared misfit."""
        fresh = self._uniform(self._count) < 0.5
        proposal = self._drawn(select(fresh, self._engine.normal(*latent.shape, like=latent), latent))
        log_ratio = self.atlas.log_ratio(proposal)
        accepted = self._uniform(self._count).log() < self.jump_log_acceptance(log_ratio)
        self.point, self.log_ratio = select(accepted, (proposal, log_ratio), (self.point, self.log_ratio))

    def _glide(self, labels: Tensor, point: Point) -> Tensor:
        """Generalized HMC, under one linear map for what the atlas has missed. Returns latent positions."""
        engine, ranks = self._engine, self._engine.ranks
        some = ranks.gathered(each(lambda t: t[:: math.ceil(self._count * ranks.size / _FIT_POINTS)], point))
        linear = self._linear = engine.led(lambda: self._refitted(some))
        target = tempered_target(
            self.atlas.latent_target(labels, lambda x: engine.evaluate(x, 1)), self.power
        )
        before = to_latent(linear, point)
        mover, tallies = Mover(before, engine.generator), self._like.new_zeros(3, len(self._like))
        careful = self._uniform(self._count) < _CAREFUL_SHARE
        step = self._step[labels] * torch.where(careful, 0.03 ** self._uniform(self._count), 1)
        for _ in range(self.moves):
            report = mover.tick(lambda y: pull_back(linear.forward, target, y), step)
            tallies.index_add_(
                1, labels, torch.stack([report.acceptance, report.tried, report.blocked]) * ~careful
            )
        acceptance, tried, blocked = ranks.reduced(tallies)
        self._step = nudged(self._step, acceptance / tried, _STEP_RATE, KERNEL)
        self.walled = bool(blocked.sum() > BLOCKED_SHARE * tried.sum())
        self._plan_moves(before, mover.state.point)
        return linear.forward(mover.state.point.position)[0]

    def _refitted(self, points: Point) -> Linear:
        points = each(lambda t: t[points.log_density.isfinite()][:, None], points)
        weights = torch.ones(len(points.position), dtype=torch.float64, device="cpu")
        return (
            fit_linear(points, weights, self._linear, walled=self.walled)
            if len(weights) > 8
            else self._linear
        )

    def _plan_moves(self, before: Point, after: Point) -> None:
        old, new = (
            torch.cat([p.position, p.log_density[:, None]], 1).nan_to_num(0, 0, 0) for p in (before, after)
        )
        memory = torch.cosine_similarity(old - old.mean(0), new - new.mean(0), 0).max().clamp(0.01, 0.99)
        wanted = self.moves * math.log(_MEMORY_LEFT) / math.log(self._engine.ranks.reduced(memory, "MAX"))
        self.moves = max(2, min(self._most_moves, 2 * self.moves, math.ceil(wanted)))

    def _drawn(self, latent: Tensor) -> Point:
        labels = self._choice(self.atlas.log_mass.expand(len(latent), -1))
        return self._engine.evaluate(self.atlas.forward(labels, latent), 1)

    def _choice(self, log_weight: Tensor) -> Tensor:
        return resampled(log_weight, self._uniform(len(log_weight)), 1)[:, 0]

    def _uniform(self, count: int) -> Tensor:
        return self._engine.uniform(count, like=self._like)
