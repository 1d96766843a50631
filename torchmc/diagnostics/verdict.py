"""Says in plain sentences why a run cannot be trusted: the variable, the cause and the next step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.diagnostics.mixing import Across, Mixing, by_coordinate, ess_alone
from torchmc.diagnostics.monitor import FEWEST_DRAWS, RHAT_LIMIT

# Flagged draws, as a share of the effective draws, above which they could move an estimate.
TOLERATED_FAILURES = 0.002
_FALSE_ALARM_RATE = 1e-6
_SMALLEST_IMBALANCE = 0.03
_STANDING_OUT = 6.0  # In median deviations; about four standard ones.
_SEPARATED_RHAT = 1.1
_ALONE_ESS = 8  # A chain that only drifts has two or three.


def poor_mixing(name: str, series: Tensor, measured: Mixing, asked: float, stop: str) -> str:
    """Explain the worst column, from its draws `[draw, chain]` and its scalar diagnostics."""
    series = series.cpu().double().T
    effective = float(min(measured.bulk, measured.spread, measured.tail))
    figures = f"R-hat {measured.rhat:.3f}, {effective:.0f} effective draws"
    separated = measured.rhat > _SEPARATED_RHAT and series.shape[1] >= FEWEST_DRAWS  # Or it may be chance.
    if separated and ess_alone(series[None]) > _ALONE_ESS:
        means = series.mean(1)
        return (
            f"The chains disagree about {name} ({figures}) though each mixes well alone. They sit in "
            f"different modes, with means from {means.min():.3g} to {means.max():.3g}, and the draws do not "
            "weigh those modes. Use torchmc.sample_smc, which does, or if they mirror each other, remove the "
            "symmetry with a constraint such as torchmc.ordered."
        )
    early = series[:, : max(2, series.shape[1] // 8)]
    widening = (series.amax(1) - series.amin(1)).median() > 2.2 * (early.amax(1) - early.amin(1)).median()
    if separated and widening:
        return (
            f"{name} drifts without settling ({figures}). The posterior may be improper in that direction: "
            "give it a proper prior. If it has one, reparameterise or raise max_gradients."
        )
    return (
        f"{name} has not mixed enough ({figures}; wanted: R-hat up to {RHAT_LIMIT}, {asked:.0f} draws). "
        f"{stop}"
    )


def overflow(name: str, dtype: torch.dtype) -> str:
    wider = "use float64, sample" if dtype == torch.float32 else "sample"
    return (
        f"{name} ran to the limits of floating point: it has mass nearer its bound, or further out, than "
        f"{dtype} can hold. If the posterior is improper there, give it a proper prior. If not, {wider} its "
        "logarithm or logit and write the density in terms of that, or tighten its prior."
    )


def missed_mass(name: str, value: float, share: float, among: bool) -> str:
    where = f"in a narrower or wider mode around {name}" if among else f"in another mode, with {name}"
    return (
        f"The chains have missed at least {share:.0%} of the mass, {where} near {value:.3g}. Use "
        "torchmc.sample_smc, which weighs modes, or if they mirror each other, remove the symmetry with a "
        "constraint."
    )


def no_gradient(name: str) -> str:
    return (
        f"log_prob has no finite gradient for {name} in part of the posterior, where the chains can only "
        "grope. Keep roots, logarithms and powers of it away from values that they cannot take."
    )


UNFAITHFUL = (
    "The density that was sampled differs from log_prob at the draws, so log_prob has changed during the "
    "run, or does something that its recording misses. Pass compile=False, and keep values that depend on "
    "the parameters in tensors."
)


def stuck(chain: int, latest: Tensor, name: Callable[[int], str]) -> str:
    """For a chain that has hardly finished a transition, given all chains' `latest` positions."""
    distance = latest - latest.median(0).values
    offsets = (distance / distance.abs().median(0).values).nan_to_num(0)
    offset = offsets[chain]
    # If this chain stands out in nothing, the cause is where the others have run off.
    index = int((offset.abs() if offset.abs().max() > _STANDING_OUT else offsets.abs().amax(0)).argmax())
    return (
        f"{name(index)} is {'high' if offset[index] > 0 else 'low'} where chain {chain} is stuck, in a much "
        "narrower region or mode than the others, or because the posterior is improper. Reparameterise that "
        "variable, or tighten its prior."
    )


