"""Log densities up to constants, summed over elements. On a positive value, a centred one is its half."""

from benchmarks.targets.namespace import Array, Namespace


def normal(xp: Namespace, value: Array, mean: Array, scale: Array) -> Array:
    terms = -0.5 * ((value - mean) / scale) ** 2
    return (terms if isinstance(scale, int | float) else terms - xp.log(scale)).sum()


def student_t(xp: Namespace, value: Array, freedom: float, centre: float, scale: float) -> Array:
    return -0.5 * (freedom + 1) * xp.log1p(((value - centre) / scale) ** 2 / freedom).sum()


def cauchy(xp: Namespace, value: Array, scale: float) -> Array:
    return student_t(xp, value, 1, 0, scale)


def gamma(xp: Namespace, value: Array, shape: float, rate: float) -> Array:
    return ((shape - 1) * xp.log(value) - rate * value).sum()


def inverse_gamma(xp: Namespace, value: Array, shape: float, scale: float) -> Array:
    return (-(shape + 1) * xp.log(value) - scale / value).sum()


def beta(xp: Namespace, value: Array, successes: float, failures: float) -> Array:
    return ((successes - 1) * xp.log(value) + (failures - 1) * xp.log1p(-value)).sum()


def bernoulli_logit(xp: Namespace, outcome: Array, logit: Array) -> Array:
    return (outcome * logit - xp.softplus(logit)).sum()


def poisson_log(xp: Namespace, count: Array, log_rate: Array) -> Array:
    return (count * log_rate - xp.exp(log_rate)).sum()
