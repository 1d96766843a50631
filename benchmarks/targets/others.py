"""A mixture and two regressions of the wide set. A prior that is not written is flat."""

import numpy as np

from benchmarks.targets.database import Database
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import interval, positive, real, simplex
from benchmarks.targets.target import Draws, Target, Values


def mixture(database: Database) -> Target:
    """Five normal components in no order, so that every relabelling is a mode."""
    raw = database.data("normal_5")
    components = raw["K"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        joint = xp.log(p.theta) + xp.dist.Normal(p.mu, p.sigma).log_prob(data.y[:, None])
        return xp.dist.Normal(0.0, 10.0).log_prob(p.mu).sum() + xp.logsumexp(joint, 1).sum()

    def relabel(draws: Draws) -> Draws:
        order = draws["mu"].argsort(-1)
        return {name: np.take_along_axis(draws[name], order, -1) for name in ("theta", "mu", "sigma")}

    return Target(
        {"theta": simplex(components), "mu": real(components), "sigma": interval(0, 10, components)},
        density,
        {"y": raw["y"]},
        relabel=relabel,
        program=database.program("normal_mixture_k", "normal_5"),
    )


def dugongs(database: Database) -> Target:
    """Length that approaches a limit geometrically with age."""
    raw = database.data("dugongs_data")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        vague, mean = xp.dist.Normal(0.0, 1000.0), p.alpha - p.beta * p.decay**data.age
        return (
            vague.log_prob(p.alpha)
            + vague.log_prob(p.beta)
            + xp.dist.Gamma(data.epsilon, data.epsilon).log_prob(p.tau)
            + xp.dist.Normal(mean, 1 / xp.sqrt(p.tau)).log_prob(data.length).sum()
        )

    return Target(
        {"alpha": real(), "beta": real(), "decay": interval(0.5, 1), "tau": positive()},
        density,
        {"age": raw["x"], "length": raw["Y"], "epsilon": np.array(1e-4)},
        program=database.program("dugongs_model", "dugongs_data", renamed={"decay": "lambda"}),
    )


def wells(database: Database) -> Target:
    """Logistic regression of whether a household switched wells."""
    raw = database.data("wells_data")
    distance, arsenic = (raw["dist"] - raw["dist"].mean()) / 100, raw["arsenic"] - raw["arsenic"].mean()
    predictors = np.stack([distance, arsenic, distance * arsenic, raw["assoc"], raw["educ"] / 4], axis=1)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return xp.dist.Bernoulli(logits=p.alpha + data.x @ p.beta).log_prob(data.y).sum()

    return Target(
        {"alpha": real(), "beta": real(5)},
        density,
        {"x": predictors, "y": raw["switched"]},
        program=database.program("wells_daae_c_model", "wells_data"),
    )
