"""Hierarchical models of the wide set. A prior that is not written is flat."""

import math
from functools import partial

import numpy as np

from benchmarks.targets.database import Database, indices
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import corr_cholesky, interval, positive, real
from benchmarks.targets.quadrature import (
    DeferredTails,
    crossed_scale_tails,
    overdispersion_tails,
    varying_slope_tails,
)
from benchmarks.targets.target import Target, Values


def glmm(database: Database) -> Target:
    """Yearly counts around a cubic trend, with a centred effect for each year."""
    raw = database.data("GLMM_Poisson_data")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        trend = p.alpha + p.beta1 * data.year + p.beta2 * data.year**2 + p.beta3 * data.year**3
        return (
            # The program bounds beta2 at 20, but its uniform prior stops at 10.
            xp.where(p.beta2 <= 10, 0.0, -math.inf)
            + xp.dist.Normal(0.0, p.sigma).log_prob(p.eps).sum()
            + xp.dist.Poisson(xp.exp(trend + p.eps)).log_prob(data.count).sum()
        )

    coefficients = {"beta1": interval(-10, 10), "beta2": interval(-10, 20), "beta3": interval(-10, 10)}
    return Target(
        {"alpha": interval(-20, 20), **coefficients, "eps": real(raw["n"]), "sigma": interval(0, 5)},
        density,
        {"year": raw["year"], "count": raw["C"]},
        tails=DeferredTails(
            4 + raw["n"], partial(overdispersion_tails, np.vander(raw["year"], 4), raw["C"], 5.0)
        ),
        program=database.program("GLMM_Poisson_model", "GLMM_Poisson_data"),
        start_radius=0.5,
    )


def glmm1(database: Database) -> Target:
    """Counts with a centred effect for each site."""
    raw = database.data("GLMM_data")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return (
            xp.dist.Normal(0.0, 10.0).log_prob(p.mu_alpha)
            + xp.dist.Normal(p.mu_alpha, p.sd_alpha).log_prob(p.alpha).sum()
            + xp.dist.Poisson(xp.exp(p.alpha[data.site])).log_prob(data.count).sum()
        )

    return Target(
        {"alpha": real(raw["nsite"]), "mu_alpha": real(), "sd_alpha": interval(0, 5)},
        density,
        {"site": indices(raw["obssite"]), "count": raw["obs"]},
        program=database.program("GLMM1_model", "GLMM_data"),
    )


def pilots(database: Database) -> Target:
    """Crossed effects of groups and scenarios, with one observation of each pair."""
    raw = database.data("pilots")
    groups, scenarios, mean_scale, bound = raw["n_groups"], raw["n_scenarios"], 10.0, 100.0
    group, scenario = indices(raw["group_id"]), indices(raw["scenario_id"])

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        normal = xp.dist.Normal
        return (
            normal(0.0, 1.0).log_prob(p.mu_a)
            + normal(0.0, 1.0).log_prob(p.mu_b)
            + normal(mean_scale * p.mu_a, p.sigma_a).log_prob(p.a).sum()
            + normal(mean_scale * p.mu_b, p.sigma_b).log_prob(p.b).sum()
            + normal(p.a[data.group] + p.b[data.scenario], p.sigma_y).log_prob(data.y).sum()
        )

    table = np.full((groups, scenarios), np.nan)
    table[group, scenario] = raw["y"]
    scales = dict.fromkeys(("sigma_a", "sigma_b", "sigma_y"), interval(0, bound))
    return Target(
        {"a": real(groups), "b": real(scenarios), "mu_a": real(), "mu_b": real(), **scales},
        density,
        {"group": group, "scenario": scenario, "y": raw["y"]},
        tails=DeferredTails(
            groups + scenarios + 2, partial(crossed_scale_tails, table, math.sqrt(2) * mean_scale, bound)
        ),
        program=database.program("pilots", "pilots"),
    )


