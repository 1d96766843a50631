"""Many posteriors in one call."""

import pytest
import torch
from torch.distributions import Gamma, Poisson, constraints

import torchmc
from tests.checks import SCHOOLS, SCHOOLS_LOG_TAU_TAILS, assert_moments, sample, standard_normal
from torchmc.observations import survey
from torchmc.observations.batch import Batch


def shifted(x, centre):
    return standard_normal(x - centre)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scales_four_decades_apart_are_each_tuned_on_their_own(generator, dtype):
    scale = torch.logspace(-2, 2, 20, dtype=dtype)
    centre = 5 * scale[:, None] * torch.randn(20, 3, generator=generator, dtype=dtype)
    mixing = torch.randn(20, 3, 3, generator=generator, dtype=dtype) + 3 * torch.eye(3)
    result = sample(
        lambda x, row: standard_normal(row["mixing"] @ (x - row["centre"]) / row["scale"]),
        torch.zeros(3, dtype=dtype),
        observations={"centre": centre, "scale": scale, "mixing": mixing.numpy()},
    )
    assert result.choices["observations"] == "20 side by side, 0 one at a time"
    assert result.observation_converged.all() and result.draws.shape[:3] == result.stats["lp"].shape
    assert result.stats["n_steps"].float().mean((0, 1)).max() < 3
    whitened = (mixing[7] @ (result.draws[2, 5, 7] - centre[7])) / scale[7]
    torch.testing.assert_close(result.stats["lp"][2, 5, 7], standard_normal(whitened), rtol=0, atol=1e-3)
    assert_moments(result.draws, centre, mixing.inverse().square().sum(-1) * scale[:, None] ** 2)


def test_constraints_args_and_files(tmp_path):
    def log_prob(p, counts, prior):
        return Gamma(prior, 1).log_prob(p["rate"]) + Poisson(p["rate"]).log_prob(counts).sum()

    counts = torch.tensor([[0.0, 0], [1, 3], [900, 1000]])
    result = sample(log_prob, {"rate": 1.0}, constraints=constraints.positive, args=2.0, observations=counts)
    shape, rates = 2 + counts.sum(1), result.draws["rate"]
    assert_moments(rates, shape / 3, shape / 9)
    assert result.stats["lp"].shape == rates.shape
    assert result.summary()["rate[2]"]["ess_bulk"] >= 1000
    assert result.to_arviz().posterior["rate"].dims == ("chain", "draw", "observation")
    result.save(tmp_path / "result.pt")
    assert torchmc.Result.load(tmp_path / "result.pt").observation_converged.tolist() == [True] * 3


def test_funnels_are_right_in_their_necks():
    result = sample(
        **SCHOOLS | {"log_prob": lambda p, _: SCHOOLS["log_prob"](p)}, observations=torch.zeros(3), ess=4000
    )
    shares = (result.draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0]).float().mean((0, 1))
    assert ((shares > 0.03) & (shares < 0.075)).all()


def test_one_bad_observation_is_named_and_spoils_no_other():
    def log_prob(x, gap):
        return torch.logaddexp(standard_normal((x - gap) / 0.1), standard_normal((x + gap) / 0.1))

    with pytest.warns(torchmc.ConvergenceWarning, match="Observation 1: "):
        result = sample(
            log_prob, torch.zeros(2), observations=torch.tensor([0.0, 1, 0]), max_gradients=50_000
        )
    assert result.observation_converged.tolist() == [True, False, True] and not result.converged
    assert_moments(result.draws[:, :, [0, 2]], 0, 0.01)


def test_a_branch_on_the_observation_is_followed():
    with pytest.warns(torchmc.PerformanceWarning, match="one at a time"):
        result = sample(lambda x, c: shifted(x, 3 if c > 0 else 0), torch.zeros(1), observations=[0.0, 1.0])
    assert_moments(result.draws[..., 0], [0, 3], 1)


def test_a_seed_and_a_number_of_draws_are_kept():
    first, second = (
        sample(shifted, torch.zeros(2), observations=torch.eye(2), draws=300, chains=4) for _ in "12"
    )
    assert first.draws.shape == (4, 300, 2, 2) and torch.equal(first.draws, second.draws)
    with pytest.warns(torchmc.ConvergenceWarning, match="too few"):
        sample(shifted, torch.zeros(2), observations=torch.eye(2), draws=5)


