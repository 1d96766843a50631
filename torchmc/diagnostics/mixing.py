"""Rank-normalised R-hat, effective sample sizes and standard errors, as ArviZ defines them.

Every function takes host tensors `[series, chain, draw]` and treats all series at once.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc.trees import joined

# `by_coordinate`, or the same over the chains of all ranks.
Across = Callable[..., Any]

FEWEST_DRAWS = 4
_CHUNK_ELEMENTS = 2**16
_THREADED_CHUNKS = 4


def by_coordinate[Measures](measure: Callable[[Tensor], Measures], *pages: Tensor) -> Measures:
    """Apply `measure` to successive pages `[draw, chain, coordinate]`, in chunks that stay in the cache."""
    _, chains, size = pages[0].shape
    width = max(1, _CHUNK_ELEMENTS // max(1, sum(map(len, pages)) * chains))

    def measured(start: int) -> Measures:
        chunk = torch.cat([page[..., start : start + width] for page in pages])
        return measure(chunk.cpu().permute(2, 1, 0).contiguous().double())

    starts = range(0, size, width)
    # NumPy's sorts use one core each.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        parts = (pool.map if len(starts) >= _THREADED_CHUNKS else map)(measured, starts)
        return joined(*parts)


def split(series: Tensor) -> Tensor:
    half = series.shape[-1] // 2
    return torch.cat([series[..., :half], series[..., -half:]], -2)


@functools.lru_cache(1)
def _score_table(count: int) -> np.ndarray:
    """The normal quantile of each zero-based rank, whole or half."""
    ranks = torch.arange(2 * count, dtype=torch.float64, device="cpu") / 2
    return torch.special.ndtri((ranks + 0.625) / (count + 0.25)).numpy()


def _sort(values: Tensor, kind: Literal["quicksort", "stable"]) -> tuple[Tensor, Tensor]:
    order = torch.from_numpy(np.argsort(values.numpy(), kind=kind))  # Several times faster than torch's.
    return values.gather(1, order), order


def _normal_scores(ascending: Tensor, order: Tensor) -> Tensor:
    """The normal quantiles of sorted rows' ranks, back in their first `order`; ties share their mean rank."""
    values, count = ascending.numpy(), ascending.shape[1]
    opens = np.ones(values.shape, dtype=bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=opens[:, 1:])
    firsts = np.flatnonzero(opens)
    ties = np.diff(firsts, append=values.size)
    scores = _score_table(count).take(2 * (firsts % count) + ties - 1).repeat(ties)
    return torch.empty_like(ascending).scatter_(1, order, torch.from_numpy(scores).view_as(order))


def _folded_scores(ascending: Tensor, order: Tensor, centre: Tensor) -> Tensor:
    """The normal scores of the distances from `centre`. They fall and then rise, so a merge sorts them."""
    distances, merged = _sort((ascending - centre[:, None]).abs(), "stable")
    return _normal_scores(distances, order.gather(1, merged))


def _variances(series: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The chains less their means, their mean variance, and the variance of their means."""
    means = series.mean(-1, keepdim=True)
    centred = series - means
    within = torch.linalg.vector_norm(centred, dim=(1, 2)).square() / (
        series.shape[1] * (series.shape[2] - 1)
    )
    return centred, within, means.squeeze(-1).var(-1)


def rhat(halves: Tensor) -> Tensor:
    _, within, between = _variances(halves)
    return (between / within + 1 - 1 / halves.shape[-1]).sqrt()


def nested_rhat(series: Tensor, superchains: int) -> Tensor:
    """R-hat between groups of chains that shared a start; chain `c` is in group `c % superchains`."""
    whole = series.shape[1] // superchains * superchains
    means = series[:, :whole].mean(-1).unflatten(1, (-1, superchains))
    within = means.var(1).mean(-1) + series[:, :whole].var(-1).mean(-1)
    return (1 + means.mean(1).var(-1) / within).sqrt()


def ess(halves: Tensor) -> Tensor:
    """Effective sample size, by Geyer's initial monotone sequence over all chains."""
    _, chains, length = halves.shape
    centred, within, between = _variances(halves)
    padded = 1 << (2 * length - 1).bit_length()
    padded = padded * 3 // 4 if padded * 3 // 4 >= 2 * length else padded
    spectrum = torch.view_as_real(torch.fft.rfft(centred, padded)).square_().sum(1).sum(-1)
    covariance = torch.fft.irfft(spectrum, padded)[:, : max(1, (length - 1) // 2) * 2] / (chains * length)
    pooled = within * (length - 1) / length + between
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    even = correlation[:, 0::2]
    pairs = even + correlation[:, 1::2]
    counted = (pairs[:, :-1] > 0).cumprod(1)
    stop = counted.sum(1, keepdim=True)
    extra = torch.where(pairs < 0, even.clamp_min(0), even).gather(1, stop).squeeze(1)
    time = 2 * (pairs[:, :-1].cummin(1).values * counted).sum(1) - 1 + extra
    size = chains * length
    return torch.where(pooled > 0, size / time.clamp_min(1 / math.log10(size)), size)


def ess_alone(series: Tensor) -> Tensor:
    """The median chain's effective draws, taken by itself."""
    return ess(split(series.flatten(0, 1)[:, None])).view(len(series), -1).median(1).values


def _sorted_quantiles(ascending: Tensor, levels: list[float]) -> Tensor:
    place = torch.tensor(levels, dtype=ascending.dtype, device="cpu") * (ascending.shape[1] - 1)
    return ascending.T[place.floor().long()].lerp(ascending.T[place.ceil().long()], place.frac()[:, None])


def quantiles(series: Tensor, levels: list[float]) -> Tensor:
    """Pooled quantiles, as `[level, series, 1, 1]`."""
    return _sorted_quantiles(torch.from_numpy(np.sort(series.flatten(1).numpy())), levels)[..., None, None]


def standard_error(series: Tensor) -> Tensor:
    """The Monte Carlo standard error of each series' mean."""
    return series.flatten(1).std(1) / ess(split(series)).sqrt()


class Mixing(NamedTuple):
    """Per series. `spread` is the bulk ESS of the centred square.

    Its centre is the mean, kept between the quartiles: a heavy tail can throw the mean anywhere.
    """

    bulk: Tensor
    spread: Tensor
    tail: Tensor
    rhat: Tensor


def mixing(series: Tensor, superchains: int = 0) -> Mixing:
    """With `superchains`, R-hat is the nested one, which suits many short chains."""
    halves = split(series)
    ascending, order = _sort(halves.flatten(1), "quicksort")
    low, high, median, *quartiles = _sorted_quantiles(ascending, [0.05, 0.95, 0.5, 0.25, 0.75])
    # The halves of an odd length leave out the middle draw.
    low, high = (
        quantiles(series, [0.05, 0.95]) if series.shape[-1] % 2 else (t[:, None, None] for t in (low, high))
    )
    scores = _normal_scores(ascending, order).view_as(halves)
    folded, spread = (
        _folded_scores(ascending, order, centre).view_as(halves)
        for centre in (median, series.mean((1, 2)).clamp(*quartiles))
    )
    sizes = ess(torch.cat([scores, spread, (halves <= low).double(), (halves <= high).double()])).view(4, -1)
    both = torch.cat([scores, folded])
    ratios = nested_rhat(torch.cat(both.chunk(2, 1), -1), superchains) if superchains else rhat(both)
    return Mixing(sizes[0], sizes[1], sizes[2:].amin(0), torch.fmax(*ratios.chunk(2)))
