"""The time of one flow-free gradient against one of NumPyro's, with the xla extra and without it.

Each sampler has all the cores, in a process of its own. torchmc runs blocks of its default kernel under a
linear map of full width, noise included. "xla" and "plain" take the route that a run of 20,000 ticks would,
and "inductor" the one that a longer run without the extra ends on. NumPyro runs four chains of NUTS with
trees of 63 steps, so that its work for each draw hardly counts. Steps are tiny, and the fastest of several
repeats is taken.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks.peers import CHAINS, initial_positions
from benchmarks.race.entrants import JAX_SETTINGS
from benchmarks.targets import WIDE, Target, load

SAMPLERS = "numpyro", "xla", "plain", "inductor"
STEP, DEPTH, LONG_RUN = 1e-12, 6, 20_000
SECONDS, FEWEST_REPEATS = 0.6, 3


def fastest(job: Callable[[], int]) -> float:
    """Seconds for each gradient, where `job` returns how many it took."""
    job()
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < FEWEST_REPEATS or time.perf_counter() < end:
        start = time.perf_counter()
        count = job()
        times.append((time.perf_counter() - start) / count)
    return min(times)


def numpyro_gradient(target: Target) -> float:
    import jax
    from numpyro.infer.hmc import hmc

    from benchmarks.peers.jax_chains import chain_keys
    from benchmarks.targets.namespace import jax_namespace

    log_prob = target.flat_log_prob(jax_namespace())
    begin, transition = hmc(lambda position: -log_prob(position), algo="NUTS")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}

    @jax.pmap
    def run(position: jax.Array, key: jax.Array, draws: jax.Array) -> jax.Array:
        def draw(_: jax.Array, carried: tuple) -> tuple:
            state = transition(carried[0])
            return state, carried[1] + state.num_steps

        state = begin(position, 0, step_size=STEP, max_tree_depth=DEPTH, rng_key=key, **fixed)
        return jax.lax.fori_loop(0, draws, draw, (state, 0))[1]

    starts, keys = initial_positions(0, target) / 10, chain_keys(0)

    def seconds(draws: int) -> float:
        return fastest(lambda: int(run(starts, keys, jax.numpy.full(CHAINS, draws)).sum()))

    if (run(starts, keys, jax.numpy.ones(CHAINS, int)) < 2**DEPTH - 1).any():
        raise RuntimeError("NumPyro's trees end early, which would overstate its time for a gradient.")
    return seconds(max(1, min(200, int(0.1 / (seconds(1) * CHAINS * 2**DEPTH)))))


def torchmc_gradient(target: Target, route: str) -> float:
    import torch

    import torchmc
    from torchmc.adaptation.fisher import columns_for
    from torchmc.execution.chains import Chains
    from torchmc_flows import Linear

    log_prob, init, constraints = target.for_torch(torch.float64)
    compile = route == "inductor" or "auto"
    with patch("torchmc.execution.xla.installed", lambda: route == "xla"), torch.no_grad():
        pipeline = torchmc.Sampler(log_prob, init, constraints=constraints, seed=0, compile=compile)._core
        engine, origin = pipeline.engine, pipeline.layout.origin
        start = engine.evaluate(origin + engine.normal(pipeline.chains, len(origin), like=origin) / 10)
        linear = Linear.diagonal(origin, torch.ones_like(origin), columns_for(len(origin)))
        chains = Chains(engine, torchmc.GHMC(), linear, STEP, 1.0).start(start)
        return fastest(lambda: chains.advance(chains.longest_block, LONG_RUN).points.log_density.numel())


def in_new_process(sampler: str, given: argparse.Namespace) -> list[float]:
    peer = sampler == "numpyro"
    command = [given.peers_python if peer else sys.executable, "-m", __spec__.name, "--worker", sampler]
    command += ["--posteriordb", given.posteriordb, "--targets", *given.targets]
    output = subprocess.check_output(command, env=os.environ | (JAX_SETTINGS if peer else {}), text=True)
    return [float(line) for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True)
    parser.add_argument("--targets", nargs="+", default=list(WIDE))
    parser.add_argument("--routes", nargs="+", choices=SAMPLERS[1:], default=list(SAMPLERS[1:]))
    parser.add_argument("--peers-python", type=Path, default=Path(".venv-peers/bin/python"))
    parser.add_argument("--worker", choices=SAMPLERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        for target in (load(name, given.posteriordb) for name in given.targets):
            print(
                numpyro_gradient(target)
                if given.worker == "numpyro"
                else torchmc_gradient(target, given.worker)
            )
        return
    theirs, *ours = (in_new_process(sampler, given) for sampler in ["numpyro", *given.routes])
    print("| Target | NumPyro, µs |", " | ".join(f"{route}, µs (ratio)" for route in given.routes), "|")
    print("|---" * (2 + len(ours)) + "|")
    for name, peer, *times in zip(given.targets, theirs, *ours, strict=True):
        print(
            f"| {name} | {peer * 1e6:.3g} |",
            " | ".join(f"{t * 1e6:.3g} ({t / peer:.1f})" for t in times),
            "|",
        )
    means = (geometric_mean(times) / geometric_mean(theirs) for times in ours)
    print("| Geometric mean | |", " | ".join(f"{mean:.2f}" for mean in means), "|")


if __name__ == "__main__":
    main()
