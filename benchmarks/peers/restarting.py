"""Tells warmup from sampling for a sampler that does both in one call."""

from abc import abstractmethod

import numpy as np

from benchmarks.peers import Cost, Peer


class RestartingPeer(Peer):
    """Runs a seed twice: with almost no draws, which costs its warmup, and then in full."""

    @abstractmethod
    def run(self, seed: int, draws: int) -> tuple[np.ndarray, Cost]:
        """Warm up and sample, repeatably for a seed."""

    @abstractmethod
    def pilot(self, seed: int) -> tuple[Cost, float]:
        """Return the cost of warmup, and a forecast of the gradients for one draw of every chain."""

    def warm_up(self, seed: int) -> Cost:
        self._seed = seed
        self._warmup, self._gradients_per_draw = self.pilot(seed)
        return self._warmup

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        seconds_per_draw = self._gradients_per_draw * self._warmup.seconds / self._warmup.gradients
        positions, total = self.run(self._seed, max(100, min(draws, int(seconds / seconds_per_draw))))
        gradients = total.gradients - self._warmup.gradients
        self._gradients_per_draw = gradients / positions.shape[1]
        # Timing noise between the two runs must not make sampling look free.
        least_seconds = 0.1 * total.seconds * gradients / total.gradients
        return positions, Cost(max(total.seconds - self._warmup.seconds, least_seconds), gradients)
