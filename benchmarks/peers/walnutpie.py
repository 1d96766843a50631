"""walnutpie's WALNUTS on the numba density that PyTensor generates."""

import ctypes
import time

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import walnutpie
from numba import types
from numba.extending import intrinsic
from pytensor.graph import rewrite_graph

from benchmarks.peers import CHAINS, Cost, initial_positions
from benchmarks.peers.restarting import RestartingPeer
from benchmarks.targets import Target
from benchmarks.targets.namespace import pytensor_namespace

# Fixed, since adaptive stopping depends on thread scheduling and would not repeat for a seed.
WARMUP = 400


class Walnutpie(RestartingPeer):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._callback = _compile_callback(target)

    def run(self, seed: int, draws: int) -> tuple[np.ndarray, Cost]:
        gradients = ctypes.c_int64(0)
        start = time.perf_counter()
        chains = walnutpie.walnuts_pyfunc(
            (self._callback.ctypes, ctypes.byref(gradients)),
            inits=initial_positions(seed, self._target),
            num_chains=CHAINS,
            seed=seed,
            min_warmup_iter=WARMUP,
            max_warmup_iter=WARMUP,
            min_sampling_iter=draws,
            max_sampling_iter=draws,
        )
        cost = Cost(time.perf_counter() - start, gradients.value)
        return np.asarray(np.stack(chains)), cost

    def pilot(self, seed: int) -> tuple[Cost, float]:
        _, cost = self.run(seed, 2)
        return cost, cost.gradients / WARMUP


@intrinsic
def _increment(typing_context, counter):
    """Add one to a 64-bit counter that the chains' threads share."""

    def generate(context, builder, signature, arguments):
        one = context.get_constant(types.int64, 1)
        builder.atomic_rmw("add", builder.bitcast(arguments[0], one.type.as_pointer()), one, "monotonic")
        return context.get_dummy_value()

    return types.void(types.voidptr), generate


def _compile_callback(target: Target) -> numba.core.ccallback.CFunc:
    """Return a C function of the log density and gradient that counts its calls in its last argument."""
    dimension = target.dimension
    position = pt.tensor("position", dtype="float64", shape=(dimension,))
    # The rewrites that PyMC applies; the last makes an invalid parameter give -inf and not an exception.
    log_prob = rewrite_graph(
        target.flat_log_prob(pytensor_namespace())(position),
        include=("canonicalize", "stabilize", "local_check_parameter_to_ninf_switch"),
    )
    evaluate = pytensor.function(
        [position], [log_prob, pytensor.grad(log_prob, position)], mode="NUMBA"
    ).vm.jit_fn
    doubles = types.CPointer(types.double)

    @numba.cfunc(types.intc(types.size_t, doubles, doubles, doubles, types.voidptr))
    def callback(size, position_in, gradient_out, log_prob_out, counter):
        _increment(counter)
        value, gradient = evaluate(numba.carray(position_in, (dimension,)))
        numba.carray(log_prob_out, ())[()] = value
        numba.carray(gradient_out, (dimension,))[:] = gradient
        return 0

    return callback
