"""Models of posteriordb's data sets. A prior that is not written is flat."""

from functools import partial

import numpy as np

from benchmarks.targets.database import Database, indices
from benchmarks.targets.densities import (
    bernoulli_logit,
    beta,
    cauchy,
    gamma,
    inverse_gamma,
    normal,
    poisson_log,
    student_t,
)
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import ordered, positive, real, unit
from benchmarks.targets.target import Draws, Target, Values

SCHOOLS_LOG_TAU_TAILS = (-1.402, 2.287)
SCHOOLS_REFERENCE = "eight_schools-eight_schools_noncentered"


def schools_nc(database: Database) -> Target:
    raw = database.data("eight_schools")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.mu, 0, 5) + cauchy(xp, p.tau, 5) + normal(xp, p.z, 0, 1)
        return prior + normal(xp, data.y, p.mu + p.tau * p.z, data.sigma)

    def derived(draws: Draws) -> Draws:
        return {"theta": draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]}

    def ours(draws: Draws) -> Draws:
        return {"z": (draws["theta"] - draws["mu"][..., None]) / draws["tau"][..., None]}

    return Target(
        {"mu": real(), "tau": positive(), "z": real(raw["J"])},
        density,
        {"y": raw["y"], "sigma": raw["sigma"]},
        tails={1: SCHOOLS_LOG_TAU_TAILS},
        derived=derived,
        read_reference=partial(database.reference, SCHOOLS_REFERENCE),
        program=database.program(
            "eight_schools_noncentered",
            "eight_schools",
            renamed={"z": "theta_trans"},
            theirs=derived,
            ours=ours,
        ),
    )


def schools_c(database: Database) -> Target:
    raw = database.data("eight_schools")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.mu, 0, 5) + cauchy(xp, p.tau, 5) + normal(xp, p.theta, p.mu, p.tau)
        return prior + normal(xp, data.y, p.theta, data.sigma)

    return Target(
        {"mu": real(), "tau": positive(), "theta": real(raw["J"])},
        density,
        {"y": raw["y"], "sigma": raw["sigma"]},
        tails={1: SCHOOLS_LOG_TAU_TAILS},
        read_reference=partial(database.reference, SCHOOLS_REFERENCE),
        program=database.program("eight_schools_centered", "eight_schools"),
    )


def kilpisjarvi(database: Database) -> Target:
    raw = database.data("kilpisjarvi_mod")
    alpha_mean, alpha_scale = raw["pmualpha"], raw["psalpha"]
    beta_mean, beta_scale = raw["pmubeta"], raw["psbeta"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.alpha, alpha_mean, alpha_scale) + normal(xp, p.beta, beta_mean, beta_scale)
        return prior + normal(xp, data.y, p.alpha + p.beta * data.x, p.sigma)

    return Target(
        {"alpha": real(), "beta": real(), "sigma": positive()},
        density,
        {"x": raw["x"], "y": raw["y"]},
        read_reference=partial(database.reference, "kilpisjarvi_mod-kilpisjarvi"),
        program=database.program("kilpisjarvi", "kilpisjarvi_mod"),
    )


def diamonds(database: Database) -> Target:
    raw = database.data("diamonds")
    predictors = raw["X"][:, 1:]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = (
            normal(xp, p.b, 0, 1) + student_t(xp, p.Intercept, 3, 8, 10) + student_t(xp, p.sigma, 3, 0, 10)
        )
        return prior + normal(xp, data.y, p.Intercept + data.x @ p.b, p.sigma)

    return Target(
        {"b": real(predictors.shape[1]), "Intercept": real(), "sigma": positive()},
        density,
        {"x": predictors - predictors.mean(axis=0), "y": raw["Y"]},
        read_reference=partial(database.reference, "diamonds-diamonds"),
        program=database.program("diamonds", "diamonds"),
    )