def election(database: Database) -> Target:
    """Logistic regression of a poll's answers, with five sets of centred effects."""
    raw = database.data("election88")
    factors = {"a": "age", "b": "edu", "c": "age_edu", "d": "state", "e": "region_full"}
    black, female = raw["black"], raw["female"]
    predictors = np.stack([np.ones_like(black), black, female, raw["v_prev_full"], female * black], axis=1)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior, logit = xp.dist.Normal(0.0, 100.0).log_prob(p.beta).sum(), data.x @ p.beta
        for name, factor in factors.items():
            effects = getattr(p, name)
            prior = prior + xp.dist.Normal(0.0, getattr(p, f"sigma_{name}")).log_prob(effects).sum()
            logit = logit + effects[getattr(data, factor)]
        return prior + xp.dist.Bernoulli(logits=logit).log_prob(data.y).sum()

    effects = {name: real(raw[f"n_{factor}"]) for name, factor in factors.items()}
    return Target(
        {**effects, "beta": real(5), **{f"sigma_{name}": interval(0, 100) for name in factors}},
        density,
        {"x": predictors, "y": raw["y"], **{factor: indices(raw[factor]) for factor in factors.values()}},
        program=database.program("election88_full", "election88"),
    )


def _varying_lines(xp: Namespace, p: Values, data: Values) -> Array:
    """A line for each group, with independent centred intercepts and slopes."""
    mean = p.alpha[data.group] + p.beta[data.group] * data.x
    return (
        xp.dist.Normal(p.mu_alpha, p.sigma_alpha).log_prob(p.alpha).sum()
        + xp.dist.Normal(p.mu_beta, p.sigma_beta).log_prob(p.beta).sum()
        + xp.dist.Normal(mean, p.sigma_y).log_prob(data.y).sum()
    )


_LINE_MEANS = dict.fromkeys(("mu_alpha", "mu_beta"), real())
_LINE_SCALES = dict.fromkeys(("sigma_y", "sigma_alpha", "sigma_beta"), positive())


def rats(database: Database) -> Target:
    raw = database.data("rats_data")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        vague = xp.dist.Normal(0.0, 100.0)
        return vague.log_prob(p.mu_alpha) + vague.log_prob(p.mu_beta) + _varying_lines(xp, p, data)

    return Target(
        {"alpha": real(raw["N"]), "beta": real(raw["N"]), **_LINE_MEANS, **_LINE_SCALES},
        density,
        {"group": indices(raw["rat"]), "x": raw["x"] - raw["xbar"], "y": raw["y"]},
        program=database.program("rats_model", "rats_data"),
    )


def radon_all(database: Database) -> Target:
    raw = database.data("radon_all")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        mean, scale = xp.dist.Normal(0.0, 10.0), xp.dist.HalfNormal(1.0)
        means = mean.log_prob(p.mu_alpha) + mean.log_prob(p.mu_beta)
        scales = scale.log_prob(p.sigma_y) + scale.log_prob(p.sigma_alpha) + scale.log_prob(p.sigma_beta)
        return means + scales + _varying_lines(xp, p, data)

    return Target(
        {**_LINE_SCALES, "alpha": real(raw["J"]), "beta": real(raw["J"]), **_LINE_MEANS},
        density,
        {"group": indices(raw["county_idx"]), "x": raw["floor_measure"], "y": raw["log_radon"]},
        program=database.program("radon_variable_intercept_slope_centered", "radon_all"),
    )


