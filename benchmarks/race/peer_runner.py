"""Times a peer, and rescales its sampling phase to the effective draws asked."""

import importlib
from dataclasses import asdict

from benchmarks.peers import CHAINS, Cost, Peer
from benchmarks.race.entrants import PEERS
from benchmarks.race.job import Job, time_limit
from benchmarks.race.records import COLD_ESS, WARM_ESS, Record
from benchmarks.targets import Target

COMPILE_SECONDS = 300
FIRST_DRAWS, LEAST_SECONDS = 2000, 2
MOST_DRAWS = 50_000
MOST_STORED_VALUES = 100_000_000


class PeerRunner:
    def __init__(self, job: Job, target: Target) -> None:
        entrant = PEERS[job.sampler]
        module, _, name = entrant.implementation.partition(".")
        with time_limit(job.allowed(COMPILE_SECONDS)):
            implementation = getattr(importlib.import_module(f"benchmarks.peers.{module}"), name)
            self._peer: Peer = implementation(target, **entrant.options)
        self._startup_seconds = job.age() + self._peer.saved_seconds
        self._job = job
        self._target = target

    def run(self, seed: int, bar: dict[str, float]) -> Record:
        """Run one seed, but stop after warmup if that alone exceeds `bar` in every measure."""
        from benchmarks.race.judging import diagnose

        job = self._job
        if self._startup_seconds > job.deadline:
            return Record(job.target, job.sampler, seed, "beaten")
        with time_limit(job.allowed(job.cap)):
            warmup = self._peer.warm_up(seed)
        with time_limit(4 * job.cap):
            warmup = self._peer.complete(warmup)
        details = {"startup_seconds": self._startup_seconds, "warmup": asdict(warmup)}
        least = self._figures(warmup, Cost(0, 0), ess=1)
        if bar and all(least[measure] > bar[measure] for measure in bar):
            return Record(job.target, job.sampler, seed, "beaten", details=details)

        # Draws that would come after the deadline could not win.
        draws, seconds = FIRST_DRAWS, min(job.cap, max(LEAST_SECONDS, job.deadline - least["cold"]))
        for _ in range(2):
            # Some peers repeat their warmup, and all can only estimate when to stop.
            with time_limit(4 * job.cap):
                positions, sampling = self._peer.sample(draws, seconds)
            diagnosis = diagnose(self._target, positions, screen=True)
            draws = self._longer_run(
                positions.shape[0] * positions.shape[1] // CHAINS, sampling, diagnosis.ess, seconds
            )
            if draws is None:
                break

        details |= {"sampling": asdict(sampling), "draws": positions.shape[:2], **asdict(diagnosis)}
        status = "right" if diagnosis.mixed and diagnosis.covers_tails else "wrong"
        figures = self._figures(warmup, sampling, diagnosis.ess) if diagnosis.ess > 0 else {}
        return Record(job.target, job.sampler, seed, status, figures, details)

    def _longer_run(self, draws: int, sampling: Cost, ess: float, seconds: float) -> int | None:
        """Return the draws for a second run, if the first was too short to judge and there is time."""
        # A tail share is a noisier test than R-hat.
        enough = WARM_ESS if self._target.tails else COLD_ESS / 2
        if not ess < enough or sampling.seconds > seconds / 3:
            return None
        most = min(MOST_DRAWS, MOST_STORED_VALUES // (CHAINS * self._target.dimension))
        return min(most, int(2 * draws * enough / ess))

    def _figures(self, warmup: Cost, sampling: Cost, ess: float) -> dict[str, float]:
        return {
            "warm": warmup.seconds + sampling.seconds * WARM_ESS / ess,
            "gradients": warmup.gradients + sampling.gradients * WARM_ESS / ess,
            "cold": self._startup_seconds + warmup.seconds + sampling.seconds * COLD_ESS / ess,
        }
