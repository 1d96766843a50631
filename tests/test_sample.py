import contextlib
import io
import subprocess
import sys

import arviz
import pytest
import torch

import torchmc
from tests.checks import SCHOOLS, assert_mean, assert_moments, sample, standard_normal

ROOT = torch.tensor([[1e-3, 0.0, 0.0], [5.0, 0.1, 0.0], [-200.0, 100.0, 30.0]])
CENTRE = torch.tensor([0.01, -20.0, 1000.0])


def whitened(x):
    return (x - CENTRE.to(x)) @ ROOT.to(x).inverse().T


@pytest.fixture(scope="module")
def schools():
    return sample(**SCHOOLS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", ["auto", "walnuts"])
def test_a_badly_scaled_normal_is_right_and_cheap(kernel, dtype):
    result = sample(lambda x: standard_normal(whitened(x)), torch.zeros(3, dtype=dtype), kernel=kernel)
    assert result.converged and result.draws.dtype == dtype
    assert_moments(whitened(result.draws), 0, 1)
    if kernel == "auto":
        assert sum(result.gradient_evaluations.values()) < 6000
        assert result.choices["flow"].startswith("none")


def test_scales_twelve_decades_apart():
    scales = torch.logspace(-6, 6, 7, dtype=torch.float64)
    assert_moments(sample(lambda x: standard_normal(x / scales - 3), 0 * scales).draws / scales, 3, 1)


def test_a_converged_result_passes_arviz(schools):
    data = schools.to_arviz()
    assert schools.converged and schools.warnings == []
    assert data.posterior["theta"].dims == ("chain", "draw", "theta_dim_0")
    assert data.sample_stats["diverging"].shape == schools.draws["mu"].shape
    for name in schools.draws:
        assert arviz.rhat(data)[name].max() <= 1.01
        assert arviz.ess(data)[name].min() >= 1000


def test_lp_is_the_unconstrained_log_density(schools):
    draw = {name: values[3, 5] for name, values in schools.draws.items()}
    torch.testing.assert_close(schools.stats["lp"][3, 5], SCHOOLS["log_prob"](draw) + draw["tau"].log())


def test_the_summary_reads_and_prints(schools):
    summary = schools.summary()
    assert summary["theta[2]"]["mean"] == pytest.approx(schools.draws["theta"][..., 2].mean().item())
    assert summary["tau"]["95%"] == pytest.approx(schools.draws["tau"].quantile(0.95).item())
    assert len(str(summary).splitlines()) == 13 and "Converged." in str(summary)


def test_results_round_trip_and_damaged_files_are_refused(schools, tmp_path):
    path = tmp_path / "result.pt"
    schools.save(path)
    loaded = torchmc.Result.load(path)
    torch.testing.assert_close((loaded.draws, loaded.stats), (schools.draws, schools.stats), rtol=0, atol=0)
    assert (loaded.converged, loaded.choices) == (True, schools.choices)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="truncated"):
        torchmc.Result.load(path)
    torch.save({"weights": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a torchmc result"):
        torchmc.Result.load(path)


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_seed_fixes_the_draws_in_any_mode(schools, mode):
    with mode():
        torch.testing.assert_close(sample(**SCHOOLS).draws, schools.draws, rtol=0, atol=0)


def test_global_state_is_left_alone():
    before = torch.get_rng_state()
    first, second = (sample(**SCHOOLS, seed=None).draws["mu"][:, 0] for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before) and not torch.equal(first, second)
    code = "import torch, torchmc; assert torch.distributions.Distribution._validate_args"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_gradient_is_counted():
    rows = []

    def log_prob(x):
        rows.append(len(x) + 0 * int(x.sum() > 0))  # The branch forces real calls.
        return (x - x.exp()).sum(1)

    result = sample(log_prob, torch.zeros(2), batched=True, flow=True)
    assert sum(result.gradient_evaluations.values()) == pytest.approx(sum(rows), abs=5)


def test_fixed_lengths_are_exact(monkeypatch):
    monkeypatch.setattr("torchmc.sampling.conclusion._missed_mass", lambda run: [])  # It counts as warmup.
    result = sample(standard_normal, torch.zeros(2), chains=5, draws=333, tune=200)
    assert result.draws.shape == (5, 333, 2) and result.stats["n_steps"].shape == (5, 333)
    assert 200 * 5 <= result.gradient_evaluations["warmup"] < 200 * 5 + 50


@pytest.mark.parametrize("draws", [1, 3, 12])
def test_too_few_draws_are_returned_but_not_trusted(draws):
    with pytest.warns(torchmc.ConvergenceWarning, match="more draws"):
        result = sample(standard_normal, torch.zeros(2), draws=draws, tune=0)
    assert result.draws.shape == (16, draws, 2) and "NOT CONVERGED" in str(result.summary())


def test_the_budget_ends_a_run():
    with pytest.warns(torchmc.ConvergenceWarning, match="max_gradients=2,000"):
        result = sample(standard_normal, torch.zeros(2), ess=100_000, max_gradients=2000)
    assert not result.converged and result.gradient_evaluations["sampling"] < 2000 + 16 * 8


@pytest.mark.parametrize("chains", [1, 1024])
def test_one_chain_and_many(chains):
    result = sample(lambda x: (x - x.exp()).sum(), torch.zeros(2), chains=chains)
    assert result.converged and len(result.draws) == chains
    assert_mean(result.draws.exp(), 1)


def test_stopping_does_not_bias_the_draws():
    runs = [
        sample(lambda x: (x - x.exp()).sum(), torch.zeros(2), flow=False, seed=seed) for seed in range(24)
    ]
    moments = torch.stack([torch.stack([r.draws.exp().mean() - 1, r.draws.mean() + 0.5772157]) for r in runs])
    assert (moments.mean(0).abs() < 4 * moments.std(0) / len(runs) ** 0.5).all()


def test_the_bar_shows_the_phase_and_the_diagnostics():
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        sample(**SCHOOLS, progress=True)
    assert all(word in shown.getvalue() for word in ["warmup", "sampling", "ESS", "R-hat", "0 divergences"])


def test_a_notebook_shows_the_summary_as_a_table_and_names_as_text():
    page = sample(lambda p: standard_normal(p["<b>"]), {"<b>": torch.zeros(2)}).summary()._repr_html_()
    assert (
        page.count("<tr>") == 3 and "&lt;b&gt;[1]" in page and "<b>" not in page and "<p>Converged." in page
    )
