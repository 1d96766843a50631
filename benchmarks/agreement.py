"""Check that every target has the same gradient in torch, JAX and PyTensor, and density up to a constant."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import torch

from benchmarks.targets import NAMES, NOT_RACED, Target, load
from benchmarks.targets.namespace import jax_namespace, pytensor_namespace, torch_namespace

# torch's softplus is linear above 20, which is off by 2e-9.
TOLERANCE = 1e-7


def in_torch(target: Target, point: np.ndarray) -> np.ndarray:
    log_prob = target.flat_log_prob(torch_namespace(torch.float64))
    gradient, value = torch.func.grad_and_value(log_prob)(torch.tensor(point))
    return np.append(gradient.numpy(), value.item())


def in_jax(target: Target, point: np.ndarray) -> np.ndarray:
    value, gradient = jax.jit(jax.value_and_grad(target.flat_log_prob(jax_namespace())))(point)
    return np.append(gradient, value)


def in_pytensor(target: Target, point: np.ndarray) -> np.ndarray:
    position = pt.tensor("position", dtype="float64", shape=point.shape)
    value = target.flat_log_prob(pytensor_namespace())(position)
    outputs = [pytensor.grad(value, position), value]
    return np.append(*pytensor.function([position], outputs, mode="FAST_COMPILE")(point))


def disagreement(target: Target) -> float:
    """Return the largest relative difference from torch in gradient, and in the change between two points."""
    points = np.random.default_rng(0).uniform(-1, 1, (2, target.dimension)) * target.start_radius
    forms = [in_torch, in_jax, in_pytensor] if target.in_pytensor else [in_torch, in_jax]
    found = np.array([[form(target, point) for point in points] for form in forms])
    found[:, 0, -1] -= found[:, 1, -1]
    expected, others = found[0, 0], found[1:, 0]
    return float(np.max(np.abs(others - expected) / (1 + np.abs(expected))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--posteriordb", type=Path, required=True, help="the folder that holds posterior_database/"
    )
    posteriordb = parser.parse_args().posteriordb
    jax.config.update("jax_enable_x64", True)
    differences = {name: disagreement(load(name, posteriordb)) for name in NAMES + NOT_RACED}
    for name, difference in differences.items():
        print(f"{name:16} {difference:.1e}")
    if not all(difference < TOLERANCE for difference in differences.values()):
        sys.exit("The libraries disagree.")


if __name__ == "__main__":
    main()
