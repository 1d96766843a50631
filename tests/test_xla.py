"""Ticks and loops under XLA."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
import torch
from torch.distributions import Normal

import torchmc
from tests.checks import SCHOOLS, SCHOOLS_LOG_TAU_TAILS, assert_mean, assert_moments, sample, standard_normal
from tests.exact import FUNNEL, random_flow
from tests.test_kernels import KERNELS
from torchmc.execution import engine, looped, operators, ticks, xla, xla_ticks
from torchmc.execution.chains import Chains
from torchmc.execution.loops import find_loops
from torchmc.execution.purity import purified
from torchmc.model.density import Model
from torchmc.model.guard import Guard
from torchmc.model.layout import Layout
from torchmc.model.route import Route
from torchmc.model.tracing import record

SERIES = torch.randn(400, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(xla_ticks, "_THREADED_ELEMENTS", 0)


@pytest.mark.parametrize("name", ["ghmc", "walnuts", "mixture"])
def test_shares_of_the_chains_take_the_eager_course(name, generator, two_threads, monkeypatch):
    monkeypatch.setattr(xla_ticks, "_LONGEST_CALL", 5)
    kernel = (KERNELS | {"ghmc": torchmc.GHMC(), "walnuts": torchmc.WALNUTS()})[name]
    start = FUNNEL(torch.randn(16, 3, generator=generator, dtype=torch.float64))
    model = Model(FUNNEL.log_prob, Layout(start.position[0], None), (), False, False)
    source = engine.Engine(Route(model).chosen(start).density, generator, False)
    steps = torch.linspace(0.2, 0.6, 16, dtype=torch.float64)
    chains = Chains(source, kernel, random_flow(3, generator), steps, 2.0).start(start)
    noises = source.noise(kernel, start.position, 12)
    inputs = ticks.Inputs(chains.state, chains.tuning, chains.latent.constants)
    compiled = xla_ticks.xla_ticks(kernel, chains.latent, next(ticks.ticks_of(noises)), inputs)
    torch.testing.assert_close(compiled(inputs, noises), ticks.eagerly(kernel, chains.latent, inputs, noises))


def test_a_run_is_right_repeatable_and_never_stale(two_threads, monkeypatch):
    def run(scale):
        return sample(
            lambda x, s: standard_normal(x / s), torch.zeros(3), args=torch.tensor(scale), compile=True
        ).draws

    monkeypatch.delattr(engine, "compiled_tick")
    first = run(1.0)
    assert torch.equal(first, run(1.0))
    assert_moments(first, 0, 1)
    monkeypatch.delattr(xla_ticks, "_XLATicks")
    assert_moments(run(2.0), 0, 4)


def test_a_neck_is_right_in_float32():
    assert_mean(sample(**SCHOOLS, ess=4000, compile=True).draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0], 0.05)


def test_an_operator_with_no_rule_takes_the_other_route(monkeypatch):
    calls = []
    monkeypatch.setattr(engine, "compiled_tick", lambda *job: calls.append(job) or ticks.in_place_tick(*job))
    assert_moments(
        sample(lambda x: standard_normal(x) + 0 * x.tanh().i0().sum(), torch.zeros(2), compile=True).draws,
        0,
        1,
    )
    assert calls


def test_a_wrong_build_is_not_used(monkeypatch):
    monkeypatch.setattr(xla_ticks, "_BUILT", ticks.Cache())
    monkeypatch.setitem(operators.ARITHMETIC, "sinh", lambda xp, x: xp.sinh(x) / 2)
    with pytest.warns(torchmc.PerformanceWarning, match="other values than the eager"):
        draws = sample(lambda x: standard_normal(x.sinh().asinh()), torch.zeros(3), compile=True).draws
    assert_moments(draws, 0, 1)


def test_jax_is_left_as_it_was_found():
    code = """