def test_ctrl_c_keeps_the_observations_that_are_done(monkeypatch):
    def all_but_the_last(*args):
        finished, passed = real(*args)
        if calls:
            raise KeyboardInterrupt
        calls.append(None)
        return finished._replace(
            observations=finished.observations[:1],
            columns=finished.columns[:, :, :1],
            stats={name: t[:, :, :1] for name, t in finished.stats.items()},
        ), ~passed

    real, calls = Batch._judge, []
    monkeypatch.setattr(Batch, "_judge", all_but_the_last)
    with pytest.warns(torchmc.ConvergenceWarning, match="after 1 of 2"):
        result = sample(shifted, torch.zeros(2), observations=torch.eye(2))
    assert result.interrupted and result.draws[:, :, 1].isnan().all()
    assert_moments(result.draws[:, :, 0], [1, 0], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    def draws():
        rows = torch.tensor([1.0, 2.0])
        return sample(lambda x, row: standard_normal(x * row), torch.zeros(2), observations=rows).draws

    with mode():
        inside = draws()
    assert torch.equal(inside, draws())


def test_bad_observations_are_refused():
    with pytest.raises(ValueError, match="share a leading axis"):
        sample(shifted, torch.zeros(2), observations={"a": torch.zeros(2), "b": torch.zeros(3)})
    with pytest.raises(ValueError, match="NaN"):
        sample(shifted, torch.zeros(2), observations=torch.full((2,), torch.nan))


def _regressed(x, row, offset):
    return standard_normal((x - offset) / row["scale"] - row["centre"])


def _survey(**options):
    rows = {"scale": torch.logspace(-2, 2, 6), "centre": torch.arange(12.0).view(6, 2)}
    options = {"observations": rows, "args": torch.zeros(()), "seed": 0, "progress": False} | options
    return torchmc.Sampler(_regressed, torch.zeros(2), **options), rows


@pytest.mark.parametrize("options", [{}, {"tune": 150}], ids=["side by side", "one at a time"])
def test_steps_follow_every_observations_own_posterior(options):
    sampler, rows = _survey(**options)
    for offset in torch.linspace(0, 0.05, 40):
        sampler.step(offset)
    draws = torch.stack([sampler.step() for _ in range(400)], 1)[:, 40:]
    assert draws.shape == (8, 360, 6, 2) and not draws.requires_grad
    assert_moments((draws - 0.05) / rows["scale"][:, None], rows["centre"], 1)
    result = sampler.run(ess=400)
    assert_moments((result.draws - 0.05) / rows["scale"][:, None], rows["centre"], 1)


@pytest.mark.parametrize("options", [{}, {"tune": 50}], ids=["side by side", "one at a time"])
def test_a_restored_survey_takes_the_same_steps(options, tmp_path):
    first, second = _survey(**options)[0], _survey(**options, seed=1)[0]
    offsets = torch.linspace(0, 0.01, 30)
    for offset in offsets[:10]:
        first.step(offset)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert all(torch.equal(first.step(offset), second.step(offset)) for offset in offsets[10:])
    with pytest.raises(ValueError, match="observations"):
        torchmc.Sampler(standard_normal, torch.zeros(2)).load_state_dict(first.state_dict())


def test_a_checkpoint_resumes_between_batches(monkeypatch, tmp_path):
    def run(rows=None, **options):
        rows = torch.eye(6)[:, :2] if rows is None else rows
        return sample(shifted, torch.zeros(2), observations=rows, **options)

    def second_fails(*args):
        calls.append(None)
        if len(calls) == 2:
            raise OSError("pre-empted")
        return real(*args)

    monkeypatch.setattr(survey, "_BATCH_ELEMENTS", 32)
    whole, real, calls = run(), Batch.sample, []
    saving = {"checkpoint": tmp_path / "run.pt", "checkpoint_every": 0}
    monkeypatch.setattr(Batch, "sample", second_fails)
    with pytest.raises(OSError, match="pre-empted"):
        run(**saving)
    assert torch.equal(run(**saving).draws, whole.draws) and len(calls) == 4
    with pytest.raises(ValueError, match="has observations"):
        run(torch.eye(6)[:, [0, 5]], **saving)


@pytest.mark.parametrize("bad", [0, 3])
def test_a_row_of_nan_is_marked_and_the_others_are_sampled(bad):
    def log_prob(x, row):
        return -(x - row).square().sum() / 2

    rows, others = torch.arange(10.0).view(5, 2), torch.arange(5) != bad
    rows[bad, 1] = torch.nan
    with pytest.warns(torchmc.ConvergenceWarning, match=f"Observation {bad}: its draws are NaN.*data"):
        result = sample(log_prob, torch.zeros(2), observations=rows)
    assert torch.equal(result.observation_converged, others) and not result.converged
    assert result.draws[:, :, bad].isnan().all() and result.choices["observations"].startswith(
        "4 side by side"
    )
    assert_moments(result.draws[:, :, others], rows[others], 1)
    assert "x[4, 1]" in str(result.summary())
    with pytest.warns(torchmc.ConvergenceWarning, match=f"Observation {bad} is left as NaN"):
        step = torchmc.Sampler(log_prob, torch.zeros(2), observations=rows, progress=False).step()
    assert torch.equal(step.isfinite().all(2).all(0), others)
    with pytest.raises(ValueError, match="hold NaN"):
        sample(log_prob, torch.zeros(2), observations=rows * torch.nan)


def test_rows_padded_with_nan_and_masked_run_side_by_side():
    def log_prob(mean, row):
        return torch.where(row.isnan(), 0, -((row - mean) ** 2) / 2).sum()

    rows = torch.tensor([[1.0, 2, 3], [4, 6, torch.nan], [7, torch.nan, torch.nan]])
    result = sample(log_prob, 0.0, observations=rows)
    assert result.choices["observations"].startswith("3 side by side")
    assert_moments(result.draws, [2, 5, 7], [1 / 3, 1 / 2, 1])
