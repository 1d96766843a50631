"""What a tick costs by each route, and what each route costs to prepare.

Work is in units of one eager operation's overhead, about two microseconds. It is reckoned from counts, never
from a clock or a cache, so that a seed fixes the draws.
"""

from torch import Tensor

from torchmc.model.density import Density

_KERNEL_OPERATIONS = 130
_KERNEL_PASSES = 40  # Over the chains' coordinates, most of them selections between states.
_UNTRACED_OPERATIONS = 2000
_ELEMENTS_PER_OPERATION = 1500
_TRANSCRIBED_OPERATION = 0.55
_COMPILED_OPERATIONS = 10  # The floor of a compiled tick.
_FUSION = 3  # A compiled tick does its arithmetic this much faster, as it stores few of the results.
_LOOPED_OPERATIONS = 300  # That XLA runs for one chain in a unit.
# An accelerator does this much more arithmetic in the time of a call, and its host should seldom wait on it.
_ACCELERATION = 64

# The work to start each compiler, and then to build each operation.
INDUCTOR = 3_500_000, 9000
XLA = 300_000, 1700


def speed(like: Tensor) -> int:
    return 1 if like.device.type == "cpu" else _ACCELERATION


def tick_work(density: Density, position: Tensor, compiled: bool = False) -> float:
    """One tick of chains at `position`, on a latent density."""
    if density.key is None:
        return _UNTRACED_OPERATIONS
    arithmetic = (
        (density.elements + _KERNEL_PASSES * position.numel()) / _ELEMENTS_PER_OPERATION / speed(position)
    )
    looping = density.looped * len(position) / _LOOPED_OPERATIONS
    if compiled:
        return _COMPILED_OPERATIONS + density.operations / 20 + arithmetic / _FUSION + looping
    return _KERNEL_OPERATIONS + density.operations + arithmetic + looping


def spared_by_numpy(density: Density, position: Tensor) -> float:
    """The work that a transcript saves a tick; zero if too little to hold all its temporaries for."""
    spared = (1 - _TRANSCRIBED_OPERATION) * (_KERNEL_OPERATIONS + density.operations)
    return spared if position.device.type == "cpu" and spared > tick_work(density, position) / 8 else 0


def compiling_pays(
    density: Density, position: Tensor, ticks: int, compiler: tuple[int, int], started: bool
) -> bool:
    start, each_operation = compiler
    plain = tick_work(density, position) - spared_by_numpy(density, position)
    saved = ticks * (plain - tick_work(density, position, compiled=True))
    return saved >= each_operation * (_KERNEL_OPERATIONS + density.operations) + (0 if started else start)
