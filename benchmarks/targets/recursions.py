"""Models of the wide set whose density is a loop. A prior that is not written is flat."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.targets.database import Database
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import positive, real, simplex, unit
from benchmarks.targets.program import Program
from benchmarks.targets.target import Draws, Target, Values


def garch(database: Database) -> Target:
    """GARCH(1, 1). The bound beta1 < 1 - alpha1 is met by sampling beta1's share of that range."""
    raw = database.data("garch")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        beta1, log_jacobian = p.share * (1 - p.alpha1), xp.log1p(-p.alpha1)

        def step(variance: Array, previous: Array) -> Array:
            return p.alpha0 + p.alpha1 * (previous - p.mu) ** 2 + beta1 * variance

        later = xp.scan(step, data.first_variance, data.y[:-1])
        scale = xp.sqrt(xp.concatenate([data.first_variance[None], later]))
        return log_jacobian + xp.dist.Normal(p.mu, scale).log_prob(data.y).sum()

    def theirs(draws: Draws) -> Draws:
        return {"beta1": draws["share"] * (1 - draws["alpha1"])}

    def ours(draws: Draws) -> Draws:
        return {"share": draws["beta1"] / (1 - draws["alpha1"])}

    return Target(
        {"mu": real(), "alpha0": positive(), "alpha1": unit(), "share": unit()},
        density,
        {"y": raw["y"], "first_variance": np.array(raw["sigma1"] ** 2)},
        derived=theirs,
        read_reference=partial(database.reference, "garch-garch11"),
        program=database.program("garch11", "garch", theirs=theirs, ours=ours),
    )


def _forward(xp: Namespace, transitions: Array, emissions: Array) -> Array:
    """Sum a hidden Markov model's paths, given log emission densities [time, state]."""
    log_transitions = xp.log(transitions)

    def step(log_joint: Array, emission: Array) -> Array:
        return xp.logsumexp(log_joint[:, None] + log_transitions, 0) + emission

    return xp.logsumexp(xp.fold(step, emissions[0], emissions[1:]), 0)


def _from_gaps(*names: str) -> dict[str, Callable[[Draws], Draws]]:
    """Relate Stan's positive ordered vectors to their gaps, which we sample; the Jacobian is one."""
    return {
        "theirs": lambda draws: {name: draws[f"{name}_gaps"].cumsum(-1) for name in names},
        "ours": lambda draws: {f"{name}_gaps": np.diff(draws[name], prepend=0) for name in names},
    }


def _gaussian_hmm(y: np.ndarray, program: Program | None) -> Target:
    def density(xp: Namespace, p: Values, data: Values) -> Array:
        mu = p.mu_gaps.cumsum(0)
        prior = xp.dist.Normal(data.prior_means, 1.0).log_prob(mu).sum()
        emissions = xp.dist.Normal(mu, 1.0).log_prob(data.y[:, None])
        return prior + _forward(xp, xp.stack([p.theta1, p.theta2]), emissions)

    return Target(
        {"theta1": simplex(2), "theta2": simplex(2), "mu_gaps": positive(2)},
        density,
        {"y": y, "prior_means": np.array([3.0, 10.0])},
        derived=_from_gaps("mu")["theirs"],
        program=program,
    )


def hmm_example(database: Database) -> Target:
    program = database.program("hmm_example", "hmm_example", **_from_gaps("mu"))
    target = _gaussian_hmm(database.data("hmm_example")["y"], program)
    return replace(target, read_reference=partial(database.reference, "hmm_example-hmm_example"))


def hmm_long(database: Database | None) -> Target:
    """The model of `hmm_example` on 2,000 simulated steps. Only Stan needs the database, for the program."""
    steps, means, switching = 2000, np.array([3.0, 9.0]), (0.3, 0.1)
    rng = np.random.default_rng(0)
    states = [0]
    for chance in rng.random(steps - 1):
        states.append(1 - states[-1] if chance < switching[states[-1]] else states[-1])
    y = rng.normal(means[states], 1.0)

    def read_data() -> str:
        return json.dumps({"N": steps, "K": len(means), "y": y.tolist()})

    return _gaussian_hmm(
        y, database and Program(database.source("hmm_example"), read_data, **_from_gaps("mu"))
    )


def hmm_drive(database: Database) -> Target:
    """Whether a basketball player is driving, from exponential slowness and distance to the hoop."""
    raw = database.data("bball_drive_event_0")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        transitions = xp.stack([p.theta1, p.theta2])
        slowness_rate, distance_rate = p.phi_gaps.cumsum(0), p.lambda_gaps.cumsum(0)
        slowness = xp.dist.Exponential(slowness_rate).log_prob(data.slowness[:, None])
        distance = xp.dist.Exponential(distance_rate).log_prob(data.distance[:, None])
        return (
            xp.dist.Dirichlet(data.concentration).log_prob(transitions).sum()
            + xp.dist.Normal(data.prior_means, 1.0).log_prob(xp.stack([slowness_rate, distance_rate])).sum()
            + _forward(xp, transitions, slowness + distance)
        )

    program = database.program("hmm_drive_0", "bball_drive_event_0", **_from_gaps("phi", "lambda"))
    return Target(
        {"theta1": simplex(2), "theta2": simplex(2), "phi_gaps": positive(2), "lambda_gaps": positive(2)},
        density,
        {
            "slowness": raw["u"],
            "distance": raw["v"],
            "concentration": raw["alpha"],
            "prior_means": np.array([0.0, 3.0]),
        },
        derived=program.theirs,
        read_reference=partial(database.reference, "bball_drive_event_0-hmm_drive_0"),
        program=program,
    )


def one_compartment(database: Database) -> Target:
    """A drug's concentration under absorption and saturating elimination, by fourth-order Runge-Kutta."""
    raw = database.data("one_comp_mm_elim_abs")
    times, dose, volume = raw["times"], raw["D"], raw["V"]
    # Elimination saturates within a time proportional to K_m, which can be tiny, so steps start short.
    early = times[0] * 0.5 ** np.arange(12, 0, -1)
    mesh = np.sort(np.concatenate([[0.0], early, times, (times[:-1] + times[1:]) / 2]))

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        def slope(time: Array, level: Array) -> Array:
            return (dose * p.k_a * xp.exp(-p.k_a * time) - p.V_m * level / (p.K_m + level)) / volume

        def step(level: Array, time: Array, width: Array) -> Array:
            first = slope(time, level)
            second = slope(time + width / 2, level + width / 2 * first)
            third = slope(time + width / 2, level + width / 2 * second)
            fourth = slope(time + width, level + width * third)
            return level + width / 6 * (first + 2 * second + 2 * third + fourth)

        levels = xp.scan(step, data.initial, data.starts, data.widths)[data.measured]
        prior = xp.dist.HalfCauchy(data.prior_scale).log_prob(xp.stack([p.k_a, p.K_m, p.V_m, p.sigma])).sum()
        return prior + xp.dist.LogNormal(xp.log(levels), p.sigma).log_prob(data.y).sum()

    return Target(
        dict.fromkeys(("k_a", "K_m", "V_m", "sigma"), positive()),
        density,
        {
            "prior_scale": np.array(1.0),
            "initial": np.array(0.0),
            "starts": mesh[:-1],
            "widths": np.diff(mesh),
            "measured": np.searchsorted(mesh[1:], times),
            "y": raw["C_hat"],
        },
        read_reference=partial(database.reference, "one_comp_mm_elim_abs-one_comp_mm_elim_abs"),
        program=database.program("one_comp_mm_elim_abs", "one_comp_mm_elim_abs"),
    )
