"""Runs blocks of ticks. It owns the random stream, the gradient count and the choice to compile."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmc.execution.graphs import compiled_tick, owned, packed
from torchmc.kernels import Kernel, Noise, Report, Tuning
from torchmc.model.density import Density, PerformanceWarning
from torchmc.trees import each, leaves
from torchmc_flows import Point

# Work is in units of one eager operation's overhead (about two microseconds).
_KERNEL_OPERATIONS = 130
_UNTRACED_OPERATIONS = 2000
_ELEMENTS_PER_OPERATION = 4000
_COMPILED_OPERATIONS = 10  # The floor of a compiled tick.
_FIRST_COMPILATION = 10_000_000
_LATER_COMPILATION = 5_000_000

_LONGEST_BLOCK = 256
_BLOCK_ELEMENTS = 2**19  # A block stays in the cache, and its memory is reused.
_BATCH_ELEMENTS = 2**23


def tick_work(density: Density, compiled: bool = False) -> float:
    """The cost of one tick on a latent density."""
    arithmetic = density.elements / _ELEMENTS_PER_OPERATION
    if density.key is None:
        return _UNTRACED_OPERATIONS
    if compiled:
        return _COMPILED_OPERATIONS + density.operations / 20 + arithmetic
    return _KERNEL_OPERATIONS + density.operations + 2 * arithmetic


class Block(NamedTuple):
    """Each tick's latest draws `[tick, chain, ...]`, and its reports `[tick, chain, field]`."""

    points: Point
    reports: Tensor

    @property
    def report(self) -> Report:
        return Report(*self.reports.unbind(-1))


class Engine:
    def __init__(self, density: Density, generator: torch.Generator, compile: bool | Literal["auto"]) -> None:
        self.density = density
        self.generator = generator
        self.compile = compile
        self.evaluations = 0
        self.minibatch: Callable[[], Density] | None = None
        # glibc keeps freed memory only up to twice the largest block that it has freed. Until it has seen
        # a large one, every temporary is faulted in anew, which can take longer than computing it.
        torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
        # By graph: the ticks run, and whether they are now compiled.
        self._ticks: Counter[str] = Counter()
        self._promoted: set[str] = set()

    def state(self) -> dict[str, Any]:
        """What decides the coming draws, since compiled ticks round differently."""
        counts = {
            "evaluations": self.evaluations,
            "ticks": dict(self._ticks),
            "promoted": sorted(self._promoted),
        }
        return counts | {"generator": self.generator.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"].cpu())
        self.evaluations, self._ticks, self._promoted = (
            state["evaluations"],
            Counter(state["ticks"]),
            set(state["promoted"]),
        )

    def evaluate(self, position: Tensor, chains: int = 0) -> Point:
        """A large model is given no more positions at a time than there are `chains`."""
        self.evaluations += len(position)
        size = max(chains or len(position), int(_BATCH_ELEMENTS / (1 + self.density.elements)))
        return self.density.in_chunks(size)(position)

    def estimate(self, position: Tensor) -> Point:
        """As `evaluate`, on a new minibatch if the model has them. Only a flow's fit may rest on it."""
        if self.minibatch is None:
            return self.evaluate(position)
        self.evaluations += len(position)
        return self.minibatch()(position)

    def normal(self, *shape: int, like: Tensor) -> Tensor:
        # Single precision is several times faster to draw, and noise needs no more.
        source = {"generator": self.generator, "device": like.device, "dtype": torch.float32}
        return torch.randn(torch.Size(shape).numel(), **source).to(like.dtype).view(shape)  # type: ignore[call-overload]

    def noise(self, kernel: Kernel, position: Tensor, ticks: int) -> list[Noise]:
        shape = ticks, kernel.uniforms, len(position)
        uniform = torch.rand(shape, generator=self.generator, dtype=position.dtype, device=position.device)
        return list(map(Noise, self.normal(ticks, *position.shape, like=position).unbind(), uniform.unbind()))

    @staticmethod
    def longest_block(position: Tensor) -> int:
        return max(1, min(_LONGEST_BLOCK, _BLOCK_ELEMENTS // position.numel()))

    def run(
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: Density, ticks: int, expected: int = 0
    ) -> tuple[Any, Block]:
        """Run `ticks` ticks, out of `expected` that this kernel and geometry still have to run."""
        noises = self.noise(kernel, state.point.position, ticks)
        compiled = self._compiled(kernel, state, tuning, latent, noises[0], expected)
        with torch.inference_mode():
            if compiled:
                state = each(owned, state)
                rest = [*leaves(state), *tuning, *latent.constants]
                rows = [compiled(*noise, *rest)[0] for noise in noises]
            else:
                rows = []
                for noise in noises:
                    state, report = kernel.tick(state, latent, tuning, noise)
                    rows.append(packed(state.point, report))
        self.evaluations += ticks * len(state.point.position)
        self._ticks[f"{kernel} {latent.key}"] += ticks
        width = state.point.position.shape[1]
        position, gradient, scalars = torch.stack(rows).tensor_split([width, 2 * width], -1)
        return state, Block(Point(position, scalars[..., 0], gradient), scalars[..., 1:])

    def _compiled(
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: Density, noise: Noise, expected: int
    ) -> Callable[..., Sequence[Tensor]] | None:
        name = f"{kernel} {latent.key}"
        if not self.compile or latent.key is None:
            return None
        if self.compile == "auto" and name not in self._promoted:
            # Counts alone decide, never a clock or a cache, so that a seed fixes the draws. A graph that
            # has already run for long is likely to run as long again.
            cost = _LATER_COMPILATION if self._promoted else _FIRST_COMPILATION
            if max(expected, self._ticks[name]) * (tick_work(latent) - tick_work(latent, True)) < cost:
                return None
        try:
            self._promoted.add(name)
            return compiled_tick(kernel, latent, state, tuning, noise)
        except Exception as cause:
            self.compile = False
            reason = str(cause).strip().partition("\n")[0]
            warnings.warn(
                f"Running uncompiled, as compilation failed: {reason}", PerformanceWarning, stacklevel=2
            )
        return None
