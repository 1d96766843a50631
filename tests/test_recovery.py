"""Interrupts, exceptions and kills lose nothing, and saved files keep opening."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import torchmc
from tests.checks import SCHOOLS, assert_moments, sample, standard_normal
from torchmc.execution import cost, engine
from torchmc.execution.chains import Chains
from torchmc.sampling.collector import Collector
from torchmc.sampling.pages import Pages
from torchmc.sampling.run import Run

SAVED = Path(__file__).parent / "saved"


def fail_at(monkeypatch, owner, method, call, failure):
    """Make the `call`-th call of a method raise `failure`, or call it if it is a function."""
    real, calls = getattr(owner, method), []

    def failing(*args):
        calls.append(None)
        if len(calls) == call:
            raise failure()
        return real(*args)

    monkeypatch.setattr(owner, method, failing)


def assert_same(first, second):
    torch.testing.assert_close((first.draws, first.stats), (second.draws, second.stats), rtol=0, atol=0)
    assert first.gradient_evaluations == second.gradient_evaluations
    assert (first.converged, first.choices) == (second.converged, second.choices)


@pytest.mark.parametrize(("owner", "method"), [(Collector, "add"), (Pages, "write")])
def test_ctrl_c_returns_the_first_draws_of_the_unbroken_run(monkeypatch, request, owner, method):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    whole = sample(standard_normal, torch.zeros(2), draws=2000)
    fail_at(monkeypatch, owner, method, 3, lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(5))
    with pytest.warns(torchmc.ConvergenceWarning, match="interrupted by Ctrl-C"):
        result = sample(standard_normal, torch.zeros(2), draws=2000)
    length = result.draws.shape[1]
    assert result.interrupted and not result.converged and not whole.interrupted and 100 < length < 2000
    assert torch.equal(result.draws, whole.draws[:, :length])
    assert torch.equal(result.stats["n_steps"], whole.stats["n_steps"][:, :length])


def test_ctrl_c_in_warmup_returns_no_unadjusted_draw(monkeypatch):
    fail_at(monkeypatch, Chains, "advance", 3, KeyboardInterrupt)
    with pytest.warns(torchmc.ConvergenceWarning, match="no draws"):
        result = sample(**SCHOOLS)
    assert result.interrupted and result.draws["theta"].shape == (16, 0, 8)
    assert "NOT CONVERGED" in str(result.summary())


def test_an_exception_in_the_density_carries_the_draws():
    calls = []

    def log_prob(x):
        calls.append(x.sum().item())
        return -x.square().sum(1) / 2 + 0 / (len(calls) < 900)

    with pytest.raises(ZeroDivisionError, match="partial_result") as caught:
        sample(log_prob, torch.zeros(2), batched=True, draws=5000)
    partial = caught.value.partial_result
    assert partial.interrupted and partial.draws.shape[1] > 200
    assert_moments(partial.draws, 0, 1)


def test_a_warning_made_an_error_carries_the_draws():
    with pytest.raises(torchmc.ConvergenceWarning) as caught:
        sample(standard_normal, torch.zeros(2), draws=10)
    assert caught.value.partial_result.draws.shape == (16, 10, 2)


@pytest.mark.parametrize(
    ("owner", "method", "call"), [(Chains, "advance", 5), (Run, "advance", 1), (Run, "advance", 3)]
)
def test_a_checkpoint_resumes_to_the_unbroken_run(monkeypatch, tmp_path, owner, method, call):
    options = SCHOOLS | {"ess": 4000, "checkpoint": tmp_path / "new folder" / "run.pt", "checkpoint_every": 0}
    fail_at(monkeypatch, owner, method, call, MemoryError)
    with pytest.raises(MemoryError):
        sample(**options)
    whole = sample(**SCHOOLS, ess=4000)
    assert_same(sample(**options), whole)
    fail_at(monkeypatch, Chains, "advance", 1, AssertionError)  # A finished run is only read back.
    assert_same(sample(**options), whole)


def test_a_resumed_run_compiles_where_the_unbroken_one_does(monkeypatch, tmp_path, without_xla):
    def rounding_differently(*args):
        tick = real(*args)
        return lambda *inputs: [tick(*inputs)[0] + torch.eye(16, 14) * (torch.arange(14) < 3) * 1e-3]

    real = engine.compiled_tick
    monkeypatch.setattr(engine, "compiled_tick", rounding_differently)
    monkeypatch.setattr(cost, "INDUCTOR", (40_000, 0))
    options = {"log_prob": standard_normal, "init": torch.zeros(3), "draws": 1000}
    whole = sample(**options)
    fail_at(monkeypatch, Run, "advance", 4, MemoryError)
    with pytest.raises(MemoryError):
        sample(**options, checkpoint=tmp_path / "run.pt", checkpoint_every=0)
    assert_same(sample(**options, checkpoint=tmp_path / "run.pt"), whole)


def test_kill_9_resumes_to_the_same_draws(tmp_path):
    path = tmp_path / "run.pt"
    code = (
        "import torch; from tests.checks import *; torch.set_num_threads(1); "
        f"sample(standard_normal, torch.zeros(2), draws=6000, checkpoint={str(path)!r}, checkpoint_every=0)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[1]) as child:
        while child.poll() is None and not (path.exists() and path.stat().st_size > 600_000):
            time.sleep(0.005)
        child.kill()
    assert not torch.load(path, weights_only=True)["content"]["ranks"][0]["run"]["done"]
    resumed = sample(standard_normal, torch.zeros(2), draws=6000, checkpoint=path)
    assert_same(resumed, sample(standard_normal, torch.zeros(2), draws=6000))
    assert list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_of_anything_else_is_refused_and_kept(tmp_path):
    def run(centre=0.0, **options):
        return sample(lambda x: standard_normal(x - centre), torch.zeros(2), checkpoint=path, **options)

    path = tmp_path / "run.pt"
    result = run()
    content = path.read_bytes()
    with pytest.raises(ValueError, match="has seed 0, not 1"):
        run(seed=1)
    with pytest.raises(ValueError, match="another log_prob or other data"):
        run(centre=0.1)
    assert path.read_bytes() == content
    path.write_bytes(content[:2000])
    with pytest.raises(ValueError, match="truncated"):
        run()
    result.save(path)
    with pytest.raises(ValueError, match="not a torchmc checkpoint"):
        run()
    assert_same(torchmc.Result.load(path), result)


def test_a_result_of_format_1_opens():
    result = torchmc.Result.load(SAVED / "result-1.pt")
    assert result.draws["theta"].shape == (2, 10, 8) and result.stats["lp"].shape == (2, 10)
    draw = {name: values[1, 4] for name, values in result.draws.items()}
    torch.testing.assert_close(result.stats["lp"][1, 4], SCHOOLS["log_prob"](draw) + draw["tau"].log())
    assert not result.converged and not result.interrupted and "more draws" in result.warnings[0]


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    path = tmp_path / "run.pt"
    path.write_bytes((SAVED / "checkpoint-1.pt").read_bytes())
    saved = torch.load(path, weights_only=True)["content"]["ranks"][0]["run"]["collector"]
    result = sample(**SCHOOLS, chains=2, draws=1500, thin=4, checkpoint=path)
    assert result.converged and result.choices["flow"].startswith("IAF")
    assert torch.equal(result.draws["theta"][:, 0], saved["pages"][0][saved["skip"], :, :8])


def test_a_sampler_state_of_format_1_resumes():
    sampler = torchmc.Sampler(**SCHOOLS, chains=2, progress=False)
    sampler.load_state_dict(torch.load(SAVED / "sampler-state-1.pt", weights_only=True))
    result = sampler.run(ess=400)
    assert result.converged and abs(result.draws["mu"].mean() - 4.4) < 0.7


def test_a_file_from_a_later_release_says_to_upgrade(tmp_path):
    torch.save(torch.load(SAVED / "result-1.pt", weights_only=True) | {"version": 99}, tmp_path / "later.pt")
    with pytest.raises(ValueError, match="upgrade torchmc"):
        torchmc.Result.load(tmp_path / "later.pt")


@pytest.mark.filterwarnings("ignore::torchmc.PerformanceWarning")
@pytest.mark.parametrize("route", ["recorded", "recorded by another torch", "branching", "branching rows"])
def test_a_changed_prior_beside_much_data_is_refused(route, tmp_path, generator, monkeypatch):
    data = 50 + torch.randn(1000, generator=generator)

    def run(centre, scale):
        def log_prob(x, *row):
            x = -x if route.startswith("branching") and x > 1e9 else x
            return standard_normal((x - centre) / scale) + standard_normal(data - x)

        rows = torch.zeros(1) if route.endswith("rows") else None
        return sample(log_prob, 0.0, checkpoint=tmp_path / "run.pt", chains=4, observations=rows)

    first = run(0, 1)
    if "another" in route:
        monkeypatch.setattr(torch, "__version__", "99")
    with pytest.raises(ValueError, match="another log_prob or other data"):
        run(3, 2)
    assert torch.equal(run(0, 1).draws, first.draws)


def test_the_slightest_change_in_the_data_is_refused(tmp_path):
    def run():
        return sample(lambda x: standard_normal(x - data.mean()), 0.0, checkpoint=tmp_path / "run.pt")

    data = torch.ones(10_000)
    run()
    data[17] += 1e-4
    with pytest.raises(ValueError, match="another log_prob or other data"):
        run()
