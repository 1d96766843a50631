"""A coordinate-wise map that gives a normal variable skew and tail weight."""

from typing import NamedTuple

import torch
from torch import Tensor


class Warp(NamedTuple):
    """`x = shift + exp(log_scale) sinh(exp(log_tail) asinh(y) + skew)`: the sinh-arcsinh family.

    Each field is `[d]`; zeros give the identity.
    """

    shift: Tensor
    log_scale: Tensor
    skew: Tensor
    log_tail: Tensor

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        hypotenuse = (1 + latent * latent).sqrt()
        growth = (self.log_tail.exp() * torch.asinh(latent) + self.skew).exp()
        decay = 1 / growth
        position = self.shift + self.log_scale.exp() / 2 * (growth - decay)
        log_slope = ((growth + decay) / (2 * hypotenuse)).log() + (self.log_scale + self.log_tail)
        return position, log_slope.sum(-1)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        standard = (position - self.shift) * (-self.log_scale).exp()
        latent = ((standard.asinh() - self.skew) * (-self.log_tail).exp()).sinh()
        return latent, -self.forward(latent)[1]

    def residual(self, position: Tensor, gradient: Tensor) -> Tensor:
        """The latent score plus the latent position, which is zero where the warp is exact."""
        scale, tail = self.log_scale.exp(), self.log_tail.exp()
        standard = (position - self.shift) / scale
        angle = (standard.asinh() - self.skew) / tail
        latent, inner, outer = angle.sinh(), angle.cosh(), (1 + standard * standard).sqrt()
        return tail * (gradient * scale * outer + standard / outer) / inner - latent / inner**2 + latent
