"""Targets with exact draws, and the measure of how far a sample is from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchmc.kernels import GHMC, Noise, Tuning
from torchmc.trees import each, placed
from torchmc_flows import IAF, Composed, Layer, Linear, Point, Warp, pull_back

SIZE = 3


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
    return float((terms.mean(0) / terms.std(0)).abs().nan_to_num(math.inf).max() * len(terms) ** 0.5)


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


def error_after_transitions(kernel, exact, flow=False, chains=6000, transitions=None, step=1.2, like=None):
    """`flow` is a map to move through, or True for a random one. `like` sets the chains' device and dtype."""
    generator = torch.Generator().manual_seed(1)
    transitions = transitions or (6 if isinstance(kernel, GHMC) else 2)
    source = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
    start = exact.from_normal(torch.randn(chains, SIZE, **source))
    with torch.device("cpu"):
        geometry = random_flow(SIZE, generator) if flow is True else flow
    start, geometry = placed((start, geometry), start if like is None else like)
    target = (lambda y: pull_back(geometry.forward, exact, y)) if flow else exact

    def noise(count):
        normals, uniforms = kernel.noise_sizes(SIZE)
        return placed(
            Noise(torch.randn(count, normals, **source), torch.rand(uniforms, count, **source)), start
        )

    tuning = Tuning(*start.new_tensor([step, 2.0]))
    state = kernel.start(target(geometry.inverse(start)[0] if flow else start), tuning, noise(chains))
    end, running = torch.empty_like(start), torch.arange(chains, device=start.device)
    left = torch.full_like(running, transitions)
    while (left > 0).any():
        state, report = kernel.tick(state, target, tuning, noise(len(running)))
        left = left - report.finished.long()
        done = report.finished & (left == 0)
        end[running[done]] = state.point.position[done]
        # A few chains stay on, as partners for those that need some.
        kept = (left > 0) | (running < 8)
        state, left, running = each(lambda t, kept=kept: t[kept], (state, left, running))
    end = geometry.forward(end)[0] if flow else end
    assert (end - start).norm(dim=-1).median() > 0.3, "the chains hardly moved"
    return largest_error(exact.to_normal(end.cpu().double()))
