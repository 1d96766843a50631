"""The process that runs one job: it reads a request from each line of its input and answers with a record."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.race.entrants import TORCHMC
from benchmarks.race.job import Job
from benchmarks.targets import load


def serve(choose_runner: Callable[[Job], type]) -> None:
    # Samplers print from native code too, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    job = Job(**json.loads(sys.argv[1]))
    runner = choose_runner(job)(job, load(job.target, Path(job.posteriordb) if job.posteriordb else None))
    for request in sys.stdin:
        print(runner.run(**json.loads(request)).to_json(), file=answers, flush=True)


def _race_runner(job: Job) -> type:
    if job.sampler in TORCHMC:
        from benchmarks.race.torchmc_runner import TorchmcRunner

        return TorchmcRunner

    from benchmarks.race.peer_runner import PeerRunner

    return PeerRunner


if __name__ == "__main__":
    serve(_race_runner)
