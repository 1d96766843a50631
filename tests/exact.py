"""Targets with exact draws, and the measure of how far a sample is from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchmc_flows import IAF, Composed, Layer, Linear, Point, Warp


class Exact(NamedTuple):
    """`log_prob` is batched, and `to_normal` maps the target onto independent standard normals."""

    log_prob: Callable
    from_normal: Callable
    to_normal: Callable

    def __call__(self, position):
        with torch.enable_grad():
            leaf = position.detach().requires_grad_()
            value = self.log_prob(leaf)
            return Point(position, value.detach(), torch.autograd.grad(value.sum(), leaf)[0])


def _funnel_log_prob(x):
    v, rest = x[..., 0], x[..., 1:]
    return -(v**2) / 8 - rest.shape[-1] * v / 2 - rest.square().sum(-1) * (-v).exp() / 2


FUNNEL = Exact(
    _funnel_log_prob,
    lambda z: torch.cat([2 * z[..., :1], z[..., :1].exp() * z[..., 1:]], -1),
    lambda x: torch.cat([x[..., :1] / 2, (-x[..., :1] / 2).exp() * x[..., 1:]], -1),
)

# Each coordinate is the logarithm of an exponential variable.
SKEWED = Exact(
    lambda x: (x - x.exp()).sum(-1),
    lambda z: (-torch.special.log_ndtr(-z)).log(),
    lambda x: torch.special.ndtri(-torch.expm1(-x.exp())),
)

# Half-normal coordinates. Beyond the wall, the value and the gradient are NaN.
WALLED = Exact(
    lambda x: (-x.square() / 2 + 0 * x.sqrt()).sum(-1),
    lambda z: torch.special.ndtri((1 + torch.special.ndtr(z)) / 2),
    lambda x: torch.special.ndtri(torch.erf(x / math.sqrt(2))),
)


def largest_error(normals):
    """The largest miss, in standard errors, over moments and tail shares of independent rows."""
    tail = 0.5 * math.erfc(1.5 / math.sqrt(2))
    terms = [normals, normals**2 - 1, (normals < -1.5).double() - tail, (normals > 1.5).double() - tail]
    terms.append(normals[:, :1] * (normals[:, 1:] ** 2 - 1))
    terms = torch.cat(terms, 1)
    return float((terms.mean(0) / terms.std(0)).abs().max() * len(terms) ** 0.5)


def random_linear(size, generator, spread=0.3):
    noise = torch.randn(size + 3, size, generator=generator, dtype=torch.float64)
    basis = torch.linalg.qr(noise[3:]).Q
    return Linear.of(spread * noise[0], (spread * noise[1]).exp(), basis, (spread * noise[2]).exp())


def random_flow(size, generator, spread=0.1):
    """Every kind of map, composed as warmup composes them, and fitted to nothing."""

    def noise(*shape):
        return spread * torch.randn(shape, generator=generator, dtype=torch.float64)

    layers = []
    for child in range(size - 2, -1, -1):
        parents, weights = Layer.identity(2, size - 1, noise(1))
        parents[:, child] = torch.tensor([child + 1, size - 1])
        weights[..., child] += noise(*weights.shape[:2])
        layers.append(Layer(parents, weights))
    units = Linear.diagonal(noise(size), noise(size).exp())
    iaf = IAF(tuple(layers), torch.randperm(size, generator=generator), units)
    return Composed(random_linear(size, generator, spread), Composed(Warp(*noise(5, size)), iaf))
