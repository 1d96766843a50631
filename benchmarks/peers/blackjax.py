"""BlackJAX's adjusted microcanonical sampler, with trajectories of random length and its own tuner."""

import time
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.mclmc_adaptation import MCLMCAdaptationState
from blackjax.mcmc import adjusted_mclmc_dynamic
from blackjax.mcmc.dynamic_hmc import DynamicHMCState

from benchmarks.peers import Cost, Peer, initial_positions
from benchmarks.peers.jax_chains import chain_keys, compile_block, run_blocks
from benchmarks.targets import Target
from benchmarks.targets.namespace import jax_namespace

TUNING_STEPS = 600
ACCEPTANCE = 0.9
# The default integrator, McLachlan's, has two stages.
GRADIENTS_PER_STEP = 2


class Chain(NamedTuple):
    state: DynamicHMCState
    tuning: MCLMCAdaptationState
    key: jax.Array


class BlackJax(Peer):
    def __init__(self, target: Target, mean_steps: float = 2.0) -> None:
        log_prob = target.flat_log_prob(jax_namespace())
        random_steps = adjusted_mclmc_dynamic.make_random_trajectory_length_fn(True)
        # The tuner first holds the trajectory's length fixed, which takes thousands of steps if they shrink.
        kernel = adjusted_mclmc_dynamic.build_kernel(
            integration_steps_fn=lambda key, mean: random_steps(key, jnp.minimum(mean, 4 * mean_steps))
        )

        def tune(position: jax.Array, key: jax.Array) -> tuple[Chain, jax.Array]:
            length_key, tuning_key, sampling_key = jax.random.split(key, 3)
            state, tuning, steps = blackjax.adjusted_mclmc_find_L_and_step_size(
                kernel,
                logdensity_fn=log_prob,
                num_steps=TUNING_STEPS,
                state=adjusted_mclmc_dynamic.init(position, log_prob, length_key),
                rng_key=tuning_key,
                target=ACCEPTANCE,
                frac_tune1=0.5,
                frac_tune2=0.5,
                target_num_integration_steps=mean_steps,
            )
            return Chain(state, tuning, sampling_key), GRADIENTS_PER_STEP * steps

        def transition(chain: Chain) -> tuple[Chain, tuple[jax.Array, jax.Array]]:
            key, next_key = jax.random.split(chain.key)
            state, info = kernel(
                key,
                chain.state,
                log_prob,
                chain.tuning.step_size,
                inverse_mass_matrix=chain.tuning.inverse_mass_matrix,
                integration_steps_params=(chain.tuning.L / chain.tuning.step_size,),
            )
            gradients = GRADIENTS_PER_STEP * info.num_integration_steps
            return Chain(state, chain.tuning, next_key), (state.position, gradients)

        self._target = target
        example = initial_positions(0, target), chain_keys(0)
        lowered = jax.pmap(tune).lower(*example)
        self._tune = lowered.compile()
        self._block = compile_block(transition, lowered.out_info[0])

    def warm_up(self, seed: int) -> Cost:
        arguments = initial_positions(seed, self._target), chain_keys(seed)
        start = time.perf_counter()
        self._adapted, gradients = jax.block_until_ready(self._tune(*arguments))
        return Cost(time.perf_counter() - start, int(np.asarray(gradients).sum()))

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        _, positions, cost = run_blocks(self._block, self._adapted, draws, seconds)
        return positions, cost
