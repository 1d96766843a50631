"""Runs blocks of ticks. It owns the random stream, the gradient count and the choice to compile."""

import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmc.execution import capture, cost, xla
from torchmc.execution.ranks import ALONE, Ranks
from torchmc.execution.ticks import (
    InPlace,
    Inputs,
    Runner,
    compiled_tick,
    eagerly,
    in_place,
    in_place_tick,
    transcribed,
)
from torchmc.execution.xla_ticks import xla_ticks
from torchmc.kernels import Kernel, Noise, Report, Tuning
from torchmc.model.agreement import same_density
from torchmc.model.cache import Cache
from torchmc.model.density import Density, warn_of_failure
from torchmc.trees import each
from torchmc_flows import Point

_TRANSCRIBED_TICKS = 32
_CAPTURED_TICKS = 6
_COMPILED_GAIN = 4
_KEPT_CAPTURES = 4  # Each holds a tick's memory.

_LONGEST_BLOCK = 256
_BLOCK_ELEMENTS = 2**19  # A block stays in the cache, and its memory is reused.
_BATCH_ELEMENTS = 2**23


class Block(NamedTuple):
    """Each tick's latest draws `[tick, chain, ...]`, and its reports `[tick, chain, field]`."""

    points: Point
    reports: Tensor

    @property
    def report(self) -> Report:
        return Report(*self.reports.unbind(-1))


class _Errand(NamedTuple):
    position: Tensor
    chunk_size: int