def radon(database: Database) -> Target:
    raw = database.data("radon_mn")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        coefficients = normal(xp, p.mu, 0, 10) + normal(xp, p.b1, 0, 10) + normal(xp, p.b2, 0, 10)
        scales = normal(xp, p.s_a, 0, 1) + normal(xp, p.s_y, 0, 1)
        mean = p.alpha[data.county] + p.b1 * data.log_uppm + p.b2 * data.floor
        return coefficients + scales + normal(xp, p.alpha, p.mu, p.s_a) + normal(xp, data.y, mean, p.s_y)

    scalars = {"mu": real(), "b1": real(), "b2": real(), "s_a": positive(), "s_y": positive()}
    return Target(
        {"alpha": real(raw["J"]), **scalars},
        density,
        {
            "county": indices(raw["county_idx"]),
            "log_uppm": raw["log_uppm"],
            "floor": raw["floor_measure"],
            "y": raw["log_radon"],
        },
        program=database.program(
            "radon_hierarchical_intercept_centered",
            "radon_mn",
            renamed={"mu": "mu_alpha", "s_a": "sigma_alpha", "s_y": "sigma_y"},
            theirs=lambda draws: {"beta": np.stack([draws["b1"], draws["b2"]], axis=-1)},
            ours=lambda draws: {"b1": draws["beta"][..., 0], "b2": draws["beta"][..., 1]},
        ),
    )


def irt_2pl(database: Database) -> Target:
    raw = database.data("irt_2pl")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        hyperprior = normal(xp, p.m, 0, 5) + cauchy(xp, p.s1, 2) + cauchy(xp, p.s2, 2) + cauchy(xp, p.s3, 2)
        prior = normal(xp, p.theta, 0, p.s1) + normal(xp, p.log_a, 0, p.s2) + normal(xp, p.b, p.m, p.s3)
        logit = xp.exp(p.log_a)[:, None] * (p.theta[None, :] - p.b[:, None])
        return hyperprior + prior + bernoulli_logit(xp, data.y, logit)

    effects = {"theta": real(raw["J"]), "log_a": real(raw["I"]), "b": real(raw["I"])}
    return Target(
        {**effects, "m": real(), "s1": positive(), "s2": positive(), "s3": positive()},
        density,
        {"y": raw["y"]},
        program=database.program(
            "irt_2pl",
            "irt_2pl",
            renamed={"m": "mu_b", "s1": "sigma_theta", "s2": "sigma_a", "s3": "sigma_b"},
            theirs=lambda draws: {"a": np.exp(draws["log_a"])},
            ours=lambda draws: {"log_a": np.log(draws["a"])},
        ),
    )


def autoregression(database: Database) -> Target:
    raw = database.data("arK")
    order, series = raw["K"], raw["y"]
    lagged = np.stack([series[order - lag : -lag] for lag in range(1, order + 1)], axis=1)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.alpha, 0, 10) + normal(xp, p.beta, 0, 10) + cauchy(xp, p.sigma, 2.5)
        return prior + normal(xp, data.y, p.alpha + data.lagged @ p.beta, p.sigma)

    return Target(
        {"alpha": real(), "beta": real(order), "sigma": positive()},
        density,
        {"lagged": lagged, "y": series[order:]},
        read_reference=partial(database.reference, "arK-arK"),
        program=database.program("arK", "arK"),
    )