import warnings; warnings.simplefilter("error")
from tests.checks import *
sample(standard_normal, torch.zeros(2).double(), compile=True)
import jax
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
assert len(jax.devices("cpu")) == 3 and jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def garch(x, length):
    variances = [torch.ones((), dtype=x.dtype)]
    for t in range(1, length):
        variances.append(x[0].exp() + x[1].sigmoid() * variances[-1] + (SERIES[t - 1] - x[2]) ** 2 / 9)
    return Normal(x[2], torch.stack(variances).sqrt()).log_prob(SERIES[:length]).sum()


def forward_algorithm(x, length):
    emissions, moves = (
        Normal(x[:2], 1).log_prob(SERIES[:length, None]),
        torch.outer(x[:2], x[1:]).log_softmax(1),
    )
    joint = emissions[0]
    for t in range(1, length):
        joint = (joint[:, None] + moves).logsumexp(0) + emissions[t]
    return joint.logsumexp(0)


def two_lags_over_python_numbers(x, length):
    errors, total = [x[0] * 0, x[1] * 0], 0
    for value in SERIES[:length].tolist():
        errors.append(value - x[0] - x[1].tanh() * errors[-1] / 2 - x[2].tanh() * errors[-2] / 3)
        total = total + Normal(0.0, 1.0).log_prob(errors[-1])
    return total


def filter_and_smoother(x, length):
    levels, smooth = [x[0]], [x[1]]
    for row in SERIES[:length] * x[2]:
        levels.append(levels[-1].tanh() + row)
    for level in reversed(levels):
        for inner in range(3):
            smooth.append(smooth[-1].sin() * x[inner] + level)
    return -torch.stack(smooth[::3]).square().sum()


LOOPS = [garch, forward_algorithm, two_lags_over_python_numbers, filter_and_smoother]


def model_of(loop, length):
    return Model(partial(loop, length=length), Layout(torch.zeros(3, dtype=torch.float64)), (), False, False)


@pytest.mark.parametrize("loop", LOOPS)
def test_what_is_compiled_does_not_grow_with_a_loops_length(loop):
    def size(length):
        model = model_of(loop, length)
        recording = purified(record(lambda x: model.guarded(x, Guard()), [model.layout.origin]))
        rolled = sum((found.turns - 1) * len(found.body) for found in find_loops(recording))
        return len(recording.steps) - rolled, recording.elements / length

    (short, short_elements), (long, long_elements) = size(50), size(200)
    assert long < 1.2 * short < 600 and long_elements < 1.2 * short_elements


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_the_density_as_written(loop, generator):
    model, positions = model_of(loop, 120), torch.randn(11, 3, generator=generator, dtype=torch.float64) / 2
    density = looped.looped_if_long(record(lambda x: model.guarded(x, Guard()), [positions[0]]))
    assert density.looped
    torch.testing.assert_close(density(positions)[1:], model.one_by_one(positions))


def test_a_looped_model_follows_new_data():
    def log_prob(x, series):
        total = 0
        for row in series:
            total = total - (row - x).square().sum() / 2
        return total

    sampler = torchmc.Sampler(log_prob, torch.zeros(1).double(), args=SERIES[:200], seed=0, progress=False)
    assert sampler._core.engine.density.looped
    assert_moments(sampler.run().draws, SERIES[:200].mean(), 1 / 200)
    sampler.warmup(SERIES[200:] + 1)
    assert_moments(sampler.run().draws, SERIES[200:].mean() + 1, 1 / 200)


def test_a_recurrence_too_short_for_a_loop_is_not_repeated_in_each_reader():
    def sines(length):
        model = model_of(filter_and_smoother, length)
        recording = purified(record(lambda x: model.guarded(x, Guard()), [model.layout.origin]))
        arrays = [t.numpy() for t in (*recording.inputs, *recording.constants)]
        with jax.enable_x64(True):
            build = jax.jit(lambda *given: xla.evaluate(recording, given)).lower(*arrays).compile()
        return build.as_text().count("sine(")

    assert sines(8) < 2.5 * sines(4)
