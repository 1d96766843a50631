"""nutpie's NUTS on a numba density compiled through PyMC, with its default warmup."""

import time

import numpy as np
import nutpie
import pyarrow
import pymc
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from benchmarks.peers import CHAINS, Cost, available_cores
from benchmarks.peers.restarting import RestartingPeer
from benchmarks.targets import Target
from benchmarks.targets.namespace import pytensor_namespace


class Nutpie(RestartingPeer):
    def __init__(self, target: Target, low_rank: bool = False) -> None:
        # A scan built on the random variable itself would capture its generator, and have no gradient.
        placeholder = pt.tensor("placeholder", dtype="float64", shape=(target.dimension,))
        density = target.flat_log_prob(pytensor_namespace())(placeholder)
        with pymc.Model() as model:
            position = pymc.Flat("position", shape=target.dimension)
            pymc.Potential("density", graph_replace(density, {placeholder: position}))
        self._model = nutpie.compile_pymc_model(model, backend="numba")
        self._low_rank = low_rank
        # PyMC compiles its initial-point function on first use.
        self._model.initial_point_func(0)

    def run(self, seed: int, draws: int) -> tuple[np.ndarray, Cost]:
        positions, steps, seconds = self._trace(seed, draws)
        return positions[:, -draws:], Cost(seconds, int(steps.sum()))

    def pilot(self, seed: int) -> tuple[Cost, float]:
        _, steps, seconds = self._trace(seed, 1)
        return Cost(seconds, int(steps.sum())), steps[:, -20:].sum() / 20

    def _trace(self, seed: int, draws: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return positions and leapfrog steps, warmup included, and seconds without converting to ArviZ."""
        start = time.perf_counter()
        trace = nutpie.sample(
            self._model,
            draws=draws,
            chains=CHAINS,
            cores=available_cores(),
            seed=seed,
            adaptation="low_rank" if self._low_rank else "diag",
            progress_bar=False,
            return_raw_trace=True,
        )
        seconds = time.perf_counter() - start
        chains, statistics = (list(map(pyarrow.record_batch, batches)) for batches in trace.get_arrow_trace())
        positions = np.stack(
            [chain["position"].flatten().to_numpy().reshape(len(chain), -1) for chain in chains]
        )
        return positions, np.stack([chain["n_steps"].to_numpy() for chain in statistics]), seconds
