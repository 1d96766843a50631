"""Starts a worker process and asks it for runs. It stays idle between seeds, so that it compiles once."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.race.entrants import PEERS, TORCHMC_FLOAT32, TORCHMC_WARM
from benchmarks.race.job import Job
from benchmarks.race.records import Record

CHECKOUT = Path(__file__).parents[2]


class Worker:
    def __init__(self, job: Job, python: Path | str, module: str = "benchmarks.race.worker") -> None:
        self._job = job
        self._killed = False
        self._scratch = tempfile.TemporaryDirectory(prefix="torchmc-race-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        environment = dict(os.environ)
        if job.sampler in PEERS:
            environment |= PEERS[job.sampler].environment
        # These two give no cold figure, so they may save time with the usual caches.
        if job.sampler not in (TORCHMC_WARM, TORCHMC_FLOAT32):
            environment |= _empty_caches(self._scratch.name)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", module, json.dumps(asdict(job))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=CHECKOUT,
                env=environment,
                text=True,
                process_group=0,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, seed: int, bar: dict[str, float]) -> Record:
        with suppress(BrokenPipeError):
            print(json.dumps({"seed": seed, "bar": bar}), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return Record.from_json(answer)

        job, code = self._job, self._process.wait()
        self._kill()
        if code == -signal.SIGALRM:
            status = "beaten" if job.age() >= job.deadline else "timed out"
            return Record(job.target, job.sampler, seed, status, details={"cap": job.cap})
        error = f"Exit status {code}\n{self._log.read_text(errors='replace')[-2000:]}"
        return Record(job.target, job.sampler, seed, "failed", details={"error": error})

    def close(self) -> None:
        self._kill()
        self._process.wait()
        self._scratch.cleanup()

    def _kill(self) -> None:
        """End the worker's whole group, or its chains and compilers would slow the next run."""
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _empty_caches(folder: str) -> dict[str, str]:
    return {
        # Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
        "TMPDIR": folder,
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "NUMBA_CACHE_DIR": f"{folder}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
