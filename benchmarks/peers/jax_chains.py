"""Runs JAX chains in parallel, in compiled blocks of draws so that a run can stop on time."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.peers import CHAINS, Cost

BLOCK_DRAWS = 100

State = Any
# Maps a chain's state to the next state, and to its position and the gradients that it took.
Transition = Callable[[State], tuple[State, tuple[jax.Array, jax.Array]]]


def compile_block(transition: Transition, states: State) -> Callable[[State], Any]:
    """Compile `BLOCK_DRAWS` transitions of every chain, each chain on a device of its own."""

    def block(state: State) -> Any:
        return jax.lax.scan(lambda carried, _: transition(carried), state, length=BLOCK_DRAWS)

    return jax.pmap(block).lower(states).compile()


def run_blocks(
    block: Callable[[State], Any], states: State, draws: int, seconds: float = float("inf")
) -> tuple[State, np.ndarray, Cost]:
    start = time.perf_counter()
    outputs = []
    while len(outputs) * BLOCK_DRAWS < draws and time.perf_counter() - start < seconds:
        states, output = jax.block_until_ready(block(states))
        outputs.append(output)
    elapsed = time.perf_counter() - start
    positions, gradients = (np.concatenate(parts, axis=1) for parts in zip(*outputs, strict=True))
    return states, positions, Cost(elapsed, int(gradients.sum()))


def chain_keys(seed: int) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(seed), CHAINS)
