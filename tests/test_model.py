"""Models as users write them, and the errors for those that cannot be sampled."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.autograd.functional import jacobian
from torch.distributions import constraints

import torchmc
from tests.checks import assert_mean, assert_moments, sample, standard_normal
from torchmc.model.layout import Layout

CONSTRAINED = {
    "positive": (constraints.positive, [0.5, 2.0]),
    "interval": (constraints.interval(-1.0, 3.0), 2.5),
    "below": (constraints.less_than(-2.0), [[-3.0], [-2.1]]),
    "simplex": (constraints.simplex, [[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]]),
    "ordered": (torchmc.ordered, [-1.0, 0.5, 4.0]),
    "correlation": (constraints.corr_cholesky, [[1.0, 0, 0], [0.6, 0.8, 0], [0, 0.6, 0.8]]),
    "cholesky": (constraints.lower_cholesky, [[2.0, 0, 0], [-1, 0.5, 0], [3, 1, 1]]),
    "covariance": (constraints.positive_definite, [[2.0, 0.5], [0.5, 1.0]]),
    "free": (None, [1.0, -1.0]),
}


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_constraints_round_trips_and_stays_in_its_support(seed):
    rng = np.random.default_rng(seed)
    names, dtype = rng.permutation(list(CONSTRAINED))[:4].tolist(), [torch.float32, torch.float64][seed % 2]
    init = {name: torch.tensor(CONSTRAINED[name][1], dtype=dtype) for name in names}
    layout = Layout(init, {name: CONSTRAINED[name][0] for name in names})
    torch.testing.assert_close(layout.constrain(layout.origin)[0], init)
    values, _ = layout.constrain(torch.tensor(rng.normal(size=(2, 3, layout.size)), dtype=dtype))
    for name in names:
        assert values[name].shape == (2, 3, *init[name].shape)
        assert (CONSTRAINED[name][0] or constraints.real).check(values[name]).all()


@pytest.mark.parametrize("name", ["ordered", "cholesky", "covariance"])
def test_our_transforms_have_the_log_determinants_that_autograd_finds(name):
    constraint, value = CONSTRAINED[name]
    layout = Layout(torch.tensor(value, dtype=torch.float64), constraint)

    def free_entries(flat):
        value = layout.constrain(flat)[0]
        return value if value.dim() == 1 else value[tuple(torch.tril_indices(*value.shape))]

    torch.testing.assert_close(
        layout.constrain(layout.origin)[1], jacobian(free_entries, layout.origin).slogdet()[1]
    )


def test_constrained_variables_get_their_jacobians():
    concentration = torch.tensor([0.7, 2.0, 3.3])

    def log_prob(p):
        weights = dist.Dirichlet(concentration).log_prob(p["weights"])
        matrices = dist.LKJCholesky(3, 2.0).log_prob(p["factor"]) + dist.Wishart(5.0, torch.eye(2)).log_prob(
            p["cov"]
        )
        return weights + matrices + standard_normal(p["pair"])

    init = {
        "weights": torch.ones(3) / 3,
        "factor": torch.eye(3),
        "cov": torch.eye(2),
        "pair": torch.arange(2.0),
    }
    supports = [
        constraints.simplex,
        constraints.corr_cholesky,
        constraints.positive_definite,
        torchmc.ordered,
    ]
    result = sample(log_prob, init, constraints=dict(zip(init, supports, strict=True)))
    assert result.converged
    assert_mean(result.draws["weights"], concentration / 6)
    assert_moments((result.draws["factor"] @ result.draws["factor"].mT)[..., 2, 1], 0, 1 / 6)
    assert_mean(result.draws["cov"], 5 * torch.eye(2))
    assert_mean(result.draws["pair"], torch.tensor([-1, 1]) / math.sqrt(math.pi))


@pytest.mark.parametrize("kernel", ["auto", "walnuts", torchmc.GHMC(dynamics="isokinetic")])
def test_one_dimension(kernel):
    result = sample(
        dist.Gamma(2.0, 3.0).log_prob, torch.tensor(1.0), constraints=constraints.positive, kernel=kernel
    )
    assert result.converged and result.draws.dim() == 2
    assert_moments(result.draws, 2 / 3, 2 / 9)


def test_a_module_with_args():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Parameter(torch.tensor([1.0, -2.0]))

        def forward(self, x, scale):
            return standard_normal((x - self.centre) / scale)

    module = Shifted()
    draws = sample(module, torch.zeros(2), args=(torch.tensor(3.0),)).draws
    assert_moments(draws, [1.0, -2.0], 9)
    assert module.centre.grad is None and not draws.requires_grad


def _half_circle(x):
    factor = torch.linalg.cholesky(torch.eye(2) + x * (1 - torch.eye(2)))
    return factor.diagonal().log().sum()


@pytest.mark.parametrize(
    ("log_prob", "mean", "variance"),
    [
        (lambda x: dist.HalfNormal(1.0).log_prob(x), math.sqrt(2 / math.pi), 1 - 2 / math.pi),
        (lambda x: dist.Exponential(2.0).log_prob(x), 0.5, 0.25),
        (lambda x: x.log() / 2 - x, 1.5, 1.5),
        (_half_circle, 0, 0.25),
    ],
    ids=["outside a support", "forgotten constraint", "NaN", "failed Cholesky"],
)
def test_failed_evaluations_reject_only_their_own_proposal(log_prob, mean, variance):
    result = sample(log_prob, torch.tensor(0.5))
    assert result.converged and result.stats["out_of_support"].sum() > 0
    assert_moments(result.draws, mean, variance)


def test_supports_are_checked_even_if_the_process_has_validation_off(monkeypatch):
    monkeypatch.setattr(dist.Distribution, "_validate_args", False)
    assert sample(lambda x: dist.Exponential(1.0).log_prob(x), torch.tensor(1.0), ess=200).draws.min() >= 0
    assert dist.Distribution._validate_args is False


def _filled_in(x):
    terms = torch.zeros(2)
    terms[0] = x[0]
    terms[1:] += x[1:]
    terms[terms > 50] = 50.0
    return standard_normal(terms)


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, upstream):
        return 2 * upstream * context.saved_tensors[0]


@pytest.mark.parametrize(
    "log_prob",
    [
        _filled_in,
        lambda x: -_Square.apply(x).sum() / 2,
        lambda x: standard_normal(x.repeat(2)[torch.tensor([True, False, False, True])]),
        lambda x: dist.MultivariateNormal(x, torch.eye(2) + 0 * x[0]).log_prob(torch.zeros(2)),
    ],
    ids=["assignment", "custom autograd", "mask", "covariance check"],
)
def test_awkward_densities_keep_the_fast_route(log_prob):
    assert_moments(sample(log_prob, torch.zeros(2)).draws, 0, 1)


@pytest.mark.parametrize("positive", [lambda x: x > 0, lambda x: x.item() > 0, lambda x: x.tolist() > 0])
def test_a_python_branch_is_never_frozen(positive):
    with pytest.warns(torchmc.PerformanceWarning, match="one chain at a time") as notices:
        result = sample(lambda x: -x * x / 2 if positive(x) else -x * x / 8, torch.tensor(0.0))
    assert len(notices) == 1
    assert_mean(result.draws > 0, 1 / 3)


def test_batched_densities_traceable_or_not():
    def untraceable(x):
        assert x.isfinite().all()
        return dist.HalfNormal(1.0).log_prob(x[:, 0]) - x[:, 1].square() / 2

    assert_moments(sample(lambda x: -x.square().sum(1) / 2, torch.zeros(3), batched=True).draws, 0, 1)
    draws = sample(untraceable, torch.ones(2), batched=True, tune=100, ess=20, chains=4).draws
    assert_mean(draws, [math.sqrt(2 / math.pi), 0])


def test_plain_numbers_and_arrays_give_the_same_draws_as_tensors():
    def log_prob(p):
        return sum(map(standard_normal, p.values()))

    typed = {"a": 1, "b": [0.5, 2], "c": np.ones(2), "d": nn.Parameter(torch.zeros(1))}
    clean = {
        name: torch.tensor(np.array(value if name != "d" else [0])).double() for name, value in typed.items()
    }
    torch.testing.assert_close(
        sample(log_prob, typed, ess=1e3).draws, sample(log_prob, clean).draws, rtol=0, atol=0
    )


@pytest.mark.parametrize("data", [torch.eye(2), torch.eye(2, dtype=torch.float64)])
@pytest.mark.parametrize("init", [[0, 0], np.zeros(2)])
def test_parameters_and_data_may_differ_in_dtype(data, init):
    assert_moments(sample(lambda x: standard_normal(data @ x), init).draws, 0, 1)


@pytest.mark.parametrize("seed", range(6))
def test_starts_in_any_form_give_the_same_coordinates(seed):
    rng = np.random.default_rng(seed)
    names, dtype = rng.permutation(list(CONSTRAINED))[:3].tolist(), [torch.float32, torch.float64][seed % 2]
    init = {name: torch.tensor(CONSTRAINED[name][1], dtype=dtype) for name in names}
    layout = Layout(init, {name: CONSTRAINED[name][0] for name in names})
    flat = torch.tensor(rng.normal(0, 0.5, size=(3, layout.size)), dtype=dtype)
    stacked = layout.constrain(flat)[0]
    listed = [{name: values[chain].tolist() for name, values in stacked.items()} for chain in range(3)]
    for starts in stacked, listed, {name: stacked[name].numpy() for name in reversed(names)}:
        torch.testing.assert_close(layout.unconstrain(starts), flat, rtol=1e-4, atol=1e-4)


def test_chains_begin_at_their_starts():
    def two_modes(x):
        return standard_normal(x.abs() - 100)

    with pytest.warns(torchmc.ConvergenceWarning, match="different modes"):
        result = sample(two_modes, 0.0, starts=[100, -100, -100, 100], draws=200)
    assert result.draws.mean(1).sign().tolist() == [1, -1, -1, 1]


def test_identical_starts_at_the_mode():
    assert_moments(sample(standard_normal, torch.zeros(3), starts=torch.zeros(2, 3)).draws, 0, 1)


def _gamma_and_normal(p, sign=1):
    value = p["a"].log() - p["a"] - (p["b"] ** 2).sum(-1) / 2
    return value, {"a": 1 / p["a"] - 1, "b": -sign * p["b"]}


GAMMA_AND_NORMAL = {
    "init": {"a": 1.0, "b": [0, 0]},
    "constraints": {"a": constraints.positive},
    "with_gradient": True,
}


@pytest.mark.parametrize("batched", [False, True])
def test_a_users_own_gradient(batched):
    draws = sample(_gamma_and_normal, **GAMMA_AND_NORMAL, batched=batched).draws
    assert_moments(draws["a"], 2, 2)
    assert_moments(draws["b"], 0, 1)


def test_a_gradient_from_numpy():
    def log_prob(x):
        offset = x.numpy() - 3
        return -(offset @ offset) / 2, -offset

    with pytest.warns(torchmc.PerformanceWarning, match="one chain at a time"):
        assert_moments(sample(log_prob, np.zeros(2), with_gradient=True).draws, 3, 1)


def test_a_gradient_of_the_wrong_sign_or_unannounced_is_refused():
    with pytest.raises(ValueError, match="for 'b' does not match"):
        sample(lambda p: _gamma_and_normal(p, sign=-1), **GAMMA_AND_NORMAL)
    with pytest.raises(TypeError, match="with_gradient=True"):
        sample(_gamma_and_normal, **GAMMA_AND_NORMAL | {"with_gradient": False})
