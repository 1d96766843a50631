"""A change of basis that need not be symmetric, so that a flow can work along other axes than the model's."""

from typing import NamedTuple

from torch import Tensor

from torchmc_flows.linear import Linear


class Basis(NamedTuple):
    """`x = shift + y @ vectors`. `duals` `[d, d]` is the inverse of `vectors`."""

    shift: Tensor
    vectors: Tensor
    duals: Tensor
    log_det: Tensor

    @classmethod
    def of(cls, linear: Linear) -> Basis:
        """The same map as one product, where a dense `Linear` takes two."""
        identity = linear.scale.new_ones(len(linear.scale)).diag()
        vectors, duals = (linear.stretched(identity, s) for s in (linear.stretch, 1 / linear.stretch))
        return cls(linear.shift, vectors * linear.scale, duals / linear.scale[:, None], linear.log_det)

    def over(self, inner: Linear) -> Basis:
        """One map for this after a diagonal `inner`."""
        vectors, duals = inner.scale[:, None] * self.vectors, self.duals / inner.scale
        return Basis(self.forward(inner.shift)[0], vectors, duals, self.log_det + inner.log_det)

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return self.shift + latent @ self.vectors, self.log_det

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return (position - self.shift) @ self.duals, -self.log_det
