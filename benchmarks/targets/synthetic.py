"""Models that need no data files: closed-form densities and simulated data sets."""

from statistics import NormalDist

import numpy as np

from benchmarks.targets.densities import beta, normal
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import positive, real, unit
from benchmarks.targets.program import own_program
from benchmarks.targets.quadrature import nested_log_scale_tails, normal_scale_mixture_tails
from benchmarks.targets.target import Draws, Target, Values


def _normal_tails(scale: float) -> tuple[float, float]:
    upper = NormalDist(0, scale).inv_cdf(0.95)
    return -upper, upper


def gauss100() -> Target:
    """A randomly rotated normal with variances log-spaced from 0.01 to 100."""
    rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((100, 100)))
    scales = np.logspace(-1, 1, 100)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return normal(xp, data.whitening @ p.x, 0, 1)

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Draws:
        return {"x": rng.normal(0, scales, (*shape, 100)) @ rotation}

    return Target({"x": real(100)}, density, {"whitening": rotation / scales[:, None]}, draw_exactly=draw)


def banana() -> Target:
    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return normal(xp, p.x, 0, 10) + normal(xp, p.y, 0.03 * (p.x**2 - 100), 1)

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Draws:
        x = rng.normal(0, 10, shape)
        return {"x": x, "y": rng.normal(0.03 * (x**2 - 100), 1)}

    return Target({"x": real(), "y": real()}, density, tails={0: _normal_tails(10)}, draw_exactly=draw)


def _funnel_density(xp: Namespace, p: Values, data: Values) -> Array:
    return normal(xp, p.v, 0, 3) + normal(xp, p.x, 0, xp.exp(p.v / 2))


def funnel() -> Target:
    return Target({"v": real(), "x": real(10)}, _funnel_density, tails={0: _normal_tails(3)})


def funnel100() -> Target:
    """A funnel with its scale listed last, the wrong order for an autoregressive flow."""
    return Target({"x": real(99), "v": real()}, _funnel_density, tails={99: _normal_tails(3)})


def two_level() -> Target:
    """Groups whose log scales `b` have a log scale `a` of their own."""
    groups, members = 4, 5

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        scales = normal(xp, p.a, 0, 1) + normal(xp, p.b, 0, xp.exp(p.a) / 2)
        return scales + normal(xp, p.x, 0, xp.exp(p.b)[:, None])

    first_scale = groups * members
    tails = dict.fromkeys(range(first_scale, first_scale + groups), normal_scale_mixture_tails(0.5))
    tails[first_scale + groups] = _normal_tails(1)
    return Target({"x": real(groups, members), "b": real(groups), "a": real()}, density, tails=tails)


def nested() -> Target:
    """Units within groups, centred at both levels, with one noisy observation of each unit."""
    groups, units, mean_scale, tau_scale, noise = 6, 4, 5.0, 2.0, 2.0
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(rng.normal(1, 1.5, (groups, 1)), 1, (groups, units)), noise)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        scales = normal(xp, p.tau_1, 0, tau_scale) + normal(xp, p.tau_2, 0, tau_scale)
        means = normal(xp, p.group, p.mu, p.tau_1) + normal(xp, p.unit, p.group[:, None], p.tau_2)
        return normal(xp, p.mu, 0, mean_scale) + scales + means + normal(xp, data.y, p.unit, noise)

    between, within = nested_log_scale_tails(y, mean_scale, tau_scale, noise)
    hyperparameters = {"mu": real(), "tau_1": positive(), "tau_2": positive()}
    return Target(
        {**hyperparameters, "group": real(groups), "unit": real(groups, units)},
        density,
        {"y": y},
        tails={1: between, 2: within},
    )


def volatility() -> Target:
    """Returns whose log variance `h` follows a stationary first-order autoregression."""
    days, level, persistence, shock = 2000, -1.0, 0.9, 0.6
    rng = np.random.default_rng(0)
    log_variance = np.empty(days)
    log_variance[0] = rng.normal(level, shock / np.sqrt(1 - persistence**2))
    for day in range(1, days):
        log_variance[day] = rng.normal(level + persistence * (log_variance[day - 1] - level), shock)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        prior = normal(xp, p.mu, 0, 5) + beta(xp, p.phi, 10, 1.5) + normal(xp, p.sigma, 0, 1)
        start = normal(xp, p.h[0], p.mu, p.sigma / xp.sqrt(1 - p.phi**2))
        path = normal(xp, p.h[1:], p.mu + p.phi * (p.h[:-1] - p.mu), p.sigma)
        return prior + start + path - 0.5 * (p.h + data.squared_returns * xp.exp(-p.h)).sum()

    data = {"squared_returns": rng.normal(0, np.exp(log_variance / 2)) ** 2}
    return Target(
        {"mu": real(), "phi": unit(), "sigma": positive(), "h": real(days)},
        density,
        data,
        program=own_program("volatility", days=days, **data),
    )


def network() -> Target:
    """Regression by one hidden layer, on so few points that chains can cross between its symmetric modes."""
    points, inputs, width = 50, 3, 8
    rng = np.random.default_rng(0)
    x = rng.standard_normal((points, inputs))
    y = rng.normal(np.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2], 0.5)

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        hidden_prior = normal(xp, p.hidden_weight, 0, 1) + normal(xp, p.hidden_bias, 0, 1)
        output_prior = normal(xp, p.output_weight, 0, width**-0.5) + normal(xp, p.output_bias, 0, 1)
        mean = xp.tanh(data.x @ p.hidden_weight + p.hidden_bias) @ p.output_weight + p.output_bias
        return hidden_prior + output_prior + normal(xp, p.sigma, 0, 1) + normal(xp, data.y, mean, p.sigma)

    hidden = {"hidden_weight": real(inputs, width), "hidden_bias": real(width)}
    output = {"output_weight": real(width), "output_bias": real()}
    program = own_program("network", points=points, inputs=inputs, width=width, x=x, y=y)
    return Target({**hidden, **output, "sigma": positive()}, density, {"x": x, "y": y}, program=program)


def logistic() -> Target:
    """A regression on 100,000 rows of correlated predictors, whose cost is all in the gradient."""
    rows, size = 100_000, 25
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, size)) + rng.standard_normal((rows, 1))
    signs = np.sign(x @ rng.normal(0, 0.3, size) + rng.logistic(size=rows))

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        return normal(xp, p.weight, 0, 1) - xp.softplus(data.against @ p.weight).sum()

    return Target({"weight": real(size)}, density, {"against": -signs[:, None] * x})
