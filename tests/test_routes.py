"""Random densities have one value and gradient by every route, beside a constant that could hide a term."""

import random
from functools import partial

import pytest
import torch
from torch import distributions as dist
from torch.nn import functional

import torchmc
from torchmc.execution import ticks
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.execution.xla_ticks import xla_ticks
from torchmc.model.density import Model
from torchmc.model.layout import Layout
from torchmc.model.route import Route
from torchmc_flows import Linear, Point

SIZE, CONSTANT = 4, 1e6
INDEX = torch.tensor([2, 0, 2, 1])
COUNTS = torch.tensor([0.0, 3, 1, 2]).double()
MATRIX = torch.arange(16.0).double().sin().view(SIZE, SIZE)


def _assigned(a, b):
    out = torch.zeros(SIZE, dtype=a.dtype)
    out[:2], out[2] = a[2:], b[0]
    out[3] += a[1] * b[1]
    out[out > 1] = 1.0
    return out


def _recursion(a, b):
    states = [a[0]]
    for step in range(1, SIZE):
        states.append(states[-1] * b[step].tanh() + COUNTS[step])
    return torch.stack(states)


def _covariance(a):
    return torch.outer(a, a) + torch.eye(SIZE)


# Each takes two vectors, and gives one of moderate size.
OPERATIONS = [
    *(
        lambda a, b, f=f: f(a)
        for f in [torch.tanh, torch.sin, torch.atan, torch.erf, torch.asinh, torch.sigmoid]
    ),
    *(
        lambda a, b, f=f: f(a)
        for f in [functional.softplus, functional.logsigmoid, functional.elu, functional.gelu]
    ),
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp, torch.hypot),
    lambda a, b: a / (1 + b.square()),
    lambda a, b: (a.abs() + 0.5) ** b.tanh(),
    lambda a, b: (a.square() + 1).lgamma() - b.exp().log1p() + a.clamp(-1, 1).expm1(),
    lambda a, b: torch.where(a > 0, a**1.5, b),
    lambda a, b: (a > b) * b + (a > 0).sum() * a / 4 + (b < 1e-50).double(),
    lambda a, b: a.masked_fill(COUNTS == 0, 2.0).relu() + b.floor() * a,
    lambda a, b: a[INDEX] + b.flip(0).roll(1),
    lambda a, b: a.gather(0, b.argsort()) + b.sort().values,
    lambda a, b: torch.zeros_like(a).index_add(0, INDEX, a * b),
    lambda a, b: a.cumsum(0) - b.logcumsumexp(0) + a.tanh().cumprod(0),
    lambda a, b: a.softmax(0) + b.log_softmax(0) + a.logsumexp(0),
    lambda a, b: (a - a.mean()) / b.std() + b.max() - a.norm(),
    lambda a, b: torch.outer(a, b).amax(-1) + torch.outer(a, b).amin((0, 1), keepdim=True)[0],
    lambda a, b: torch.cat([a[1:], b[:1]]).view(2, 2).T.flatten(),
    lambda a, b: torch.tensor([a[0], b[1], 0.5, a[2] * b[3]]),
    lambda a, b: MATRIX @ a + torch.einsum("i,ij,j->j", a, MATRIX, b) / 4,
    lambda a, b: a * torch.linalg.cholesky(_covariance(b)).diagonal(),
    lambda a, b: dist.Normal(a, functional.softplus(b) + 0.5).log_prob(COUNTS),
    lambda a, b: dist.StudentT(3 + b.square(), a).log_prob(COUNTS),
    lambda a, b: dist.Poisson(functional.softplus(a)).log_prob(COUNTS),
    lambda a, b: dist.Bernoulli(logits=a).log_prob(COUNTS.clamp_max(1)),
    lambda a, b: dist.Categorical(logits=a).log_prob(INDEX),
    lambda a, b: dist.Beta(1 + a.sigmoid(), 2.0).log_prob(b.tanh() / 3 + 0.5),
    lambda a, b: torch.where(b > 0, dist.Gamma(2 + a.sigmoid(), 1.0).log_prob(b), a),
    lambda a, b: dist.MultivariateNormal(a, _covariance(b)).log_prob(COUNTS) * a.cos(),
    _assigned,
    _recursion,
]
UNDER_XLA = OPERATIONS.copy()
OPERATIONS += [
    lambda a, b: a.median() * b,
    lambda a, b: torch.linalg.solve(_covariance(a), b),
    lambda a, b: functional.conv1d(a[None], b[None, None, :3], padding=1)[0],
]


def random_density(operations, rng):
    program = [
        (operation, rng.randint(0, step + 1), rng.randint(0, step + 1))
        for step, operation in enumerate(operations)
    ]

    def log_prob(x):
        values = list(x)
        for operation, first, second in program:
            values.append(operation(values[first], values[second] + 0.1 * x[1]).asinh())
        return torch.stack(values[2:]).sum() - x.square().sum() / 2 - CONSTANT

    return log_prob


def assert_routes_agree(log_prob, generator, builders):
    positions = torch.randn(8, 2 * SIZE, generator=generator, dtype=torch.float64)
    model = Model(log_prob, Layout(positions[0].view(2, SIZE)), (), False, False)

    def assert_right(point):
        values, gradients = model.one_by_one(point.position)
        assert values.isfinite().all()
        torch.testing.assert_close(point.log_density + CONSTANT, values + CONSTANT, rtol=0, atol=1e-6)
        torch.testing.assert_close(point.gradient, gradients, rtol=1e-6, atol=1e-6)

    route = Route(model).chosen(Point(positions[:3], *model.one_by_one(positions[:3]))).reviewed(positions)
    assert_right(start := route.density(positions))
    engine, kernel = Engine(route.density, generator, False), torchmc.GHMC()
    identity = Linear.diagonal(0 * positions[0], 1 + 0 * positions[0])
    chains = Chains(engine, kernel, identity, 0.05, 1.0).start(start)
    noises = engine.noise(kernel, positions, 4)
    inputs = ticks.Inputs(chains.state, chains.tuning, chains.latent.constants)
    for build in builders:
        state, _ = build(kernel, chains.latent, next(ticks.ticks_of(noises)), inputs)(inputs, noises)
        assert (state.point.position != positions).any(1).sum() > 4
        assert_right(state.point)


def compiled(*job):
    return partial(ticks.in_place, ticks.compiled_tick(*job))


@pytest.mark.parametrize("seed", range(24))
def test_recorded_and_translated(seed, generator):
    rng = random.Random(seed)
    operations = [*OPERATIONS[seed::24], *rng.sample(OPERATIONS, 4)]
    assert_routes_agree(random_density(operations, rng), generator, [ticks.transcribed])


def test_compiled_with_every_operation(generator):
    rng = random.Random(0)
    assert_routes_agree(random_density(rng.sample(OPERATIONS, len(OPERATIONS)), rng), generator, [compiled])


@pytest.mark.parametrize("seed", range(6))
def test_under_xla(seed, generator):
    rng = random.Random(seed)
    assert_routes_agree(random_density(UNDER_XLA[seed::6], rng), generator, [xla_ticks])
