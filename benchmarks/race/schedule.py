"""Decides which runs a target still needs, and makes them one at a time."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.race.entrants import PEERS, TORCHMC, TORCHMC_COLD
from benchmarks.race.job import Job
from benchmarks.race.process import Worker
from benchmarks.race.records import Record, Results
from benchmarks.race.standings import best_peer, contenders, reach
from benchmarks.targets import load


@dataclass(frozen=True)
class Plan:
    samplers: list[str]
    seeds: int
    cap: float
    posteriordb: Path | None
    peers_python: Path

    @property
    def is_one_cold_run(self) -> bool:
        """Then a peer can be stopped as soon as it has taken longer than the best."""
        return self.seeds == 1 and set(TORCHMC) & set(self.samplers) <= {TORCHMC_COLD}


def race_target(target: str, plan: Plan, results: Results) -> Iterator[Record]:
    """Make the runs that `results` lacks, adding and yielding each record."""
    posterior = load(target, plan.posteriordb)
    workers: dict[str, Worker] = {}

    def run(sampler: str, seed: int) -> Record:
        if sampler in PEERS and (obstacle := PEERS[sampler].obstacle(posterior)):
            return Record(target, sampler, seed, "skipped", details={"reason": obstacle})
        if sampler in workers and (sampler == TORCHMC_COLD or not workers[sampler].alive):
            workers.pop(sampler).close()
        if sampler not in workers:
            posteriordb = str(plan.posteriordb.resolve()) if plan.posteriordb else None
            python = plan.peers_python if sampler in PEERS else sys.executable
            deadline = (
                best_peer(results, target, "cold")[1]
                if sampler in PEERS and plan.is_one_cold_run
                else math.inf
            )
            workers[sampler] = Worker(Job(target, sampler, posteriordb, plan.cap, deadline), python)
        # Pyro's time is reported however slow it is.
        may_be_beaten = seed == 0 and sampler != "pyro"
        return workers[sampler].run(seed, reach(results, target) if may_be_beaten else {})

    try:
        while sampler := _next_sampler(target, plan, results):
            record = run(sampler, seed=len(results.of(target, sampler)))
            results.add(record)
            yield record
    finally:
        for worker in workers.values():
            worker.close()


def _next_sampler(target: str, plan: Plan, results: Results) -> str | None:
    """Give every sampler a first seed, and then the remaining seeds to torchmc and the contenders."""
    entered = [name for name in plan.samplers if name not in PEERS or target in PEERS[name].targets]
    for sampler in entered:
        if not results.of(target, sampler):
            return sampler
    promising = contenders(results, target)
    for sampler in entered:
        records = results.of(target, sampler)
        unfinished = sum(record.status in ("timed out", "failed") for record in records)
        deserving = sampler in promising if sampler in PEERS else unfinished < len(records)
        if deserving and len(records) < plan.seeds:
            return sampler
    return None
