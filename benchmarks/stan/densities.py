"""Check each target's torch and JAX densities against its Stan program, up to a constant.

Values are compared at random points, and at reference draws where posteriordb has some. Each gradient is
compared, along a random direction, with a central difference of Stan's values. Exits with 1 on a mismatch.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks.stan.executable import Executable
from benchmarks.targets import NAMES, Target, load
from benchmarks.targets.namespace import jax_namespace, torch_namespace
from benchmarks.targets.program import assemble

POINTS = 6
# Long, and so of fourth order, as ill-conditioned models have noise of 1e-7 in their values.
DIFFERENCE_STEP = 2e-3
# Beyond this log density an error is relative, as rounding alone would approach the tolerance.
LARGE = 1e7
VALUE_TOLERANCE, SLOPE_TOLERANCE = 1e-6, 1e-5
# Fixed steps against Stan's adaptive ones: a thousandth of the density, far below any Monte Carlo error.
SOLVER_TOLERANCE = {"one_compartment": 1e-3}

Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]


def in_torch(target: Target) -> Evaluate:
    log_prob = target.flat_log_prob(torch_namespace(torch.float64))

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        position = torch.tensor(point, requires_grad=True)
        value = log_prob(position)
        return value.item(), torch.autograd.grad(value, position)[0].numpy()

    return evaluate


def in_jax(target: Target) -> Evaluate:
    return jax.jit(jax.value_and_grad(target.flat_log_prob(jax_namespace())))


def in_stan(target: Target) -> Callable[[np.ndarray], float]:
    """Stan's unconstrained coordinates are ours up to a map of constant Jacobian, so the densities agree."""
    executable, xp = Executable(target.program), torch_namespace(torch.float64)

    def log_prob(point: np.ndarray) -> float:
        values, _ = target.constrain(xp, torch.tensor(point))
        return executable.log_prob({name: value.numpy() for name, value in values.items()})

    return log_prob


def choose_points(target: Target, rng: np.random.Generator) -> np.ndarray:
    shape = POINTS, target.dimension
    # No difference may straddle zero, where a Laplace prior has a kink.
    points = rng.choice([-1, 1], shape) * rng.uniform(2 * DIFFERENCE_STEP, target.start_radius, shape)
    if target.read_reference is None:
        return points
    draws = target.unconstrain(target.program.from_stan(assemble(target.reference())))
    draws = draws.reshape(-1, target.dimension)
    # The extremes are where a solver or a formula is likeliest to fail.
    chosen = [*rng.choice(len(draws), POINTS), *draws.argmin(axis=0)[:POINTS], *draws.argmax(axis=0)[:POINTS]]
    return np.concatenate([points, draws[chosen]])


def mismatches(target: Target) -> dict[str, tuple[float, float]]:
    """Return, by library, the largest error in value, and the relative one in slope."""
    rng = np.random.default_rng(0)
    points = choose_points(target, rng)
    directions = rng.standard_normal(points.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    stan = in_stan(target)

    def along(steps: int) -> np.ndarray:
        return np.array([stan(point) for point in points + steps * DIFFERENCE_STEP * directions])

    expected = along(0)
    slopes = (8 * (along(1) - along(-1)) - (along(2) - along(-2))) / (12 * DIFFERENCE_STEP)
    anchor = np.abs(expected).argmin()
    found = {}
    for library, evaluate in (("torch", in_torch(target)), ("JAX", in_jax(target))):
        values, gradients = map(np.array, zip(*map(evaluate, points), strict=True))
        offsets = values - expected
        value_error = np.abs(offsets - offsets[anchor]) / (1 + np.abs(expected) / LARGE)
        slope_error = np.abs((gradients * directions).sum(axis=1) - slopes)
        typical_slope = 1 + np.sqrt((gradients**2).mean(axis=1))
        found[library] = float(np.max(value_error)), float(np.max(slope_error / typical_slope))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--posteriordb", type=Path, required=True, help="the folder that holds posterior_database/"
    )
    parser.add_argument("--targets", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    given = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    failed = []
    for name in given.targets:
        target = load(name, given.posteriordb)
        if absence := target.program_absence():
            print(f"{name:16} not checked: {absence}", flush=True)
            continue
        found = mismatches(target)
        limits = SOLVER_TOLERANCE.get(name, VALUE_TOLERANCE), SOLVER_TOLERANCE.get(name, SLOPE_TOLERANCE)
        agrees = all(np.less(errors, limits).all() for errors in found.values())
        failed += [] if agrees else [name]
        cells = (
            f"{library}: value {value:.0e}, slope {slope:.0e}" for library, (value, slope) in found.items()
        )
        print(f"{name:16} {'   '.join(cells)}   {'agrees' if agrees else 'MISMATCH'}", flush=True)
    if failed:
        sys.exit(f"These differ from Stan's: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
