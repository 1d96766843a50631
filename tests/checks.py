"""Shared by the tests that call `sample`."""

import torch
from torch.distributions import HalfCauchy, Normal, constraints

import torchmc
from torchmc.diagnostics.mixing import by_coordinate, standard_error

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
SCHOOLS_LOG_TAU_TAILS = -1.402, 2.287


def sample(log_prob, init, **options):
    return torchmc.sample(log_prob, init, **({"seed": 0, "progress": False} | options))


def standard_normal(x):
    return -x.square().sum() / 2


def schools_log_prob(p):
    priors = Normal(0, 5).log_prob(p["mu"]) + HalfCauchy(5).log_prob(p["tau"])
    effects = Normal(p["mu"], p["tau"]).log_prob(p["theta"]) + Normal(p["theta"], ERRORS).log_prob(EFFECTS)
    return priors + effects.sum()


SCHOOLS = {
    "log_prob": schools_log_prob,
    "init": {"theta": torch.zeros(8), "mu": torch.tensor(0.0), "tau": torch.tensor(1.0)},
    "constraints": {"tau": constraints.positive},
}


def assert_mean(values, expected):
    """Every element of draws `[chain, draw, ...]` has its expected mean, within 4.5 standard errors."""
    errors = (values.cpu().double() - torch.as_tensor(expected, device="cpu")).unsqueeze(-1).flatten(2)
    standard = by_coordinate(standard_error, errors.transpose(0, 1))
    assert (errors.mean((0, 1)).abs() <= 4.5 * standard + 1e-12).all(), (errors.mean((0, 1)), standard)


def assert_moments(values, mean, variance):
    assert_mean(values, mean)
    assert_mean((values.cpu() - torch.as_tensor(mean, device="cpu")).square(), variance)
