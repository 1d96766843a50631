"""The process that makes one default run of torchmc, and compares it with the reference."""

import time
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

import torchmc
from benchmarks.race.job import Job, time_limit
from benchmarks.race.records import Record
from benchmarks.race.worker import serve
from benchmarks.targets import Target

# The chance that the largest of a right run's errors exceeds its limit, were they normal.
FALSE_ALARM = 1e-4


class QuickRunner:
    def __init__(self, job: Job, target: Target) -> None:
        self._job = job
        self._target = target

    def run(self, seed: int, bar: dict[str, float]) -> Record:
        log_prob, init, constraints = self._target.for_torch(torch.float64)
        with time_limit(self._job.cap):
            start = time.perf_counter()
            result = torchmc.sample(log_prob, init, constraints=constraints, seed=seed, progress=False)
            seconds = time.perf_counter() - start
        draws = {name: values.numpy(force=True) for name, values in result.draws.items()}
        details = {"converged": bool(result.converged), **self._compare(self._target.comparable(draws))}
        right = result.converged and ("error" not in details or details["error"] <= details["limit"])
        figures = {"seconds": seconds, "gradients": sum(result.gradient_evaluations.values())}
        return Record(
            self._job.target, self._job.sampler, seed, "right" if right else "wrong", figures, details
        )

    def _compare(self, draws: np.ndarray) -> dict[str, Any]:
        """Import ArviZ only now, so that the timed call pays for whatever it imports."""
        from benchmarks.measure import tail_shares
        from benchmarks.wide.references import without_stan
        from benchmarks.wide.store import Reference
        from benchmarks.wide.summary import errors_against, tail_errors

        target = self._target
        reference = Reference.load(self._job.target) or without_stan(target)
        errors = tail_errors(target, draws)
        if reference and reference.summary:
            errors |= errors_against(reference.summary, draws)
        if not errors:
            return {}
        statistic, index = worst = list(errors)[np.argmax(list(errors.values()))]
        return {
            "error": errors[worst],
            "limit": NormalDist().inv_cdf(1 - FALSE_ALARM / (2 * len(errors))),
            "worst": f"{statistic} of {target.coordinate_names()[index]}",
            "tail_shares": [share for pair in tail_shares(target, draws).values() for share in pair],
        }


if __name__ == "__main__":
    serve(lambda job: QuickRunner)
