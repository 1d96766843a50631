"""The process that makes one default run of torchmc, and compares it with the reference."""

import time

import torch

import torchmc
from benchmarks.race.job import Job, time_limit
from benchmarks.race.records import Record
from benchmarks.race.worker import serve
from benchmarks.targets import Target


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
        # This imports ArviZ, and the timed call must pay for whatever it imports itself.
        from benchmarks.wide.comparison import agrees, compare

        draws = {name: values.numpy(force=True) for name, values in result.draws.items()}
        details = {
            "converged": bool(result.converged),
            **compare(self._job.target, self._target, self._target.comparable(draws)),
        }
        right = result.converged and agrees(details)
        figures = {"seconds": seconds, "gradients": sum(result.gradient_evaluations.values())}
        return Record(
            self._job.target, self._job.sampler, seed, "right" if right else "wrong", figures, details
        )


if __name__ == "__main__":
    serve(lambda job: QuickRunner)
