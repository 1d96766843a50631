"""Models of the wide set with a latent trait for each individual. A prior that is not written is flat."""

import numpy as np

from benchmarks.targets.database import Database, indices
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import interval, positive, real, unit
from benchmarks.targets.target import Target, Values


def bones(database: Database) -> Target:
    """Children's ages from graded indicators, whose thresholds and slopes are known."""
    raw = database.data("bones_data")
    child, item = np.nonzero(raw["grade"] > 0)  # A missing grade is -1.
    grade = indices(raw["grade"][child, item])
    thresholds = np.pad(raw["gamma"], ((0, 0), (1, 1)))

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        age = p.theta[data.child]
        reached = xp.where(data.lowest, 1.0, xp.sigmoid(data.slope * (age - data.lower)))
        passed = xp.where(data.highest, 0.0, xp.sigmoid(data.slope * (age - data.upper)))
        return xp.dist.Normal(0.0, 36.0).log_prob(p.theta).sum() + xp.log(reached - passed).sum()

    return Target(
        {"theta": real(raw["nChild"])},
        density,
        {
            "child": child,
            "slope": raw["delta"][item],
            "lower": thresholds[item, grade],
            "upper": thresholds[item, grade + 1],
            "lowest": grade == 0,
            "highest": grade == raw["ncat"][item] - 1,
        },
        program=database.program("bones_model", "bones_data"),
    )


def latent_irt(database: Database) -> Target:
    """Two-parameter item responses, with abilities regressed on covariates and difficulties of sum zero."""
    raw = database.data("fims_Aus_Jpn_irt")
    covariates = raw["W"].copy()
    others = covariates[:, 1:]
    # The program means to scale a binary column by its range, but its test for one never holds.
    covariates[:, 1:] = (others - others.mean(axis=0)) / (2 * others.std(axis=0, ddof=1))

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        difficulty = xp.concatenate([p.beta_free, -p.beta_free.sum()[None]])
        logit = p.alpha[data.item] * p.theta[data.person] - difficulty[data.item]
        return (
            xp.dist.LogNormal(1.0, 1.0).log_prob(p.alpha).sum()
            + xp.dist.Normal(0.0, 3.0).log_prob(difficulty).sum()
            + xp.dist.StudentT(3.0, 0.0, 1.0).log_prob(p.lambda_adj).sum()
            + xp.dist.Normal(data.covariates @ p.lambda_adj, 1.0).log_prob(p.theta).sum()
            + xp.dist.Bernoulli(logits=logit).log_prob(data.y).sum()
        )

    items = {"alpha": positive(raw["I"]), "beta_free": real(raw["I"] - 1)}
    return Target(
        {**items, "theta": real(raw["J"]), "lambda_adj": real(raw["K"])},
        density,
        {"item": indices(raw["ii"]), "person": indices(raw["jj"]), "covariates": covariates, "y": raw["y"]},
        program=database.program("2pl_latent_reg_irt", "fims_Aus_Jpn_irt"),
    )


def recapture(database: Database) -> Target:
    """Capture and recapture with unequal catchability; an animal that was never seen may not exist."""
    raw = database.data("Mh_data")
    occasions = raw["T"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        logit = xp.log(p.mean_p) - xp.log1p(-p.mean_p) + p.sigma * p.eps_raw
        present = xp.log(p.omega) + xp.dist.Binomial(occasions, logits=logit).log_prob(data.captures)
        either = xp.logaddexp(present, xp.log1p(-p.omega))
        prior = xp.dist.Normal(0.0, 1.0).log_prob(p.eps_raw).sum()
        return prior + xp.where(data.captures > 0, present, either).sum()

    return Target(
        {"omega": unit(), "mean_p": unit(), "sigma": interval(0, 5), "eps_raw": real(raw["M"])},
        density,
        {"captures": raw["y"]},
        program=database.program("Mh_model", "Mh_data"),
    )
