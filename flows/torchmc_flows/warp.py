"""A coordinate-wise map that gives a normal variable skew, and a weight for each tail."""

from typing import NamedTuple

import torch
from torch import Tensor


def _hypotenuse(x: Tensor) -> Tensor:
    return (1 + x * x).sqrt()


class Warp(NamedTuple):
    """A sinh-arcsinh map whose two tails grow by different powers, as those of a log scale do.

    With `u = asinh(y)`, `a = exp(log_tail)` and `r = tanh(lean)`,
    `x = shift + exp(log_scale) sinh(a (u + r (sqrt(1 + u^2) - 1)) + skew)`.
    Each field is `[d]`; zeros give the identity.
    """

    shift: Tensor
    log_scale: Tensor
    skew: Tensor
    log_tail: Tensor
    lean: Tensor

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        angle, lean = torch.asinh(latent), self.lean.tanh()
        bow = _hypotenuse(angle)
        growth = (self.log_tail.exp() * (angle + lean * (bow - 1)) + self.skew).exp()
        decay = 1 / growth
        position = self.shift + self.log_scale.exp() / 2 * (growth - decay)
        slope = (growth + decay) * (1 + lean * angle / bow) / (2 * _hypotenuse(latent))
        return position, (slope.log() + (self.log_scale + self.log_tail)).sum(-1)

    def _angle(self, standard: Tensor) -> Tensor:
        lean = self.lean.tanh()
        bent, room = (standard.asinh() - self.skew) / self.log_tail.exp() + lean, 1 - lean * lean
        return (bent - lean * (bent * bent + room).sqrt()) / room

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        latent = self._angle((position - self.shift) / self.log_scale.exp()).sinh()
        return latent, -self.forward(latent)[1]

    def residual(self, position: Tensor, gradient: Tensor) -> Tensor:
        """The latent score plus the latent position, which is zero where the warp is exact."""
        scale, lean = self.log_scale.exp(), self.lean.tanh()
        standard = (position - self.shift) / scale
        angle, outer = self._angle(standard), _hypotenuse(standard)
        latent, inner, bow = angle.sinh(), angle.cosh(), _hypotenuse(angle)
        slope = 1 + lean * angle / bow
        along_angle = self.log_tail.exp() * slope * (gradient * scale * outer + standard / outer)
        return (along_angle + lean / (bow * bow * bow * slope) - latent / inner) / inner + latent