class Engine:
    """`evaluations` counts those of all ranks."""

    def __init__(
        self,
        density: Density,
        generator: torch.Generator,
        compile: bool | Literal["auto"],
        ranks: Ranks = ALONE,
    ) -> None:
        self.ranks, self._helpers = ranks, ALONE
        self.density = density
        self.generator = generator
        self.compile, self.captures = compile, bool(compile)
        self._captures: Cache[capture.CapturedTick] = Cache(_KEPT_CAPTURES)
        self.evaluations = 0
        self.minibatch: Callable[[], Density] | None = None
        # glibc keeps freed memory only up to twice the largest block that it has freed. Until it has seen
        # a large one, every temporary is faulted in anew, which can take longer than computing it.
        torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
        # By graph: the ticks run, and whether they are now compiled.
        self._ticks: Counter[str] = Counter()
        self._promoted: set[str] = set()

    @property
    def ticks(self) -> int:
        """Those so far, where a compiled one counts for its share of an eager one's time."""
        return sum(
            ticks // (_COMPILED_GAIN if name in self._promoted else 1) for name, ticks in self._ticks.items()
        )

    def state(self) -> dict[str, Any]:
        """What decides the coming draws, since compiled ticks round differently."""
        counts = {
            "evaluations": self.evaluations,
            "ticks": dict(self._ticks),
            "promoted": sorted(self._promoted),
        }
        return counts | {"generator": self.generator.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["generator"].cpu()
        if len(saved) == len(self.generator.get_state()):
            self.generator.set_state(saved)
        else:  # Another kind of device has another kind of generator.
            self.generator.manual_seed(zlib.crc32(saved.numpy().tobytes()))
        self.evaluations = state["evaluations"]
        self._ticks, self._promoted = Counter(state["ticks"]), set(state["promoted"])

    def require_one_model(self, check: Point, evaluations: int, *settings: Any) -> None:
        """Begin the count with the checks so far, and refuse ranks that differ in density or settings."""
        self.evaluations = self.ranks.agreed(evaluations + len(check.position)) * self.ranks.size
        if self.ranks.size > 1:
            self.ranks.require_alike((check.position.shape, check.position.dtype, *settings))
            first = self.ranks.agreed(check)
            self.ranks.require_alike((), same_density(self.density(first.position), first))

    def led[Value](self, job: Callable[[], Value]) -> Value:
        """The outcome of `job` on every rank, so that rounding cannot set the ranks on different courses.

        The first rank runs it as if alone, and the others take their shares of what it `evaluate`s.
        """
        ranks = self.ranks
        if ranks.size == 1:
            return job()
        message: Any = None
        if ranks.rank == 0:
            self.ranks, self._helpers = ALONE, ranks
            try:
                message = job(), self.evaluations
            finally:
                self.ranks, self._helpers = ranks, ALONE
        while isinstance(message := ranks.agreed(message), _Errand):
            self._in_shares(ranks, *message)
        outcome, self.evaluations = message
        return outcome

    def evaluate(self, position: Tensor, chains: int = 0) -> Point:
        """A large model is given no more positions at a time than there are `chains`."""
        self.evaluations += len(position) * self.ranks.size
        errand = _Errand(position, self.batch_size(position, chains or len(position)))
        return self._in_shares(self._helpers, *self._helpers.agreed(errand))

    def batch_size(self, like: Tensor, least: int) -> int:
        return max(least, int(_BATCH_ELEMENTS * cost.speed(like) ** 0.5 / (1 + self.density.elements)))

    def _in_shares(self, ranks: Ranks, position: Tensor, size: int) -> Any:
        density, count, found = self.density.in_chunks(size), len(position), None
        if ranks.size > 1:
            rows = torch.arange(-(-count // ranks.size) * ranks.size, device=position.device) % count
            with suppress(Exception):
                found = density(position[ranks.own(rows)])[1:]
            if not ranks.any(found is None) and found:
                return Point(position, *(t[:count] for t in ranks.gathered(found)))
        # If a share failed, the first rank meets the error itself, where its caller may be ready for it.
        return None if ranks.rank else density(position)

    def normal(self, *shape: int, like: Tensor) -> Tensor:
        # Single precision is several times faster to draw, and noise needs no more.
        source = {"generator": self.generator, "device": like.device, "dtype": torch.float32}
        return torch.randn(torch.Size(shape).numel(), **source).to(like.dtype).view(shape)  # type: ignore[call-overload]

    def uniform(self, *shape: int, like: Tensor) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=like.dtype, device=like.device)

    def noise(self, kernel: Kernel, position: Tensor, ticks: int) -> Noise:
        normals, uniforms = kernel.noise_sizes(position.shape[1])
        uniform = self.uniform(ticks, uniforms, len(position), like=position)
        return Noise(self.normal(ticks, len(position), normals, like=position), uniform)

    @staticmethod
    def longest_block(kernel: Kernel, position: Tensor) -> int:
        numbers = len(position) * max(position.shape[1], *kernel.noise_sizes(position.shape[1]))
        return max(1, min(_LONGEST_BLOCK, _BLOCK_ELEMENTS * cost.speed(position) // numbers))

    def run(
        self, kernel: Kernel, state: Any, tuning: Tuning, latent: Density, ticks: int, expected: int = 0
    ) -> tuple[Any, Block]:
        """Run `ticks` ticks, out of `expected` that this kernel and geometry still have to run."""
        noises = self.noise(kernel, state.point.position, ticks)
        inputs, name = Inputs(state, tuning, latent.constants), f"{kernel} {latent.key}"
        # Counts alone decide, never a clock or a cache, so that a seed fixes the draws. A graph that has
        # already run for long is likely to run as long again.
        runner = self._runner(
            kernel, latent, each(lambda t: t[0], noises), inputs, max(expected, self._ticks[name])
        )
        with torch.inference_mode():
            state, rows = runner(inputs, noises)
        count, width = state.point.position.shape
        self.evaluations += ticks * count * self.ranks.size * kernel.gradients(width)
        self._ticks[name] += ticks
        position, gradient, scalars = rows.tensor_split([width, 2 * width], -1)
        return state, Block(Point(position, scalars[..., 0], gradient), scalars[..., 1:])

    def _runner(self, kernel: Kernel, latent: Density, noise: Noise, inputs: Inputs, ticks: int) -> Runner:
        """The fastest way that pays for itself over so many `ticks`."""
        plain, job = partial(eagerly, kernel, latent), (kernel, latent, noise, inputs)
        if latent.key is None or not kernel.compiles:
            return plain
        position, name = inputs.state.point.position, f"{kernel} {latent.key}"

        def pays(compiler: tuple[int, int]) -> bool:
            if self.compile != "auto" or name in self._promoted:
                return bool(self.compile)
            return cost.compiling_pays(latent, position, ticks, compiler, started=bool(self._promoted))

        compiled = None
        try:
            with_xla = position.device.type == "cpu" and xla.installed()
            if with_xla and pays(cost.XLA) and (runner := xla_ticks(*job)):
                self._promoted.add(name)
                return runner
            if not latent.looped and pays(cost.INDUCTOR):
                self._promoted.add(name)
                compiled = compiled_tick(*job)
        except Exception as cause:
            self.compile = False
            warn_of_failure("uncompiled, as compilation", cause)
        capturing = self.captures and capture.available(position.device) and ticks >= _CAPTURED_TICKS
        if capturing and (captured := self._captured(*job, compiled)):
            return captured
        if compiled:
            return partial(in_place, compiled)
        if ticks >= _TRANSCRIBED_TICKS and cost.spared_by_numpy(latent, position):
            with torch.inference_mode(False), torch.no_grad():
                return transcribed(*job) or plain
        return plain

    def _captured(
        self, kernel: Kernel, latent: Density, noise: Noise, inputs: Inputs, compiled: InPlace | None
    ) -> Runner | None:
        def build() -> capture.CapturedTick:
            tick = compiled or in_place_tick(kernel, latent, noise, inputs)
            return capture.CapturedTick(tick, noise, inputs)

        try:
            # A capture in inference mode would leave CUDA's generator with tensors that no later one can use.
            with torch.inference_mode(False), torch.no_grad():
                return self._captures.get(
                    (kernel, latent.key, inputs.tuning.step.shape, bool(compiled)), build
                )
        except RuntimeError as cause:
            self.captures = False
            warn_of_failure("without CUDA graphs, as capture", cause)
        return None
