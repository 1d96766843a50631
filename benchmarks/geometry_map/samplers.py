"""The samplers on the map. All start uniformly in the bounding box of the exact draws."""

import time
from typing import Any

import torch
from torch.distributions import Uniform

import torchmc
from benchmarks.geometry_map.scores import SIZE, judge_of
from benchmarks.geometry_map.targets import Geometry

# The classic kernels get a fixed length and the linear map; `sample` gets its defaults, within a budget.
_CLASSIC = {"flow": False, "tune": 600, "draws": 125}
_OPTIONS: dict[str, dict[str, Any]] = {
    "random walk": _CLASSIC | {"kernel": torchmc.RandomWalk(), "thin": 16},
    "differential evolution": _CLASSIC | {"kernel": torchmc.DifferentialEvolution(), "thin": 8, "chains": 64},
    "HMC": _CLASSIC | {"kernel": torchmc.HMC(), "thin": 2, "tune": 200},
    "sample": {"max_gradients": 200_000},
}
NAMES = (*_OPTIONS, "sample_smc")


def _run(name: str, target: Geometry, seed: int) -> torchmc.Result:
    low, high = judge_of(target).box
    if name == "sample_smc":
        return torchmc.sample_smc(target.log_prob, Uniform(low, high), seed=seed, progress=False)
    options, generator = _OPTIONS[name], torch.Generator().manual_seed(seed)
    starts = low.lerp(high, torch.rand(options.get("chains", 16), len(low), generator=generator).double())
    return torchmc.sample(target.log_prob, starts[0], starts=starts, seed=seed, progress=False, **options)


def record(job: tuple[Geometry, str, int]) -> dict[str, Any]:
    target, name, seed = job
    judge, start = judge_of(target), time.perf_counter()
    result = _run(name, target, seed)
    seconds, rows = time.perf_counter() - start, result.summary().rows.values()
    draws = result.draws.flatten(0, 1)
    return {
        "cell": str(target),
        "sampler": name,
        "seed": seed,
        "deltas": judge.deltas(draws.repeat_interleave(-(-SIZE // len(draws)), 0)),
        "converged": result.converged,
        "r_hat": max(row["r_hat"] for row in rows),
        "ess": min(row["ess_bulk"] for row in rows),
        "seconds": seconds,
    }
