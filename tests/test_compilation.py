import pytest
import torch
from torch import _inductor

import torchmc
from tests.checks import assert_mean, assert_moments, sample, standard_normal
from torchmc.execution import cost, ticks

pytestmark = pytest.mark.usefixtures("without_xla")


@pytest.fixture
def compilations(monkeypatch):
    """Counts calls of the compiler, starting from an empty cache of ticks."""
    calls, real = [], _inductor.compile
    monkeypatch.setattr(ticks, "_COMPILED", ticks.Cache())
    monkeypatch.setattr(_inductor, "compile", lambda *args: calls.append(args) or real(*args))
    return calls


def test_compiled_runs_are_right_repeatable_and_never_stale(compilations):
    centre = torch.zeros(3)

    def log_prob(x, scale):
        return standard_normal((x - centre) / scale)

    def run(scale):
        return sample(log_prob, torch.zeros(3), args=(torch.tensor(scale),), compile=True).draws

    first = run(1.0)
    assert_moments(first, 0, 1)
    assert len(compilations) == 2
    assert torch.equal(run(1.0), first)
    centre = torch.full((3,), 5.0)
    assert_moments(run(2.0), 5, 4)
    assert len(compilations) == 2


def test_a_changed_python_number_is_a_new_graph():
    scale = 1.0

    def log_prob(x):
        return standard_normal(x / scale)

    assert_moments(sample(log_prob, torch.zeros(2)).draws, 0, 1)
    scale = 3.0
    assert_moments(sample(log_prob, torch.zeros(2)).draws, 0, 9)


def test_a_gradient_that_comes_out_transposed_is_read_rightly(generator):
    matrix = torch.eye(100, dtype=torch.float64) + torch.randn(100, 100, generator=generator) / 30
    result = sample(lambda x: standard_normal(matrix @ x), matrix[0], compile=True, tune=100, draws=300)
    assert_moments(result.draws @ matrix.T, 0, 1)


def test_walnuts_with_a_flow_compiles():
    def funnel(x):
        return standard_normal(torch.stack([x[0], x[1] / x[0].exp()])) - x[0]

    result = sample(funnel, torch.zeros(2, dtype=torch.float64), kernel="walnuts", flow=True, compile=True)
    assert_moments(result.draws[..., 1] / result.draws[..., 0].exp(), 0, 1)


def test_auto_leaves_a_short_run_eager_and_compiles_a_long_one(compilations, monkeypatch):
    sample(standard_normal, torch.zeros(3))
    assert not compilations
    monkeypatch.setattr(cost, "INDUCTOR", (40_000, 0))
    assert_moments(sample(standard_normal, torch.zeros(3), draws=2000).draws, 0, 1)
    assert len(compilations) == 1


def test_without_a_compiler_the_run_is_the_eager_one(compilations):
    eager = sample(standard_normal, torch.zeros(4), compile=False)
    missing = _inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True})
    with missing, pytest.warns(torchmc.PerformanceWarning, match="compilation failed") as notices:
        result = sample(standard_normal, torch.zeros(4), compile=True)
    assert len(compilations) == 1 and sum(n.category is torchmc.PerformanceWarning for n in notices) == 1
    assert torch.equal(result.draws, eager.draws)


def test_a_miscompiled_tick_is_not_used(compilations, monkeypatch):
    def miscompile(graph, *_):
        return lambda *inputs: [graph(*inputs)[0] * 1.1]

    monkeypatch.setattr(_inductor, "compile", miscompile)
    with pytest.warns(torchmc.PerformanceWarning, match="other values than the eager"):
        assert_moments(sample(standard_normal, torch.zeros(4), compile=True).draws, 0, 1)


def test_a_start_so_far_out_that_rounding_decides_its_first_ticks_still_compiles():
    years = torch.linspace(3950, 4010, 60)
    result = sample(
        lambda x: standard_normal(x[0] + x[1] * years - years.sin()), torch.zeros(2), compile=True
    )
    assert_mean(result.draws @ torch.tensor([1, years.mean()]), years.sin().mean())
