"""NumPyro's NUTS through its functional interface, which compiles once for every seed and length."""

import jax
import numpy as np
from numpyro.infer.hmc import HMCState, hmc

from benchmarks.peers import Cost, Peer, initial_positions
from benchmarks.peers.jax_chains import chain_keys, compile_block, run_blocks
from benchmarks.targets import Target
from benchmarks.targets.namespace import jax_namespace

WARMUP = 500
# The first window's 25 draws give a covariance of full rank up to about this dimension.
UNREGULARISED_DIMENSIONS = 10


class NumPyro(Peer):
    def __init__(self, target: Target, dense: bool = False) -> None:
        log_prob = target.flat_log_prob(jax_namespace())
        init_kernel, sample_kernel = hmc(lambda position: -log_prob(position), algo="NUTS")
        # NumPyro's shrinkage is not scale-free, and ruins a dense matrix with small variances.
        regularise = not dense or target.dimension > UNREGULARISED_DIMENSIONS

        def start(position: jax.Array, key: jax.Array) -> HMCState:
            return init_kernel(
                position,
                WARMUP,
                dense_mass=dense,
                regularize_mass_matrix=regularise,
                trajectory_length=None,
                rng_key=key,
            )

        def transition(state: HMCState) -> tuple[HMCState, tuple[jax.Array, jax.Array]]:
            state = sample_kernel(state)
            return state, (state.z, state.num_steps)

        self._target = target
        self._start = jax.pmap(start)
        self._block = compile_block(transition, self._initial_states(0))

    def warm_up(self, seed: int) -> Cost:
        self._adapted, _, cost = run_blocks(self._block, self._initial_states(seed), WARMUP)
        return cost

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        _, positions, cost = run_blocks(self._block, self._adapted, draws, seconds)
        return positions, cost

    def _initial_states(self, seed: int) -> HMCState:
        return self._start(initial_positions(seed, self._target), chain_keys(seed))
