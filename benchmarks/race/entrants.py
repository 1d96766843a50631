"""Who runs, on which targets, and with which settings."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.peers import CHAINS
from benchmarks.targets import NAMES, Target

# The chains already fill the cores.
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
JAX_SETTINGS = {
    **ONE_BLAS_THREAD,
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "1",
    "JAX_NUM_CPU_DEVICES": str(CHAINS),
    # Compiles a whole loop into one kernel, where XLA would dispatch each operation separately.
    "XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000",
}


@dataclass(frozen=True)
class Entrant:
    """A peer: its class as `module.Class` under `benchmarks.peers`, and how to set it up."""

    implementation: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    targets: tuple[str, ...] = NAMES
    largest_dimension: float = float("inf")
    needs_program: bool = False
    needs_pytensor: bool = False

    def obstacle(self, target: Target) -> str | None:
        """Return why this peer skips the target, if it does."""
        if target.dimension > self.largest_dimension:
            return "too many dimensions"
        if self.needs_pytensor and not target.in_pytensor:
            return "no density in PyTensor"
        return target.program_absence() if self.needs_program else None


# Likely winners come first, so that the others can be stopped as soon as they are beaten.
PEERS = {
    "nutpie_low_rank": Entrant("nutpie.Nutpie", {"low_rank": True}, ONE_BLAS_THREAD, needs_pytensor=True),
    "numpyro_dense": Entrant("numpyro.NumPyro", {"dense": True}, JAX_SETTINGS, largest_dimension=1000),
    "nutpie": Entrant("nutpie.Nutpie", {}, ONE_BLAS_THREAD, needs_pytensor=True),
    "numpyro": Entrant("numpyro.NumPyro", {}, JAX_SETTINGS),
    "stan": Entrant("stan.Stan", needs_program=True),
    # BlackJAX's tuner leaves the number of steps in a trajectory to the user; two is its default.
    "blackjax": Entrant("blackjax.BlackJax", {"mean_steps": 2.0}, JAX_SETTINGS),
    "blackjax_long": Entrant("blackjax.BlackJax", {"mean_steps": 8.0}, JAX_SETTINGS),
    "walnutpie": Entrant("walnutpie.Walnutpie", {}, ONE_BLAS_THREAD, needs_pytensor=True),
    "pyro": Entrant("pyro.Pyro", targets=("schools_nc", "arK", "gauss_mix", "banana", "radon")),
}

TORCHMC_WARM = "torchmc"
TORCHMC_FLOAT32 = "torchmc_float32"
TORCHMC_COLD = "torchmc_cold"
TORCHMC = (TORCHMC_WARM, TORCHMC_FLOAT32, TORCHMC_COLD)
