"""Persistent chains under a model that changes."""

import io

import pytest
import torch
from torch import nn

import torchmc
from tests.checks import ERRORS, SCHOOLS, SCHOOLS_LOG_TAU_TAILS, assert_moments, standard_normal
from tests.test_sampler import sampler, steps
from torchmc.execution import latent


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return standard_normal(x - self.centre)


def train(model, optimiser, chains, count):
    for _ in range(count):
        positions = chains.step()
        assert not positions.requires_grad and model.centre.grad is None
        (-model(positions + 0.1)).backward()
        optimiser.step()
        optimiser.zero_grad()
    return positions


def test_a_training_loop_resumes_identically_and_builds_no_new_graph(monkeypatch):
    def loop(seed):
        model = Shifted()
        return model, torch.optim.Adam(model.parameters(), 0.05), sampler(model, torch.zeros(3), seed=seed)

    first, second, file = loop(0), loop(1), io.BytesIO()
    train(*first, 13)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    monkeypatch.setattr(latent, "record", None)
    assert torch.equal(train(*first, 20), train(*second, 20))


def test_tuning_follows_a_posterior_that_drifts_and_narrows_and_then_freezes():
    def log_prob(x, centre, scale):
        return standard_normal((x - centre) / scale)

    chains = sampler(log_prob, torch.zeros(3), args=(torch.tensor(0.0), torch.tensor(1.0)))
    for time in torch.linspace(0, 1, 200):
        chains.step(3 * time, 0.02**time)
    steps(chains, 32)
    before = chains.state_dict()["content"]
    assert_moments(steps(chains, 100), 3, 0.02**2)
    after = chains.state_dict()["content"]
    assert after["engine"]["evaluations"] - before["engine"]["evaluations"] < 100 * 16 * 2.2
    assert after["tuned"]["step"] == before["tuned"]["step"]


def test_without_adapt_the_tuning_stays():
    chains = sampler(lambda x, c: standard_normal(x - c), torch.zeros(2), args=torch.zeros(2), adapt=False)
    chains.warmup()
    before = chains.state_dict()["content"]["tuned"]
    steps(chains, 20, torch.ones(2))
    after = chains.state_dict()["content"]["tuned"]
    assert after["step"] == before["step"] and torch.equal(
        after["geometry"]["shift"], before["geometry"]["shift"]
    )


def test_chains_that_a_change_leaves_outside_the_support_come_back():
    def log_prob(x, floor):
        return standard_normal(x).where((x > floor).all(), -torch.inf)

    chains = sampler(log_prob, torch.ones(1), args=torch.tensor(-9.0))
    chains.warmup()
    assert (chains.step(torch.tensor(0.5)) > 0.5).all()


def test_a_flow_warm_starts_a_run_on_similar_data_and_is_dropped_for_other_data():
    def log_prob(p, shift):
        return SCHOOLS["log_prob"](p | {"mu": p["mu"] - shift, "theta": p["theta"] - shift})

    def new():
        return sampler(**SCHOOLS | {"log_prob": log_prob}, args=torch.tensor(0.0))

    first = new()
    cold = first.run().gradient_evaluations["warmup"]
    for shift, kept in (0.02 * ERRORS[0], True), (torch.tensor(3000.0), False):
        second = new()
        second.load_state_dict(first.state_dict())
        second.warmup(shift)
        result = second.run(ess=4000)
        assert 0.03 < (result.draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0]).float().mean() < 0.075
        assert abs(result.draws["mu"].mean() - shift - 4.4) < 0.3
        assert not kept or (
            "warm start" in result.choices and result.gradient_evaluations["warmup"] < 1.7 * cold
        )


def test_a_run_after_a_change_warms_up_again():
    model = Shifted()
    chains = sampler(model, torch.zeros(3))
    chains.run()
    model.centre.data += 500
    assert_moments(chains.run().draws, 500, 1)


def test_a_flow_fitted_on_minibatches_leaves_the_full_posterior_exact(generator):
    data, sizes = torch.randn(400, 2, generator=generator), []

    def log_prob(x, rows):
        sizes.append(len(rows))
        return standard_normal(rows - x) * len(data) / len(rows)

    def minibatch():
        return data[torch.randint(400, (40,), generator=generator)]

    stream = torch.get_rng_state()
    result = torchmc.sample(log_prob, torch.zeros(2), args=data, minibatch=minibatch, seed=0, progress=False)
    assert sizes.count(40) >= 1000 and torch.equal(stream, torch.get_rng_state())
    assert_moments(result.draws, data.mean(0), 1 / 400)
    with pytest.raises(ValueError, match="flow is False"):
        torchmc.sample(log_prob, torch.zeros(2), args=data, minibatch=minibatch, flow=False)
