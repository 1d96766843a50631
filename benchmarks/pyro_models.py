"""Five Pyro models under torchmc and under Pyro's NUTS: do they agree, and how much faster is torchmc?

Seconds are to 4,000 effective draws, without compilation. Pyro runs one chain on one core; its
sampling is rescaled to that ESS and credited with every core. Exits with 1 if a mean or variance differs by
over 4 standard errors.
"""

import argparse
import os
import sys
import time
import warnings
from statistics import geometric_mean

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import torchmc.pyro
from benchmarks import study
from benchmarks.measure import effective_draws
from benchmarks.reference import LIMIT, moments

ESS, PYRO_WARMUP = 4000, 300


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0, 2).expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.StudentT(4.0, x @ weights, noise), obs=y)


def varying_intercepts(x, y=None):
    slope, spread = pyro.sample("slope", dist.Normal(0, 1)), pyro.sample("spread", dist.LogNormal(0, 0.5))
    with pyro.plate("groups", 10):
        offset = pyro.sample("offset", dist.Normal(0, 1))
        with pyro.plate("members", 10):
            return pyro.sample(
                "y", dist.Bernoulli(logits=spread * offset + slope * x[:, 0].view(10, 10)), obs=y
            )


def overdispersed_counts(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0, 0.5).expand([x.shape[1]]).to_event(1))
    shape = pyro.sample("shape", dist.Gamma(4.0, 1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.GammaPoisson(shape, shape / (1 + x @ weights).exp()), obs=y)


def shares(x, y=None):
    with pyro.plate("regions", 4):
        preference = pyro.sample("preference", dist.Dirichlet(2 * torch.ones(5)))
        with pyro.plate("voters", 25):
            return pyro.sample("y", dist.Categorical(preference), obs=y)


def correlations(x, y=None):
    scale = pyro.sample("scale", dist.LogNormal(0, 1).expand([3]).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample(
            "y", dist.MultivariateNormal(torch.zeros(3), scale_tril=scale[:, None] * factor), obs=y
        )


MODELS = {m.__name__: m for m in (regression, varying_intercepts, overdispersed_counts, shares, correlations)}


def _columns(draws: dict[str, torch.Tensor]) -> np.ndarray:
    columns = torch.cat([draws[name].unsqueeze(-1).flatten(2) for name in sorted(draws)], -1)
    return columns[..., columns.std((0, 1)) > 1e-12].numpy()


def _ours(model, data) -> tuple[np.ndarray, float]:
    for _ in range(2):
        start = time.perf_counter()
        result = torchmc.pyro.sample(model, args=data, ess=ESS, compile=True, seed=0, progress=False)
    return _columns(result.draws), (time.perf_counter() - start) if result.converged else np.inf


def _pyros(model, data, draws: int) -> tuple[np.ndarray, float]:
    times, threads = [], torch.get_num_threads()
    kernel = NUTS(model)
    mcmc = MCMC(
        kernel, draws, PYRO_WARMUP, disable_progbar=True, hook_fn=lambda *_: times.append(time.perf_counter())
    )
    torch.set_num_threads(1)
    mcmc.run(*data)
    torch.set_num_threads(threads)
    columns = _columns({name: t.unflatten(0, (2, -1)) for name, t in mcmc.get_samples().items()})
    warmup, sampling = times[PYRO_WARMUP - 1] - times[0], times[-1] - times[PYRO_WARMUP - 1]
    return columns, warmup + sampling * ESS / effective_draws(columns) / os.cpu_count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--pyro-draws", type=int, default=1000)
    given, ratios, errors = parser.parse_args(), [], []
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", DeprecationWarning)
    study.print_header("Model", "torchmc, s", "Pyro, s", "Ratio", "Largest difference (s.e.)")
    for name in given.models:
        pyro.set_rng_seed(0)
        x = torch.randn(100, 5)
        data = x, MODELS[name](x)
        (ours, seconds), (theirs, their_seconds) = (
            _ours(MODELS[name], data),
            _pyros(MODELS[name], data, given.pyro_draws),
        )
        pairs = ((moments(ours[..., i]), moments(theirs[..., i])) for i in range(ours.shape[-1]))
        errors.append(max((np.abs(a - b) / np.hypot(u, v)).max() for (a, u), (b, v) in pairs))
        ratios.append(their_seconds / seconds)
        study.print_row(
            name, f"{seconds:.2f}", f"{their_seconds:.1f}", f"{ratios[-1]:.0f}x", f"{errors[-1]:.1f}"
        )
    study.print_row("Geometric mean", "", "", f"{geometric_mean(ratios):.0f}x", "")
    sys.exit(bool(max(errors) > LIMIT))


if __name__ == "__main__":
    main()
