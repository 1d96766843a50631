"""Runs blocks of ticks. It owns the random stream, the gradient count and the choice to compile."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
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
        size = max(chains or len(position), int(_BLOCK_ELEMENTS / (1 + self.density.elements)))
        return self.density.in_chunks(size)(position)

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
        self._ticks[f"{kernel} {latent.density.key}"] += ticks
        return state, Block(Point(*map(torch.stack, zip(*points, strict=True))), torch.stack(reports))

    def _compiled(
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: LatentDensity, noise: Noise, expected: int
    ) -> Callable[..., Sequence[Tensor]] | None:
        name = f"{kernel} {latent.density.key}"
        if not self.compile or latent.density.key is None:
            return None
        if self.compile == "auto" and name not in self._promoted:
            # Counts alone decide, never a clock or a cache, so that a seed fixes the draws. A graph that
            # has already run for long is likely to run as long again.
            cost = _LATER_COMPILATION if self._promoted else _FIRST_COMPILATION
            if max(expected, self._ticks[name]) * tick_work(latent) < cost:
                return None
        try:
            self._promoted.add(name)
            return compiled_tick(kernel, latent.density, state, tuning, noise)
        except Exception as cause:
            self.compile = False
            reason = str(cause).strip().partition("\n")[0]
            warnings.warn(
                f"Running uncompiled, as compilation failed: {reason}", PerformanceWarning, stacklevel=2
            )
        return None
