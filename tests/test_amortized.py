"""NeuTra, against a linear-Gaussian decoder whose posterior and likelihood are known."""

import pytest
import torch
import zuko
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import torchmc
from tests.checks import assert_moments

NOISE = 0.5


class Decoder(nn.Linear):
    def log_joint(self, z, x):
        return Normal(0, 1).log_prob(z).sum(-1) + Normal(self(z), NOISE).log_prob(x).sum(-1)

    def marginal(self):
        return MultivariateNormal(self.bias, self.weight @ self.weight.T + NOISE**2 * torch.eye(6))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def decoder():
    decoder = Decoder(3, 6)
    nn.init.normal_(decoder.weight)
    return decoder


def bent_flow():
    return zuko.flows.MAF(3, 8, transforms=2, activation=nn.Tanh)


@pytest.mark.parametrize("flow", [lambda: False, lambda: True, bent_flow], ids=["normal", "iaf", "own flow"])
def test_annealing_finds_the_exact_likelihood_from_an_untrained_encoder(decoder, flow):
    neutra, x = (
        torchmc.NeuTra(nn.Sequential(nn.Linear(6, 8), nn.Tanh()), 8, 3, flow=flow()),
        decoder.marginal().sample((40,)),
    )
    error = neutra.log_likelihood(decoder.log_joint, x, chains=32, stages=300) - decoder.marginal().log_prob(
        x
    )
    ratio = error.exp()
    assert (ratio.mean() - 1).abs() < 4 * ratio.std() / 40**0.5 and error.abs().mean() < 0.15
    assert (neutra.elbo(decoder.log_joint, x, 32) < decoder.marginal().log_prob(x) - 1).all()


def test_refinement_reaches_the_exact_posterior(decoder):
    neutra = torchmc.NeuTra(nn.Linear(6, 8), 8, 3, flow=bent_flow(), steps=400).eval()
    neutra.step_size.fill_(0.1)
    x = decoder.marginal().sample((2,))
    with torch.no_grad():
        covariance = (decoder.weight.T @ decoder.weight / NOISE**2 + torch.eye(3)).inverse()
        mean = (x - decoder.bias) @ decoder.weight @ covariance / NOISE**2
    with torch.inference_mode():
        refined = neutra.refine(decoder.log_joint, x, chains=800)
    assert_moments(refined.view(4, 200, 2, 3), mean, covariance.diag())
    assert neutra.step_size == 0.1 and decoder.weight.grad is None


def test_the_loss_trains_the_encoder_by_the_elbo_and_the_decoder_on_refined_draws(decoder):
    def gradients(value, module):
        return torch.autograd.grad(value, list(module.parameters()), retain_graph=True)

    def stream():
        return torch.Generator().manual_seed(1)

    neutra, x = torchmc.NeuTra(nn.Linear(6, 8), 8, 3, flow=bent_flow()).eval(), torch.randn(5, 6)
    loss = neutra.loss(decoder.log_joint, x, 2, stream())
    bound = -neutra.elbo(decoder.log_joint, x, 2, stream()).mean()
    complete = -decoder.log_joint(neutra.refine(decoder.log_joint, x, 2, stream()), x).mean()
    torch.testing.assert_close(
        (loss, gradients(loss, neutra)), (bound, gradients(bound, neutra)), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(gradients(loss, decoder), gradients(complete, decoder))


def test_training_with_a_short_last_batch_reaches_the_true_likelihood(decoder):
    x, learner = decoder.marginal().sample((500,)), Decoder(3, 6)
    neutra = torchmc.NeuTra(nn.Linear(6, 16), 16, 3, steps=4)
    optimiser = torch.optim.Adam([*neutra.parameters(), *learner.parameters()], 0.01)
    for batch in x.split(128) * 100:
        optimiser.zero_grad()
        neutra.loss(learner.log_joint, batch).backward()
        optimiser.step()
    assert learner.marginal().log_prob(x).mean() > decoder.marginal().log_prob(x).mean() - 0.1
    assert neutra.step_size > 0.5


def test_a_validation_loop_works_in_inference_mode():
    def figures():
        x, stream = torch.ones(4, 2), torch.Generator().manual_seed(0)
        annealed = neutra.log_likelihood(log_joint, x, stages=3, generator=stream)
        return annealed, neutra.loss(log_joint, x, generator=stream).detach()

    def log_joint(z, x):
        return -(z * x).square().sum(-1)

    neutra = torchmc.NeuTra(nn.Linear(2, 4), 4, 2).eval()
    with torch.inference_mode():
        inside = figures()
    torch.testing.assert_close(inside, figures())


def test_wrong_shapes_are_named(decoder):
    with pytest.raises(ValueError, match="features=7"):
        torchmc.NeuTra(nn.Linear(6, 8), 7, 3).loss(decoder.log_joint, torch.zeros(5, 6))
    with pytest.raises(ValueError, match="each chain and observation"):
        torchmc.NeuTra(nn.Linear(6, 8), 8, 3).loss(lambda z, x: z.sum(), torch.zeros(5, 6))


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.1), nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False)], ids=str
)
@pytest.mark.parametrize("method", ["loss", "refine", "log_likelihood"])
def test_a_random_or_stateful_decoder_is_refused_and_left_as_it_was(layer, method):
    def log_joint(z, x):
        return -(z.square() + (layer(z.flatten(0, 1)).view_as(z) - x).square()).sum(-1) / 2

    neutra, x = torchmc.NeuTra(nn.Identity(), 2, 2), torch.randn(64, 2)
    with pytest.raises(ValueError, match=r"random or changes its own state.*eval\(\)"):
        getattr(neutra, method)(log_joint, x)
    assert not getattr(layer, "num_batches_tracked", None)
    layer.eval()
    if getattr(layer, "track_running_stats", True):
        assert getattr(neutra, method)(log_joint, x).isfinite().all()
    layer.train()
