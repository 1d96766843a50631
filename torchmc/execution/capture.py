"""CUDA graphs, which launch all the kernels of a tick or a training step with one call."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchmc.model.density import PerformanceWarning, agree

Outcome = TypeVar("Outcome")

_REHEARSALS = 2


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def replayable(job: Callable[[], Outcome], device: torch.device) -> Callable[[], Outcome]:
    """Run `job` a few times and capture it. A replay repeats its kernels on the same memory."""
    with torch.cuda.device(device):
        stream, strictness = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode")
                for _ in range(_REHEARSALS):
                    job()
                    # A capture that fails halfway can spoil the device's state, so a rehearsal fails first.
                    torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode(strictness)
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outcome = job()

    def replay() -> Outcome:
        graph.replay()
        return outcome

    return replay


def warn_of_failure(doing: str, cause: Exception) -> None:
    reason = str(cause).strip().partition("\n")[0]
    warnings.warn(f"Running {doing} failed: {reason}", PerformanceWarning, stacklevel=3)


class CapturedTick:
    """A `tick(normal, uniform, *rest)` that overwrites the first `written` of `rest` and returns a row.

    Raises if it cannot be captured, or if its replay gives other values.
    """

    def __init__(
        self, tick: Callable[..., Sequence[Tensor]], noise: Sequence[Tensor], rest: list[Tensor], written: int
    ) -> None:
        self._noise, self._rest = ([t.clone() for t in tensors] for tensors in (noise, rest))
        self._written = written
        self._replay = replayable(lambda: tick(*self._noise, *self._rest)[0], noise[0].device)
        replayed, direct = ([t.clone() for t in rest[:written]] + rest[written:] for _ in range(2))
        rows = self.run([noise], replayed), tick(*noise, *direct)
        if not agree([*rows[0], *replayed[:written]], [*rows[1], *direct[:written]]):
            raise RuntimeError("the replayed tick gives other values than the plain one")

    def run(self, noises: Sequence[Sequence[Tensor]], rest: list[Tensor]) -> list[Tensor]:
        """As calling the tick with each noise in turn."""
        torch._foreach_copy_(self._rest, rest)
        rows = []
        for noise in noises:
            torch._foreach_copy_(self._noise, list(noise))
            rows.append(self._replay().clone())
        torch._foreach_copy_(rest[: self._written], self._rest[: self._written])
        return rows
