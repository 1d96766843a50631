import pytest
import torch
from torch.autograd.functional import jacobian

from tests.exact import FUNNEL, random_flow, random_linear
from torchmc.adaptation.hierarchy import padded
from torchmc_flows import IAF, Basis, Composed, Layer, Linear, Warp, pull_back, to_latent, to_model


def random_rotated(size, generator):
    """An IAF whose one layer shares its parent, under a basis."""
    noise = torch.randn(size + 13, size, generator=generator, dtype=torch.float64) / 4
    vectors = torch.eye(size) + noise[13:]
    basis = Basis(noise[0], vectors, vectors.inverse(), vectors.slogdet().logabsdet)
    layer = Layer(torch.tensor([[size - 1]]), noise[1:13, 1:].reshape(2, 6, -1))
    return IAF((layer,), torch.arange(size), basis.over(Linear.diagonal(noise[1], noise[2].exp())))


def maps(size, generator):
    flow = random_flow(size, generator, spread=0.2)
    return [
        random_linear(size, generator, 1.0),
        flow.outer.inner,
        flow.outer.outer,
        flow,
        random_rotated(size, generator),
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [2, 5])
def test_round_trips_and_log_determinants_match_autograd(size, seed):
    generator = torch.Generator().manual_seed(seed)
    latent = torch.randn(size, generator=generator, dtype=torch.float64)
    for bijection in maps(size, generator):
        position, log_det = bijection.forward(latent)
        exact = jacobian(lambda y, bijection=bijection: bijection.forward(y)[0], latent).slogdet().logabsdet
        torch.testing.assert_close(log_det, exact)
        torch.testing.assert_close(bijection.inverse(position), (latent, -exact))


def test_scores_move_between_spaces_without_new_evaluations(generator):
    flow = random_flow(4, generator)
    point = FUNNEL(torch.randn(3, 7, 4, generator=generator, dtype=torch.float64))
    latent = to_latent(flow, point)
    leaf = latent.position.clone().requires_grad_()
    position, log_det = flow.forward(leaf)
    value = FUNNEL.log_prob(position) + log_det
    torch.testing.assert_close(latent[1:], (value, *torch.autograd.grad(value.sum(), leaf)))
    torch.testing.assert_close(to_model(flow, latent), point)


def test_the_warps_residual_is_the_latent_score_plus_position(generator):
    warp = Warp(*(0.4 * torch.randn(5, 3, generator=generator, dtype=torch.float64)))
    point = FUNNEL(torch.randn(9, 3, generator=generator, dtype=torch.float64))
    latent = to_latent(warp, point)
    torch.testing.assert_close(
        warp.residual(point.position, point.gradient), latent.position + latent.gradient
    )


def test_padding_leaves_a_flow_as_it_was(generator):
    linear, (warp, iaf) = random_flow(6, generator)
    iaf = iaf._replace(layers=iaf.layers[-1:])
    latent = torch.randn(5, 6, generator=generator, dtype=torch.float64)
    assert len(padded(iaf).layers) == 4
    before, after = (Composed(linear, Composed(warp, f)).forward for f in (iaf, padded(iaf)))
    torch.testing.assert_close(pull_back(before, FUNNEL, latent), pull_back(after, FUNNEL, latent))