def dogs(database: Database) -> Target:
    """Each shock, and each escape, multiplies a dog's chance of the next shock by a factor of its own."""
    raw = database.data("dogs")
    shocked = raw["y"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        factors = xp.sigmoid(p.mu + p.z @ (p.sigma[:, None] * p.L))
        chance = factors[:, :1] ** data.shocks * factors[:, 1:] ** data.escapes
        return (
            -(xp.softplus(p.mu) + xp.softplus(-p.mu)).sum()  # Standard logistic, which torch lacks.
            + xp.dist.HalfNormal(1.0).log_prob(p.sigma).sum()
            + xp.dist.LKJCholesky(2, 2.0).log_prob(p.L)
            + xp.dist.Normal(0.0, 1.0).log_prob(p.z).sum()
            + xp.dist.Bernoulli(probs=chance).log_prob(data.y).sum()
        )

    # The first trial is a shock with probability one, and says nothing.
    history = {"shocks": shocked.cumsum(1)[:, :-1], "escapes": (1 - shocked).cumsum(1)[:, :-1]}
    return Target(
        {"mu": real(2), "sigma": positive(2), "L": corr_cholesky(2), "z": real(raw["n_dogs"], 2)},
        density,
        {**history, "y": shocked[:, 1:]},
        program=database.program(
            "dogs_nonhierarchical",
            "dogs",
            renamed={name: f"{name}_logit_ab" for name in ("mu", "sigma", "L")},
        ),
    )


def loss_curves(database: Database) -> Target:
    """Insurance losses that grow along a Weibull curve, which the data set selects, to a cohort's ratio."""
    raw = database.data("loss_curves")
    cohort = indices(raw["cohort_id"])

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        log_normal = xp.dist.LogNormal
        growth = 1 - xp.exp(-((data.times / p.theta) ** p.omega))
        mean = p.LR[data.cohort] * data.premium * growth[data.period]
        return (
            log_normal(0.0, 0.5).log_prob(xp.stack([p.omega, p.theta, p.sd_LR])).sum()
            + log_normal(0.0, data.noise_spread).log_prob(p.loss_sd)
            + xp.dist.Normal(0.0, 0.5).log_prob(p.mu_LR)
            + log_normal(p.mu_LR, p.sd_LR).log_prob(p.LR).sum()
            + xp.dist.Normal(mean, p.loss_sd * data.premium).log_prob(data.loss).sum()
        )

    ratios = {"LR": positive(raw["n_cohort"]), "mu_LR": real(), "sd_LR": positive()}
    return Target(
        {"omega": positive(), "theta": positive(), **ratios, "loss_sd": positive()},
        density,
        {
            "times": raw["t_value"],
            "period": indices(raw["t_idx"]),
            "cohort": cohort,
            "premium": raw["premium"][cohort],
            "loss": raw["loss"],
            "noise_spread": np.array(0.7),
        },
        program=database.program("losscurve_sislob", "loss_curves"),
    )


def slopes() -> Target:
    """Correlated centred intercepts and slopes, on simulated data that barely resolve the slopes' scale."""
    groups, rows, mean_scale, concentration = 40, 10, 5.0, 2.0
    rng = np.random.default_rng(0)
    x = np.linspace(-1.5, 1.5, rows)
    lines = rng.multivariate_normal([1.0, 0.5], [[1.0, 0.06], [0.06, 0.04]], groups, method="cholesky")
    y = rng.normal(lines[:, :1] + lines[:, 1:] * x, 1.0)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        mean = p.effects[:, :1] + p.effects[:, 1:] * data.x
        return (
            xp.dist.HalfNormal(1.0).log_prob(p.tau).sum()
            + xp.dist.LKJCholesky(2, concentration).log_prob(p.L)
            + xp.dist.HalfNormal(1.0).log_prob(p.sigma)
            + xp.dist.Normal(0.0, mean_scale).log_prob(p.mu).sum()
            + xp.dist.MultivariateNormal(p.mu, scale_tril=p.tau[:, None] * p.L).log_prob(p.effects).sum()
            + xp.dist.Normal(mean, p.sigma).log_prob(data.y).sum()
        )

    covariance = {"tau": positive(2), "L": corr_cholesky(2), "sigma": positive()}
    return Target(
        {**covariance, "mu": real(2), "effects": real(groups, 2)},
        density,
        {"x": x, "y": y},
        tails=DeferredTails(0, partial(varying_slope_tails, x, y, mean_scale, concentration)),
    )
