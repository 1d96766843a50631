"""Medians over seeds, the best peer, and the peers within reach of it."""

import math
from statistics import median

from benchmarks.race.entrants import PEERS
from benchmarks.race.records import MEASURES, Results

# A peer whose figure is within this factor of the best might win on other seeds.
REACH = 1.5


def figure(results: Results, target: str, sampler: str, measure: str) -> float:
    """Return the median over seeds. A run that is not right has no speed, and counts as infinite."""
    figures = [
        record.figures.get(measure, math.inf) if record.status == "right" else math.inf
        for record in results.of(target, sampler)
    ]
    return median(figures) if figures else math.inf


def best_peer(results: Results, target: str, measure: str) -> tuple[str | None, float]:
    least, peer = min((figure(results, target, peer, measure), peer) for peer in PEERS)
    return (peer if least < math.inf else None), least


def reach(results: Results, target: str) -> dict[str, float]:
    """Return, by measure, the figure above which a peer is out of the running."""
    return {measure: REACH * best_peer(results, target, measure)[1] for measure in MEASURES}


def contenders(results: Results, target: str) -> set[str]:
    """Return the peers that deserve more seeds, including those that were fast but wrong."""
    found = set()
    for measure in MEASURES:
        attempts = [
            (record.figures[measure], peer)
            for peer in PEERS
            for record in results.of(target, peer)
            if record.figures
        ]
        winner, best = best_peer(results, target, measure)
        if winner is None and attempts:
            best, _ = min(attempts)
        # Cold seconds are mostly compilation, which does not depend on the seed.
        limit = best if measure == "cold" else REACH * best
        found |= {peer for value, peer in attempts if value <= limit}
    return found
