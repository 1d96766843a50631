"""The first stage: unadjusted dynamics carry the chains to the posterior while the linear map is fitted."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.fisher import Evidence, columns_for, fit_linear
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Unadjusted
from torchmc.trees import each
from torchmc.warmup.stragglers import restarted, stragglers
from torchmc.warmup.window import Allowance, most_slices
from torchmc_flows import Bijection, Linear, Point, to_latent, to_model

_FIRST_STEP = 0.1
_COHERENCE = 2.0
_SHORTEST_WINDOW = 6
_MOST_TICKS = 1500
_FIT_SLICES = 64
_PATIENCE = 60  # Ticks before any chain may be called a straggler.


class Explored(NamedTuple):
    """`seen` is `[time, chain, d]` and ends where the chains are. `hurried`: the allowance ran out."""

    seen: Point
    hurried: bool
    linear: Linear
    evidence: Evidence
    restarts: int


def first_scale(gradient: Tensor) -> Tensor:
    """A guess at each coordinate's scale, from the scores `[chain, ...]` at the starts."""
    return gradient.abs().median(0).values.clamp(1e-2, 1e20).rsqrt()


def near_equilibrium(points: Point, walled: bool = False) -> Tensor:
    """Whether latent points obey `E[-(x - mean) g] = 1`, with no chain still far below the others."""
    position, log_density, gradient = points
    size = position.shape[-1]
    virial = -((position - position.mean((0, 1))) * gradient).mean((0, 2))
    early, late = (half.mean(0) for half in log_density.tensor_split(2))
    climb, typical = (late - early).median(0).values / (size / 2) ** 0.5, virial.median(0).values
    spread_out = (typical > 0.3) | walled  # An edge of the support takes its share of the one.
    return spread_out & (typical < 1.6) & (climb < 0.7) & (virial.max(0).values < 10)


def next_window(chains: int, elapsed: int) -> int:
    return int(max(_SHORTEST_WINDOW, 48 / chains, elapsed / 5))


def unadjusted_chains(engine: Engine, geometry: Bijection, point: Point) -> Chains:
    return Chains(engine, Unadjusted(), geometry, _FIRST_STEP, _COHERENCE).start(point)


def change_map(chains: Chains, geometry: Bijection, point: Point, step: Tensor, elapsed: int) -> None:
    """Continue unadjusted chains from the model-space `point`, under a refitted map."""
    chains.geometry = geometry
    chains.bind(point)
    # A better map allows a longer step at once, which the controller would take many ticks to find.
    step = step.clamp_min(_FIRST_STEP / (1 + elapsed))
    chains.state = chains.state._replace(point=to_latent(geometry, point), step=step)


def explore(engine: Engine, point: Point, allowance: Allowance) -> Explored:
    position = point.position
    chain_count, size = position.shape
    linear = engine.led(
        lambda: Linear.diagonal(position.mean(0), first_scale(point.gradient), columns_for(size))
    )
    chains = unadjusted_chains(engine, linear, point)
    evidence, calm, restarts = Evidence(), 0, 0
    limit = min(_MOST_TICKS, allowance.left * 0.4)

    def review() -> tuple[int, Tensor, Linear]:
        windows = calm + 1 if near_equilibrium(latent, walled) else 0
        stuck = (
            stragglers(latent)
            if evidence.now > _PATIENCE
            else position.new_zeros(chain_count, dtype=torch.bool)
        )
        if stuck.any():
            windows = 0
            evidence.forget(stuck)
        recent = evidence.recent(most_slices(position, _FIT_SLICES))
        return windows, stuck, fit_linear(*recent, linear, apart=not windows, walled=walled and windows > 0)

    while calm < 2 and evidence.now < limit:
        ticks = next_window(chain_count, evidence.now)
        latent, _, _, walled = allowance.run(chains, "exploring", ticks, ticks, afterwards=2 * evidence.now)
        points = to_model(linear, latent)
        point, step = each(lambda t: t[-1], points), chains.state.step
        evidence.add(points, ticks)
        calm, stuck, linear = engine.led(review)
        if stuck.any():
            point, restarts = restarted(point, stuck), restarts + int(stuck.sum())
            step = torch.where(engine.ranks.own(stuck), _FIRST_STEP, step)
        change_map(chains, linear, engine.ranks.own(point), step, evidence.now)
    seen = evidence.batches[-1][1] if evidence.now else each(lambda t: t[None], point)
    seen = each(lambda past, now: torch.cat([past, now[None]]), seen, point)
    return Explored(seen, calm < 2 and limit < _MOST_TICKS, linear, evidence, restarts)
