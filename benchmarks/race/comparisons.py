"""torchmc against the best peer, measure by measure."""

import math
from dataclasses import dataclass

from benchmarks.race.entrants import PEERS, TORCHMC_COLD, TORCHMC_FLOAT32, TORCHMC_WARM
from benchmarks.race.records import Results
from benchmarks.race.standings import best_peer, figure
from benchmarks.targets import NAMES


@dataclass(frozen=True)
class Duel:
    """The two figures for one target; infinite for a side that was not right."""

    target: str
    ours: float
    peer: str | None
    theirs: float

    @property
    def ratio(self) -> float | None:
        """Return how many times better torchmc is: zero if it was not right, and None if it alone was."""
        if self.ours == math.inf:
            return 0.0
        return self.theirs / self.ours if self.theirs < math.inf else None


@dataclass(frozen=True)
class Comparison:
    title: str
    measure: str
    sampler: str
    only_peer: str | None = None

    def duels(self, results: Results) -> list[Duel]:
        """Return a duel for each target that torchmc has run."""
        duels = []
        for target in PEERS[self.only_peer].targets if self.only_peer else NAMES:
            if not results.of(target, self.sampler):
                continue
            if self.only_peer:
                peer, theirs = self.only_peer, figure(results, target, self.only_peer, self.measure)
            else:
                peer, theirs = best_peer(results, target, self.measure)
            ours = figure(results, target, self.sampler, self.measure)
            duels.append(Duel(target, ours, peer, theirs))
        return duels


WARM = Comparison("Warm seconds against the best peer", "warm", TORCHMC_WARM)
GRADIENTS = Comparison("Gradients against the thriftiest peer", "gradients", TORCHMC_WARM)
COLD = Comparison("Cold seconds against the best peer", "cold", TORCHMC_COLD)
PYRO = Comparison("Warm seconds against Pyro", "warm", TORCHMC_WARM, only_peer="pyro")
FLOAT32 = Comparison("Warm seconds in float32 against the best peer", "warm", TORCHMC_FLOAT32)
COMPARISONS = (WARM, GRADIENTS, COLD, PYRO, FLOAT32)
