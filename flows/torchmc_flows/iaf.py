"""An inverse autoregressive flow whose order and sparsity follow a model's hierarchy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from torchmc_flows._zuko import AutoregressiveTransform, ComposedTransform
from torchmc_flows.basis import Basis
from torchmc_flows.linear import Linear

HEADS = 6
CURVED_HEADS = [0, 2, 5]  # With no slope in these, a layer is a linear map.


def conditional(heads: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Shift and log scale of a product of two normal factors, from `HEADS` heads.

    A group effect is a prior times a likelihood, each with a mean and log precision that are linear
    in its parents. Nothing is clamped, so the map stays right far down a funnel's neck. `pull` is the
    second factor's mean in units of its own scale, as a non-centred effect needs.
    """
    log_precision, mean, second_log_precision, second_mean, pull, bend = heads
    total = torch.logaddexp(log_precision, second_log_precision)
    root_share = ((second_log_precision - total) / 2).exp()
    log_scale = total / -2
    return mean + root_share * (root_share * (second_mean + bend - mean) + log_scale.exp() * pull), log_scale


def heads_of(weights: Tensor, inputs: Tensor) -> list[Tensor]:
    """Each head `[n, w]`, from weights `[1 + p, HEADS, w]` and the parents' values `[p, n, w]`.

    The last head reads the parents' squares; the others are linear skip paths.
    """
    *straight, bent = weights[:, :, None].unbind(1)
    features = [*[inputs] * len(straight), inputs * inputs]
    return [
        head[0] + (head[1:] * values).sum(0) for head, values in zip([*straight, bent], features, strict=True)
    ]


class _LeadingAffine(Transform):
    """Shifts and scales the leading coordinates and passes the others through."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, shift: Tensor, log_scale: Tensor) -> None:
        super().__init__()
        self.shift, self.log_scale = shift, log_scale

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        width = self.shift.shape[-1]
        return x.split([width, x.shape[-1] - width], -1)

    def _call(self, x: Tensor) -> Tensor:
        leading, rest = self._split(x)
        return torch.cat([self.shift + self.log_scale.exp() * leading, rest], -1)

    def _inverse(self, y: Tensor) -> Tensor:
        leading, rest = self._split(y)
        return torch.cat([(leading - self.shift) * (-self.log_scale).exp(), rest], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.log_scale.sum(-1)


class Layer(NamedTuple):
    """One level of a hierarchy, within the first `w` coordinates.

    Coordinate `j` is shifted and scaled given coordinates `parents[:, j]`, which this layer leaves as
    they are. `parents` is `[p, w]`, or `[p, 1]` if all share them, and `weights` is `[1 + p, HEADS, w]`.
    The cost is linear in `w`.
    """

    parents: Tensor
    weights: Tensor

    @classmethod
    def identity(cls, parents: int, width: int, like: Tensor) -> Layer:
        weights = like.new_zeros(1 + parents, HEADS, width)
        # Unequal factors, so that a fit can tell them apart.
        weights[0, [0, 2]] = like.new_tensor([[0.8], [0.2]]).log()
        return cls(like.new_zeros(parents, width, dtype=torch.long), weights)

    def _affine(self, x: Tensor) -> Any:
        inputs = x.index_select(-1, self.parents.flatten()).view(-1, *self.parents.shape).movedim(1, 0)
        shift, log_scale = conditional(heads_of(self.weights, inputs))
        return _LeadingAffine(shift.view(*x.shape[:-1], -1), log_scale.view(*x.shape[:-1], -1))

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().call_and_ladj(latent)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        # Parents read the same on both sides, so the usual pass per coordinate is not needed.
        return self._affine(position).inv.call_and_ladj(position)

    def transform(self) -> AutoregressiveTransform:
        return AutoregressiveTransform(self._affine, passes=2)


class IAF(NamedTuple):
    """Layers from the top of a hierarchy down, then the model's own order, units and axes.

    `places[i]` is where the model's coordinate `i` stands in the learned order.
    """

    layers: tuple[Layer, ...]
    places: Tensor
    units: Linear | Basis

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        stack = ComposedTransform(*(layer.transform() for layer in self.layers))
        ordered, log_det = stack.call_and_ladj(latent)
        position, units_log_det = self.units.forward(ordered.index_select(-1, self.places))
        return position, log_det + units_log_det

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        standard, log_det = self.units.inverse(position)
        latent = standard.index_select(-1, self.places.argsort())
        for layer in reversed(self.layers):
            latent, layer_log_det = layer.inverse(latent)
            log_det = log_det + layer_log_det
        return latent, log_det
