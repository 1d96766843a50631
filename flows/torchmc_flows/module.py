"""Any zuko flow as a bijection."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ModuleFlow:
    """A zuko flow's `transform`, read from latent to model space, so that a `MAF` acts as an IAF."""

    transform: nn.Module

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().call_and_ladj(latent)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().inv.call_and_ladj(position)
