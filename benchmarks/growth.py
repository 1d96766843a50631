"""How time per tick and peak memory grow with dimensions and chains, on a normal with a few wide directions.

Each row is one default run in its own process. Memory is the peak resident size, less that before the
call and less the draws returned. Exits with 1 if a run is not converged or that memory exceeds 4 GB.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from unittest.mock import patch

import torch

import torchmc
from benchmarks import study
from torchmc.execution.engine import Engine

WIDE_DIRECTIONS, WIDTH = 4, 10.0
MOST_EXTRA_BYTES = 4e9


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure(dimension: int, chains: int) -> tuple[bool, int, float, float, float, float]:
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(dimension, WIDE_DIRECTIONS, generator=generator).double()).Q
    blocks, real = [], Engine.run

    def log_prob(x: torch.Tensor) -> torch.Tensor:
        return ((1 - WIDTH**-2) * (x @ basis).square().sum() - x.square().sum()) / 2

    def timed(*args):
        start = time.perf_counter()
        state, block = real(*args)
        blocks.append((time.perf_counter() - start) / len(block.reports))
        return state, block

    before, start = _peak_bytes(), time.perf_counter()
    with patch.object(Engine, "run", timed):
        result = torchmc.sample(
            log_prob, torch.zeros(dimension).double(), chains=chains, seed=0, progress=False
        )
    seconds, returned = time.perf_counter() - start, result.draws.nbytes
    tick = torch.tensor(blocks).median().item()
    return (
        result.converged,
        study.gradients(result),
        seconds,
        tick,
        returned,
        _peak_bytes() - before - returned,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", nargs="*", type=int, default=[100, 1000, 10_000, 100_000])
    parser.add_argument("--chains", nargs="*", type=int, default=[4, 64, 512, 4096])
    given, passed = parser.parse_args(), True
    titles = (
        "Converged",
        "Gradients",
        "Seconds",
        "Tick, ms",
        "Tick per number, ns",
        "Draws, MB",
        "Other memory, MB",
    )
    study.print_header("Dimensions", "Chains", *titles)
    for dimension, chains in [(d, 16) for d in given.dimensions] + [(100, c) for c in given.chains]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            converged, gradients, seconds, tick, returned, extra = pool.apply(_measure, (dimension, chains))
        passed &= converged and extra < MOST_EXTRA_BYTES
        times = f"{seconds:.1f}", f"{tick * 1e3:.2f}", f"{tick * 1e9 / dimension / chains:.0f}"
        sizes = f"{returned / 1e6:,.0f}", f"{extra / 1e6:,.0f}"
        study.print_row(f"{dimension:,}", f"{chains:,}", converged, f"{gradients:,}", *times, *sizes)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
