"""Maps that give a normal variable polynomial tails: `x = y exp(h(|y|^2))`, with `h` rising and convex."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_NEWTON_STEPS = 7

Profile = Callable[[Tensor], tuple[Tensor, Tensor]]


def _growth_at(square: Tensor, profile: Profile, least: Tensor, intercept: Tensor, slope: Tensor) -> Tensor:
    """The `h` that took some `y` to an `x` of this `square`; `profile` gives `h` and its slope.

    `h` is never under `least`, nor under its asymptote. From there, Newton's method climbs without
    overshooting. Only its last step is differentiated, which is exact at the root.
    """

    def newton(growth: Tensor, square: Tensor) -> Tensor:
        latent = square * (-2 * growth).exp()
        height, rise = profile(latent)
        return growth + (height - growth) / (1 + 2 * latent * rise).detach()

    with torch.no_grad():
        largest = ((square.log() / 2 - intercept) / slope.clamp_min(1e-30)).clamp_min(1)
        growth = torch.maximum((square / largest).log() / 2, least)
        for _ in range(_NEWTON_STEPS):
            growth = newton(growth, square)
    return newton(growth, square)


class Tails(NamedTuple):
    """Tukey's map of each coordinate, `x = shift + scale y exp(w y^2)`, with a weight `w` for each side.

    A weight of `1 / (2 n)` gives a tail like Student's with `n` degrees of freedom. Each field is `[d]`.
    """

    shift: Tensor
    scale: Tensor
    left: Tensor
    right: Tensor

    def _weight(self, side: Tensor) -> Tensor:
        return torch.where(side < 0, self.left, self.right)

    def _log_det(self, growth: Tensor) -> Tensor:
        return (growth + torch.log1p(2 * growth) + self.scale.log()).sum(-1)

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        growth = self._weight(latent) * latent * latent
        return self.shift + self.scale * latent * growth.exp(), self._log_det(growth)

    def _latent(self, position: Tensor) -> tuple[Tensor, Tensor]:
        standard = (position - self.shift) / self.scale
        weight, zero = self._weight(standard), standard.new_zeros(())
        growth = _growth_at(standard * standard, lambda q: (weight * q, weight), zero, zero, weight)
        return standard * (-growth).exp(), growth

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        latent, growth = self._latent(position)
        return latent, -self._log_det(growth)

    def residual(self, position: Tensor, gradient: Tensor) -> Tensor:
        """The latent score plus the latent position, which is zero where the map is exact."""
        latent, growth = self._latent(position)
        bend = 2 * self._weight(latent) * (1 + 2 / (1 + 2 * growth))
        return gradient * self.scale * growth.exp() * (1 + 2 * growth) + latent * (1 + bend)


class Radial(NamedTuple):
    """Johnson and Geyer's isotropic map, over the coordinates where `members` `[d]` is one.

    Its radial function is `r exp(h(r^2))`, where `h` is `offset + slope r^2` plus softplus ramps of these
    `widths` at `knots`. A Student-t then becomes close to normal in its bulk as well as in its tail.
    """

    members: Tensor
    offset: Tensor
    slope: Tensor
    knots: Tensor
    widths: Tensor
    ramps: Tensor

    def profile(self, square: Tensor) -> tuple[Tensor, Tensor]:
        """`h` and its slope at squared radii `[..., 1]`."""
        past = (square - self.knots) / self.widths
        bent = (torch.nn.functional.softplus(past, threshold=40) * (self.ramps * self.widths)).sum(-1, True)
        rise = (past.sigmoid() * self.ramps).sum(-1, True)
        return self.offset + self.slope * square + bent, self.slope + rise

    def _square(self, vectors: Tensor) -> Tensor:
        return (self.members * vectors * vectors).sum(-1, True)

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        square = self._square(latent)
        growth, rise = self.profile(square)
        log_det = self.members.sum() * growth + torch.log1p(2 * square * rise)
        return latent * (self.members * growth).exp(), log_det.squeeze(-1)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        asymptote = self.offset - (self.ramps * self.knots).sum(), self.slope + self.ramps.sum()
        growth = _growth_at(self._square(position), self.profile, self.offset, *asymptote)
        latent = position * (-self.members * growth).exp()
        return latent, -self.forward(latent)[1]
