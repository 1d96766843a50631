"""Decides how many draws to take.

The count is always fixed ahead and every chain runs until it has that many, so that no draw depends on
how long it took. Between those plans the host looks at a few slow coordinates, and at all of them only
when those few have passed.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from torchmc.diagnostics.mixing import Across, Mixing, by_coordinate, mixing
from torchmc.trees import each

RHAT_LIMIT = 1.01
TAIL_SHARE = 0.5  # Of the ESS asked, for the 5% and 95% points.
FEWEST_DRAWS = 32
ESS_PER_CHAIN = 100  # About what R-hat needs, whatever ESS was asked.
_GLANCED = 12
_MOST_GROWTH = 3.0


class Monitor:
    """Draws come as successive pages `[draw, chain, column]`."""

    def __init__(self, ess: float, superchains: int, across: Across = by_coordinate) -> None:
        self.ess, self._across = ess, across
        self._measure = functools.partial(mixing, superchains=superchains)
        self.latest: Mixing | None = None
        self._whole_at = 0
        self.slowest: Tensor | None = None
        self.status = ""

    def shortfall(self, measured: Mixing) -> Tensor:
        """For each column, the factor by which the run looks too short."""
        effective = torch.minimum(torch.minimum(measured.bulk, measured.spread), measured.tail / TAIL_SHARE)
        unsettled = (measured.rhat.nan_to_num(1, 1e3) ** 2 - 1) / (RHAT_LIMIT**2 - 1)
        return torch.maximum(self.ess / effective.nan_to_num(1), unsettled)

    def measure(self, pages: Sequence[Tensor]) -> Mixing:
        """The diagnostics of every column."""
        length = sum(map(len, pages))
        if self.latest is None or self._whole_at != length:
            self.latest, self._whole_at = self._across(self._measure, *pages), length
            self._report(self.latest)
        return self.latest

    def forget(self) -> None:
        """The draws have been thinned, so the same count no longer means the same draws."""
        self.latest = None

    def growth(self, pages: Sequence[Tensor]) -> float:
        """The factor by which to lengthen the run; at most one when it may stop."""
        if self.slowest is not None:
            glance = self._across(self._measure, *(page[..., self.slowest] for page in pages))
            self._report(glance)
            if (factor := float(self.shortfall(glance).max())) > 1:
                return factor
        shortfall = self.shortfall(self.measure(pages))
        if len(shortfall) > 2 * _GLANCED:
            self.slowest = shortfall.topk(_GLANCED).indices
        return float(shortfall.max())

    def _report(self, measured: Mixing) -> None:
        measured = each(lambda t: t.nan_to_num(1), measured)
        effective = torch.minimum(measured.bulk, measured.spread).min()
        self.status = f"ESS {effective:.0f}, R-hat {measured.rhat.max():.3f}"


def draws_for_rhat(time: float, chains: int, columns: int) -> float:
    """About when the worst of so many R-hats should pass, at an autocorrelation time of `time`.

    The variance between half chains is chi-square, whose quantile is Wilson and Hilferty's.
    """
    luck = NormalDist().inv_cdf(1 - 1 / (2 * columns + 1)) * (2 / 9 / (2 * chains - 1)) ** 0.5
    return 2 * ((1 + luck) ** 3 * time - 1) / (RHAT_LIMIT**2 - 1)


def next_plan(draws: int, growth: float) -> int:
    """Short runs misjudge their length, so long ones are approached in steps."""
    return math.ceil(draws * min(_MOST_GROWTH, max(1.05, 1.03 * growth)))
