"""Diagnoses a run's draws. It imports ArviZ, so import it only after the cold clock has stopped."""

from dataclasses import dataclass

import numpy as np

from benchmarks.measure import effective_draws, largest_rhat, tail_shares
from benchmarks.targets import Target

RHAT_LIMIT = 1.05
TAIL_SHARE_RANGE = (0.03, 0.075)
SCREENED_COORDINATES = 100


@dataclass(frozen=True)
class Diagnosis:
    ess: float
    rhat: float
    lower_tail_shares: list[float]

    @property
    def mixed(self) -> bool:
        return self.rhat < RHAT_LIMIT and self.ess > 0

    @property
    def covers_tails(self) -> bool:
        least, most = TAIL_SHARE_RANGE
        return all(least <= share <= most for share in self.lower_tail_shares)


def diagnose(target: Target, unconstrained: np.ndarray, screen: bool = False) -> Diagnosis:
    """With `screen`, ArviZ sees only the slowest-looking coordinates, which can only flatter the run."""
    judged = unconstrained[..., _slowest_coordinates(unconstrained)] if screen else unconstrained
    shares = [below for below, _ in tail_shares(target, unconstrained).values()]
    return Diagnosis(effective_draws(judged), largest_rhat(judged), shares)


def _slowest_coordinates(unconstrained: np.ndarray) -> np.ndarray:
    """Return the coordinates whose location or spread varies most between batches of draws."""
    chains, draws, dimension = unconstrained.shape
    batch_length = max(1, draws // 20)
    kept = unconstrained[:, draws % batch_length :]

    def slowest(values: np.ndarray) -> np.ndarray:
        batch_means = values.reshape(chains, -1, batch_length, dimension).mean(axis=2)
        return np.argsort(batch_means.var(axis=(0, 1)) / values.var(axis=(0, 1)))[-SCREENED_COORDINATES:]

    return np.union1d(slowest(kept), slowest(np.abs(kept - kept.mean(axis=(0, 1)))))