def earnings(database: Database) -> Target:
    raw = database.data("earnings")
    height, male = raw["height"], raw["male"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return normal(xp, data.y, data.x @ p.beta, p.sigma)

    return Target(
        {"beta": real(4), "sigma": positive()},
        density,
        {"x": np.stack([np.ones_like(male), height, male, height * male], axis=1), "y": np.log(raw["earn"])},
        read_reference=partial(database.reference, "earnings-logearn_interaction"),
        program=database.program("logearn_interaction", "earnings"),
    )


def gauss_mix(database: Database) -> Target:
    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.mu, 0, 2) + normal(xp, p.sigma, 0, 2) + beta(xp, p.theta, 5, 5)
        first = xp.log(p.theta) - xp.log(p.sigma[0]) - 0.5 * ((data.y - p.mu[0]) / p.sigma[0]) ** 2
        second = xp.log1p(-p.theta) - xp.log(p.sigma[1]) - 0.5 * ((data.y - p.mu[1]) / p.sigma[1]) ** 2
        return prior + xp.logaddexp(first, second).sum()

    return Target(
        {"mu": ordered(2), "sigma": positive(2), "theta": unit()},
        density,
        {"y": database.data("low_dim_gauss_mix")["y"]},
        read_reference=partial(database.reference, "low_dim_gauss_mix-low_dim_gauss_mix"),
        program=database.program("low_dim_gauss_mix", "low_dim_gauss_mix"),
    )


def gp_pois(database: Database) -> Target:
    raw = database.data("gp_pois_regr")
    squared_distance = (raw["x"][:, None] - raw["x"]) ** 2
    jitter = 1e-10 * np.eye(raw["N"])

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = gamma(xp, p.rho, 25, 4) + normal(xp, p.alpha, 0, 2) + normal(xp, p.z, 0, 1)
        covariance = p.alpha**2 * xp.exp(-0.5 * data.squared_distance / p.rho**2) + data.jitter
        return prior + poisson_log(xp, data.k, xp.cholesky(covariance) @ p.z)

    def factor(draws: Draws) -> np.ndarray:
        alpha, rho = draws["alpha"][..., None, None], draws["rho"][..., None, None]
        return np.linalg.cholesky(alpha**2 * np.exp(-0.5 * squared_distance / rho**2) + jitter)

    def derived(draws: Draws) -> Draws:
        return {"f": (factor(draws) @ draws["z"][..., None])[..., 0]}

    def ours(draws: Draws) -> Draws:
        return {"z": np.linalg.solve(factor(draws), draws["f"][..., None])[..., 0]}

    return Target(
        {"rho": positive(), "alpha": positive(), "z": real(raw["N"])},
        density,
        {"squared_distance": squared_distance, "jitter": jitter, "k": raw["k"]},
        derived=derived,
        read_reference=partial(database.reference, "gp_pois_regr-gp_pois_regr"),
        program=database.program(
            "gp_pois_regr", "gp_pois_regr", renamed={"z": "f_tilde"}, theirs=derived, ours=ours
        ),
    )


def horseshoe(database: Database) -> Target:
    """Logistic regression under the regularised horseshoe prior."""
    raw = database.data("ovarian")
    intercept_scale, global_scale, slab_scale = raw["scale_icept"], 2 * raw["scale_global"], raw["slab_scale"]
    global_freedom, local_freedom, slab_shape = raw["nu_global"], raw["nu_local"], raw["slab_df"] / 2

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = (
            normal(xp, p.intercept, 0, intercept_scale)
            + normal(xp, p.z, 0, 1)
            + student_t(xp, p.local, local_freedom, 0, 1)
            + student_t(xp, p.tau, global_freedom, 0, global_scale)
            + inverse_gamma(xp, p.slab, slab_shape, slab_shape)
        )
        slab_variance = slab_scale**2 * p.slab
        shrunk = xp.sqrt(slab_variance * p.local**2 / (slab_variance + p.tau**2 * p.local**2))
        return prior + bernoulli_logit(xp, data.y, p.intercept + data.x @ (p.z * p.tau * shrunk))

    features = raw["d"]
    return Target(
        {
            "intercept": real(),
            "z": real(features),
            "tau": positive(),
            "local": positive(features),
            "slab": positive(),
        },
        density,
        {"x": raw["x"], "y": raw["y"]},
        program=database.program(
            "logistic_regression_rhs",
            "ovarian",
            renamed={"intercept": "beta0", "local": "lambda", "slab": "caux"},
        ),
    )