class Coordinates(NamedTuple):
    """Pages of unconstrained draws `[draw, chain, coordinate]`, and what to call each coordinate."""

    pages: Sequence[Tensor]
    name: Callable[[int], str]
    across: Across = by_coordinate

    def series(self, values: Tensor) -> Tensor:
        """`values` `[draw, chain]`, for the chains of all ranks."""
        return self.across(lambda series: series, values[..., None])[0].T

    def leaning(self, weights: Tensor) -> tuple[str, float]:
        """The standardised coordinate whose sum under `weights` `[draw, chain]` is largest, and that sum."""
        flat = weights.cpu().double().T.flatten()

        def weighted(series: Tensor) -> Tensor:
            rows = series.flatten(1)
            return ((rows - rows.mean(1, keepdim=True)) @ flat / rows.std(1)).nan_to_num(0)

        sums = self.across(weighted, *self.pages)
        index = int(sums.abs().argmax())
        return self.name(index), float(sums[index])


def divergences(diverged: Tensor, coordinates: Coordinates, effective: float) -> list[str]:
    count = int(diverged.sum())
    if count <= TOLERATED_FAILURES * effective:
        return []
    name, offset = coordinates.leaning(diverged / count)
    where = f"mostly where {name} is {'high' if offset > 0 else 'low'}"
    if abs(offset) < 0.5:
        where = f"throughout the posterior, with a slight lean along {name}"
    return [
        f"{count} draws diverged even at the finest step refinement, {where}. The chains cannot enter that "
        "region. Reparameterise it (for a scale, non-centre what it scales), or tighten its prior."
    ]


class _Imbalance(NamedTuple):
    size: Tensor
    significance: Tensor


def _imbalance(terms: Tensor) -> _Imbalance:
    """How far each series' mean is from zero. Errors come from batches, which need no mixing model."""
    _, chains, length = terms.shape
    per_chain = max(1, math.ceil(64 / chains))
    batches = terms[..., : length // per_chain * per_chain].unflatten(2, (per_chain, -1)).mean(3).flatten(1)
    mean = batches.mean(1)
    return _Imbalance(mean.abs(), mean.abs() / batches.std(1) * batches.shape[1] ** 0.5)


def _score_imbalances(series: Tensor) -> Tensor:
    """Given each chain's positions and then its scores, the worse identity's error in standard errors."""
    latent, score = series.chunk(2, 2)
    centred = latent - latent.mean((1, 2), keepdim=True)
    squash = (1 + centred.square() / 9).rsqrt()
    size, significance = _imbalance(torch.cat([score, centred * squash * score + squash**3]))
    return torch.where(size > _SMALLEST_IMBALANCE, significance.nan_to_num(0), 0).view(2, -1).amax(0)


def tail_errors(latent: Tensor, score: Tensor, across: Across = by_coordinate) -> tuple[Tensor, float]:
    """Each coordinate's error in `E[g] = 0` and `E[y g] = -1`, and the most that chance explains.

    The identities fail when chains turn back short of a tail. The second uses a bounded function of `y`,
    so that heavy tails raise no alarm.
    """
    errors = across(_score_imbalances, latent, score)
    # The margin over the normal quantile allows for the skew of scores and for estimated errors.
    return errors, 1.25 * math.sqrt(2 * math.log(2 * len(errors) / _FALSE_ALARM_RATE))


def unexplored_tails(latent: Tensor, score: Tensor, coordinates: Coordinates) -> list[str]:
    errors, threshold = tail_errors(latent, score, coordinates.across)
    if errors.max() < threshold:
        return []
    worst = coordinates.series(latent[..., int(errors.argmax())])
    name, _ = coordinates.leaning(worst - worst.mean())
    return [
        f"The chains have not explored a tail of {name}: the gradients there do not balance "
        f"({errors.max():.0f} standard errors off). Use the default kernel and flow, reparameterise, "
        "remove any detach, or, if the density has a jump or an edge, declare it as a constraint."
    ]
