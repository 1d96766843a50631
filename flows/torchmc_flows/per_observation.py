"""A linear map of its own for each of many posteriors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc_flows.linear import Linear


class PerObservation(NamedTuple):
    """Every field of `maps` has a leading axis of N observations. Row `r` belongs to observation `r % N`."""

    maps: Linear

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply(Linear.forward, latent)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply(Linear.inverse, position)

    def _apply(self, direction: Callable[..., tuple[Tensor, Tensor]], rows: Tensor) -> tuple[Tensor, Tensor]:
        grouped = rows.reshape(-1, *self.maps.shift.shape)
        image, log_det = torch.vmap(direction, in_dims=(0, 1), out_dims=(1, 0))(self.maps, grouped)
        return image.reshape(rows.shape), log_det.expand(len(grouped), -1).reshape(rows.shape[:-1])
