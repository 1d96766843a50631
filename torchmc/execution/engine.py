"""Runs blocks of ticks. It owns the random stream, the gradient count and the choice to compile."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmc.execution.graphs import LatentDensity, compiled_tick
from torchmc.kernels import Kernel, Noise, Report, Tuning
from torchmc.model.density import Density, PerformanceWarning
from torchmc.trees import leaves, refill
from torchmc_flows import Point

# Work is in units of one eager operation's overhead (about two microseconds).
_KERNEL_OPERATIONS = 130
_ELEMENTS_PER_OPERATION = 4000
_FIRST_COMPILATION = 10_000_000
_LATER_COMPILATION = 5_000_000

_LONGEST_BLOCK = 256
_BLOCK_ELEMENTS = 2**23


def tick_work(latent: LatentDensity) -> float:
    """The cost of an eager tick, nearly all of which compiling saves."""
    return _KERNEL_OPERATIONS + latent.operations + latent.elements / _ELEMENTS_PER_OPERATION


class Block(NamedTuple):
    """Each tick's latest draws, and its report with fields `[tick, chain]`."""

    points: list[Point]
    report: Report


class Engine:
    def __init__(self, density: Density, generator: torch.Generator, compile: bool | Literal["auto"]) -> None:
        self.density = density
        self.generator = generator
        self.compile = compile
        self.evaluations = 0
        self.ticks: Counter[Hashable] = Counter()
        self.compiled: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}

    def evaluate(self, position: Tensor) -> Point:
        self.evaluations += len(position)
        return self.density(position)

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
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: LatentDensity, ticks: int, expected: int = 0
    ) -> tuple[Any, Block]:
        """Run `ticks` ticks, out of `expected` that this kernel and geometry still have to run."""
        noises = self.noise(kernel, state.point.position, ticks)
        compiled = self._compiled(kernel, state, tuning, latent, noises[0], expected)
        points, reports = [], []
        with torch.inference_mode():
            if compiled:
                fixed = [*tuning, *latent.density.constants]
                flat = [t.contiguous() for t in leaves(state)]
                for noise in noises:
                    report, *flat = compiled(*noise, *flat, *fixed)
                    points.append(Point(*flat[:3]))
                    reports.append(report)
                state = refill(state, flat)
            else:
                for noise in noises:
                    state, fields = kernel.tick(state, latent.density, tuning, noise)
                    points.append(state.point)
                    reports.append(torch.stack(fields, -1))
        self.evaluations += ticks * len(state.point.position)
        self.ticks[kernel, latent.density.key] += ticks
        return state, Block(points, Report(*torch.stack(reports).unbind(-1)))

    def _compiled(
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: LatentDensity, noise: Noise, expected: int
    ) -> Callable[..., Sequence[Tensor]] | None:
        key = kernel, latent.density.key
        if key in self.compiled or not self.compile or latent.density.key is None:
            return self.compiled.get(key)
        if self.compile == "auto":
            # Counts alone decide, never a clock or a cache, so that a seed fixes the draws. A graph that
            # has already run for long is likely to run as long again.
            cost = _LATER_COMPILATION if self.compiled else _FIRST_COMPILATION
            if max(expected, self.ticks[key]) * tick_work(latent) < cost:
                return None
        try:
            self.compiled[key] = compiled_tick(kernel, latent.density, state, tuning, noise)
        except Exception as cause:
            self.compile = False
            reason = str(cause).strip().partition("\n")[0]
            warnings.warn(
                f"Running uncompiled, as compilation failed: {reason}", PerformanceWarning, stacklevel=2
            )
        return self.compiled.get(key)
