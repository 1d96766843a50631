"""The device tests, and then effective draws a second against NumPyro's vectorised NUTS on one GPU.

Both run in float32, each in a process of its own, and are timed on a second call, warmup included. NumPyro
is credited with its best chain count, and torchmc uses its default. With --device cpu, it only shows that
the command works.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import torchmc
from benchmarks import study
from benchmarks.measure import effective_draws, largest_rhat
from benchmarks.targets import load
from benchmarks.targets.namespace import jax_namespace

TARGETS = "irt_2pl", "volatility", "logistic"
_RIGHT_RHAT = 1.05
_SCORED_COORDINATES = 200


def _figures(draws: np.ndarray, seconds: float, converged: bool | None) -> tuple[float, str]:
    """The leading coordinates, which are the hyperparameters, and an even sample of the rest are scored."""
    size = draws.shape[-1]
    draws = draws[
        ..., np.union1d(np.arange(min(size, 8)), np.arange(0, size, -(-size // _SCORED_COORDINATES)))
    ]
    right = largest_rhat(draws) < _RIGHT_RHAT if converged is None else converged
    speed = effective_draws(draws) / seconds if right else 0.0
    return speed, f"{speed:,.0f} ({len(draws)} chains, {seconds:.1f} s)"


def _ours(name: str, given: argparse.Namespace) -> tuple[float, str]:
    target = load(name, given.posteriordb)
    with torch.device(given.device):
        log_prob, init, constraints = target.for_torch(torch.float32)
    for _ in range(2):
        start = time.perf_counter()
        result = torchmc.sample(log_prob, init, constraints=constraints, ess=given.ess, compile=True, seed=0)
        seconds = time.perf_counter() - start
    draws = {name: values.cpu().numpy() for name, values in result.draws.items()}
    return _figures(target.unconstrain(draws), seconds, result.converged)


def _numpyro(name: str, given: argparse.Namespace, chains: int) -> tuple[float, str]:
    os.environ["JAX_PLATFORMS"] = given.device
    import jax
    from numpyro.infer.hmc import hmc

    target = load(name, given.posteriordb)
    log_prob = target.flat_log_prob(jax_namespace())
    begin, transition = hmc(lambda position: -log_prob(position), algo="NUTS")
    length = min(1000, max(100, 4 * given.ess // chains))

    # What `MCMC(chain_method="vectorized")` does, in a form that compiles only once.
    def chain(key: jax.Array) -> jax.Array:
        place, key = jax.random.split(key)
        position = jax.random.uniform(place, (target.dimension,), minval=-2, maxval=2)
        state = begin(position, given.warmup, trajectory_length=None, rng_key=key)
        state = jax.lax.fori_loop(0, given.warmup, lambda _, state: transition(state), state)
        return jax.lax.scan(lambda state, _: (moved := transition(state), moved.z), state, length=length)[1]

    keys = jax.random.split(jax.random.PRNGKey(0), chains)
    with jax.default_matmul_precision("highest"):
        run = jax.jit(jax.vmap(chain)).lower(keys).compile()
    start = time.perf_counter()
    draws = run(keys).block_until_ready()
    seconds = time.perf_counter() - start
    return _figures(np.asarray(draws), seconds, None)


def main() -> None:
    parser = study.parser(__doc__, TARGETS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--chains", type=int, nargs="+", default=[16, 128, 1024], help="for NumPyro")
    parser.add_argument("--warmup", type=int, default=500, help="for NumPyro")
    parser.add_argument("--ess", type=int, default=20_000)
    parser.add_argument("--skip-tests", action="store_true")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device. Install its CUDA build, and jax[cuda].")
    for name in given.targets:
        load(name, given.posteriordb)
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "tests/test_devices.py",
        "tests/test_cuda.py",
        "-k",
        "not simulated",
    ]
    status = 0 if given.skip_tests else subprocess.run(tests).returncode
    print(torch.cuda.get_device_name() if given.device == "cuda" else "CPU", "with torch", torch.__version__)
    study.print_header("Target", "torchmc, ESS/s", "NumPyro, ESS/s", "Ratio")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in given.targets:
            ours = pool.submit(_ours, name, given).result()
            best = max(pool.submit(_numpyro, name, given, chains).result() for chains in given.chains)
            study.print_row(
                name, ours[1], best[1], f"{ours[0] / best[0]:.1f}" if best[0] else "NumPyro not right"
            )
    sys.exit(status)


if __name__ == "__main__":
    main()
