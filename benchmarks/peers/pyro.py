"""Pyro's NUTS. One chain runs on one core, and is credited with a like chain on each other core."""

import time

import numpy as np
import pyro
import torch
from pyro.infer import NUTS

from benchmarks.peers import CHAINS, Cost, Peer, available_cores, initial_positions
from benchmarks.targets import Target
from benchmarks.targets.namespace import torch_namespace

WARMUP = 300


class Pyro(Peer):
    def __init__(self, target: Target) -> None:
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(1)
        pyro.enable_validation(False)
        # Eager, since Pyro's `jit_compile` needs a tracer that PyTorch no longer has.
        self._log_prob = target.flat_log_prob(torch_namespace(torch.float64))
        self._target = target
        self._credited_chains = min(CHAINS, available_cores())

    def warm_up(self, seed: int) -> Cost:
        pyro.set_rng_seed(seed)
        self._gradients = 0
        start = time.perf_counter()
        self._params = {"position": torch.tensor(initial_positions(seed, self._target)[0])}
        self._kernel = NUTS(potential_fn=self._potential)
        self._kernel.initial_params = self._params
        self._kernel.setup(WARMUP)
        for _ in range(WARMUP):
            self._params = self._kernel.sample(self._params)
        return Cost(time.perf_counter() - start, self._credited_chains * self._gradients)

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        self._gradients = 0
        positions = []
        start = time.perf_counter()
        while len(positions) < CHAINS * draws and time.perf_counter() - start < seconds:
            self._params = self._kernel.sample(self._params)
            positions.append(self._params["position"].detach().numpy().copy())
        cost = Cost((time.perf_counter() - start) / self._credited_chains, self._gradients)
        # R-hat needs two chains, so the halves stand in for them.
        return np.stack(positions[len(positions) % 2 :]).reshape(2, -1, self._target.dimension), cost

    def _potential(self, params: dict[str, torch.Tensor]) -> torch.Tensor:
        self._gradients += 1
        return -self._log_prob(params["position"])
