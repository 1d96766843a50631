"""Times whole calls of `torchmc.sample`."""

import time
from dataclasses import asdict
from typing import Any
from unittest.mock import Mock

import torch

import torchmc
from benchmarks.race.entrants import TORCHMC_COLD, TORCHMC_FLOAT32
from benchmarks.race.job import Job, time_limit
from benchmarks.race.records import COLD_ESS, WARM_ESS, Record
from benchmarks.targets import Target
from torchmc.execution import xla

COMPILE_SECONDS = 300
COMPILING_SEED = 1_000_000


class TorchmcRunner:
    def __init__(self, job: Job, target: Target) -> None:
        self._job = job
        self._target = target
        self._model = target.for_torch(torch.float32 if job.sampler == TORCHMC_FLOAT32 else torch.float64)
        if job.sampler != TORCHMC_COLD:
            xla.compiled = Mock(wraps=xla.compiled)
            self._sample(COMPILING_SEED, ess=WARM_ESS, compile=True)

    def run(self, seed: int, bar: dict[str, float]) -> Record:
        """Run one seed to the end, whatever the `bar`. A cold run needs a new process each time."""
        if self._job.sampler == TORCHMC_COLD:
            result, seconds = self._sample(seed, ess=COLD_ESS)
            cold = self._job.age()
            return self._record(seed, result, COLD_ESS, {"cold": cold}, seconds)

        compiled = _compilations()
        result, seconds = self._sample(seed, ess=WARM_ESS, compile=True)
        # This seed may have chosen a flow or kernel that no earlier one compiled.
        if _compilations() != compiled:
            result, seconds = self._sample(seed, ess=WARM_ESS, compile=True)
        figures = {"warm": seconds, "gradients": sum(result.gradient_evaluations.values())}
        return self._record(seed, result, WARM_ESS, figures, seconds)

    def _sample(self, seed: int, **options: Any) -> tuple[Any, float]:
        log_prob, init, constraints = self._model
        with time_limit(4 * self._job.cap + COMPILE_SECONDS * (self._job.sampler != TORCHMC_COLD)):
            start = time.perf_counter()
            result = torchmc.sample(
                log_prob, init, constraints=constraints, seed=seed, progress=False, **options
            )
            return result, time.perf_counter() - start

    def _record(
        self, seed: int, result: Any, asked: int, figures: dict[str, float], seconds: float
    ) -> Record:
        """Charge a shortfall in ESS to the call pro rata; a surplus earns nothing."""
        from benchmarks.race.judging import diagnose
        from benchmarks.wide.comparison import agrees, compare

        draws = {name: values.numpy(force=True) for name, values in result.draws.items()}
        unconstrained = self._target.unconstrain(draws)
        diagnosis = diagnose(self._target, unconstrained)
        shortfall = max(0.0, asked / diagnosis.ess - 1)
        charged = {
            measure: figure + shortfall * (seconds if measure == "cold" else figure)
            for measure, figure in figures.items()
        }
        details = {
            "call_seconds": seconds,
            "gradient_evaluations": dict(result.gradient_evaluations),
            "converged": bool(result.converged),
            "draws": unconstrained.shape[:2],
            **asdict(diagnosis),
            **compare(self._job.target, self._target, self._target.comparable(draws)),
        }
        status = "right" if result.converged and diagnosis.covers_tails and agrees(details) else "wrong"
        return Record(self._job.target, self._job.sampler, seed, status, charged, details)


def _compilations() -> dict[str, int]:
    """Return counts that change whenever a graph is compiled, or loaded from Inductor's disk cache."""
    from torch._dynamo.utils import counters

    return {stage: counters[stage].total() for stage in ("stats", "aot_autograd", "inductor")} | {
        "xla": xla.compiled.call_count
    }
