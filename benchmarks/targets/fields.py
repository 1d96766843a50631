"""Spatial fields and smooths of the wide set."""

import math

import numpy as np

from benchmarks.targets.database import Database, indices
from benchmarks.targets.namespace import Array, Namespace
from benchmarks.targets.parameters import above, corr_cholesky, positive, real, unit
from benchmarks.targets.target import Target, Values


def bym2(database: Database) -> Target:
    """Counts by area, with a mixture of independent effects and an intrinsic autoregression."""
    raw = database.data("traffic_accident_nyc")
    areas, scaling = raw["N"], raw["scaling_factor"]

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        standard = xp.dist.Normal(0.0, 1.0)
        effects = xp.sqrt(1 - p.rho) * p.theta + xp.sqrt(p.rho / scaling) * p.phi
        rate = xp.exp(data.log_exposure + p.beta0 + p.sigma * effects)
        return (
            standard.log_prob(p.beta0)
            + xp.dist.HalfNormal(1.0).log_prob(p.sigma)
            + xp.dist.Beta(data.half, data.half).log_prob(p.rho)
            + standard.log_prob(p.theta).sum()
            - 0.5 * ((p.phi[data.first] - p.phi[data.second]) ** 2).sum()
            + xp.dist.Normal(0.0, data.sum_scale).log_prob(p.phi.sum())
            + xp.dist.Poisson(rate).log_prob(data.y).sum()
        )

    return Target(
        {"beta0": real(), "sigma": positive(), "rho": unit(), "theta": real(areas), "phi": real(areas)},
        density,
        {
            "first": indices(raw["node1"]),
            "second": indices(raw["node2"]),
            "log_exposure": np.log(raw["E"]),
            "y": raw["y"],
            "half": np.array(0.5),
            "sum_scale": np.array(0.001 * areas),
        },
        program=database.program("bym2_offset_only", "traffic_accident_nyc"),
    )


def accel_gp(database: Database) -> Target:
    """Gaussian processes in a basis of sines, for both the mean and the log scale of the noise."""
    raw = database.data("mcycle_gp")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        def process(
            scale: Array, length: Array, z: Array, basis: Array, frequency: Array
        ) -> tuple[Array, Array]:
            # The spectral density's root is taken by hand, as it underflows where sqrt has no gradient.
            amplitude = scale * xp.sqrt(math.sqrt(2 * math.pi) * length)
            weights = amplitude * xp.exp(-0.25 * (length * frequency) ** 2) * z
            return basis @ weights, (
                xp.dist.StudentT(3.0, 0.0, 36.0).log_prob(scale)
                + xp.dist.InverseGamma(data.length_shape, data.length_scale).log_prob(length)
                + xp.dist.Normal(0.0, 1.0).log_prob(z).sum()
            )

        mean, mean_prior = process(p.scale, p.length, p.z, data.basis, data.frequency)
        noise, noise_prior = process(
            p.noise_scale, p.noise_length, p.noise_z, data.noise_basis, data.noise_frequency
        )
        return (
            xp.dist.StudentT(3.0, -13.0, 36.0).log_prob(p.intercept)
            + xp.dist.StudentT(3.0, 0.0, 10.0).log_prob(p.noise_intercept)
            + mean_prior
            + noise_prior
            + xp.dist.Normal(p.intercept + mean, xp.exp(p.noise_intercept + noise)).log_prob(data.y).sum()
        )

    parameters, renamed = {}, {}
    data = {"y": raw["Y"], "length_shape": np.array(1.124909), "length_scale": np.array(0.0177)}
    for ours, theirs in (("", ""), ("noise_", "_sigma")):
        for name, original, parameter in (
            ("intercept", f"Intercept{theirs}", real()),
            ("scale", f"sdgp{theirs}_1", positive()),
            ("length", f"lscale{theirs}_1", positive()),
            ("z", f"zgp{theirs}_1", real(raw[f"NBgp{theirs}_1"])),
        ):
            parameters[ours + name], renamed[ours + name] = parameter, original
        data |= {f"{ours}basis": raw[f"Xgp{theirs}_1"], f"{ours}frequency": raw[f"slambda{theirs}_1"][:, 0]}
    program = database.program("accel_gp", "mcycle_gp", renamed=renamed)
    return Target(parameters, density, data, program=program)


def kronecker_gp(database: Database) -> Target:
    """A Gaussian process on a grid: a squared-exponential kernel times a free correlation matrix."""
    raw = database.data("synthetic_grid_RBF_kernels")
    outputs, jitter = raw["n2"], 1e-5

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        kernel_values, kernel_vectors = xp.eigh(p.var1 * xp.exp(-p.bw1 * data.squared_distance))
        output_values, output_vectors = xp.eigh(p.L @ p.L.T)
        variance = output_values[:, None] * (kernel_values + jitter) + p.sigma1
        rotated = output_vectors.T @ data.y @ kernel_vectors
        return (
            xp.dist.LogNormal(0.0, 1.0).log_prob(p.var1)
            + xp.dist.HalfCauchy(data.bandwidth_scale).log_prob(p.bw1)
            + xp.dist.LogNormal(0.0, 1.0).log_prob(p.sigma1)
            + xp.dist.LKJCholesky(outputs, 2.0).log_prob(p.L)
            + xp.dist.Normal(0.0, xp.sqrt(variance)).log_prob(rotated).sum()
        )

    return Target(
        {"var1": positive(), "bw1": positive(), "L": corr_cholesky(outputs), "sigma1": above(1e-5)},
        density,
        {
            "squared_distance": (raw["x1"][:, None] - raw["x1"]) ** 2,
            "y": raw["y"],
            "bandwidth_scale": np.array(2.5),
        },
        # Its gradient of eigh is ruined by the kernel's cluster of tiny eigenvalues.
        in_pytensor=False,
        program=database.program("kronecker_gp", "synthetic_grid_RBF_kernels"),
    )


def prophet(database: Database) -> Target:
    """A piecewise linear trend, which the data set selects, with seasonal terms that add or multiply."""
    raw = database.data("rstan_downloads")

    def density(xp: Namespace, p: Values, data: Values) -> Array:
        trend = p.m + p.k * data.t + data.since_change @ p.delta
        mean = trend * (1 + data.x @ (p.beta * data.multiplies)) + data.x @ (p.beta * data.adds)
        return (
            xp.dist.Normal(0.0, 5.0).log_prob(p.k)
            + xp.dist.Normal(0.0, 5.0).log_prob(p.m)
            + xp.dist.Laplace(0.0, data.change_scale).log_prob(p.delta).sum()
            + xp.dist.HalfNormal(0.5).log_prob(p.sigma_obs)
            + xp.dist.Normal(0.0, data.season_scales).log_prob(p.beta).sum()
            + xp.dist.Normal(mean, p.sigma_obs).log_prob(data.y).sum()
        )

    return Target(
        {"k": real(), "m": real(), "delta": real(raw["S"]), "sigma_obs": positive(), "beta": real(raw["K"])},
        density,
        {
            "t": raw["t"],
            "since_change": np.maximum(raw["t"][:, None] - raw["t_change"], 0),
            "x": raw["X"],
            "multiplies": raw["s_m"],
            "adds": raw["s_a"],
            "change_scale": np.array(raw["tau"]),
            "season_scales": raw["sigmas"],
            "y": raw["y"],
        },
        program=database.program("prophet", "rstan_downloads"),
    )
