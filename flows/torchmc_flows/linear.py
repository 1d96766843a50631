"""The linear map: diagonal, low rank plus diagonal, or dense, according to its rank."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """`x = shift + scale * (y + B (stretch - 1) B^T y)`, for `B = basis` with orthonormal columns.

    `shift` and `scale` are `[d]`, `basis` is `[d, r]` and `stretch` is `[r]`. Unused columns are zero
    with a stretch of one, so that the shapes stay the same whatever the rank.
    """

    shift: Tensor
    scale: Tensor
    basis: Tensor
    stretch: Tensor
    log_det: Tensor

    @classmethod
    def of(cls, shift: Tensor, scale: Tensor, basis: Tensor, stretch: Tensor) -> Linear:
        return cls(shift, scale, basis.contiguous(), stretch, scale.log().sum() + stretch.log().sum())

    @classmethod
    def diagonal(cls, shift: Tensor, scale: Tensor, columns: int = 0) -> Linear:
        return cls.of(shift, scale, shift.new_zeros(len(shift), columns), shift.new_ones(columns))

    @property
    def rank(self) -> int:
        return int((self.stretch != 1).sum())

    def trimmed(self) -> Linear:
        """The same map with fewer unused columns. Their count takes few values, as each needs a graph."""
        columns = 4 ** math.ceil(math.log2(max(self.rank, 4)) / 2)
        return self._replace(basis=self.basis[:, :columns].contiguous(), stretch=self.stretch[:columns])

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.shift, self.scale, self.stretched(latent, self.stretch)), self.log_det

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return self.stretched((position - self.shift) / self.scale, 1 / self.stretch), -self.log_det

    def stretched(self, vectors: Tensor, stretch: Tensor) -> Tensor:
        return vectors + (vectors @ self.basis * (stretch - 1)) @ self.basis.T if len(stretch) else vectors
