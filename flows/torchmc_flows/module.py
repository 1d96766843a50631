"""Any zuko flow as a bijection."""

from dataclasses import dataclass

from torch import Tensor, nn

from torchmc_flows._zuko import MAF


def smooth_iaf(features: int, context: int = 0) -> nn.Module:
    """A two-layer zuko flow that starts as the identity. Its gradient is continuous, as dynamics need."""
    flow = MAF(features, context, transforms=2, hidden_features=(max(64, 2 * features),), activation=nn.ELU)
    for layer in flow.transform.transforms:
        for parameter in layer.hyper[-1].parameters():
            nn.init.zeros_(parameter)
    return flow


@dataclass(frozen=True)
class ModuleFlow:
    """A zuko flow's `transform`, read from latent to model space, so that a `MAF` acts as an IAF."""

    transform: nn.Module

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().call_and_ladj(latent)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().inv.call_and_ladj(position)
