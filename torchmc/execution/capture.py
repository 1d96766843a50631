"""CUDA graphs, which launch all the kernels of a tick or a training step with one call."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.ticks import InPlace, Inputs, in_place, once, owned, ticks_of
from torchmc.kernels import Noise
from torchmc.model.agreement import agree
from torchmc.trees import each, leaves

_REHEARSALS = 2


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def replayable[Outcome](job: Callable[[], Outcome], device: torch.device) -> Callable[[], Outcome]:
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
        # The default stream for captures is shared, and belongs to whichever GPU captured first.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outcome = job()

    def replay() -> Outcome:
        graph.replay()
        return outcome

    return replay


class CapturedTick:
    """A `Runner` that replays `tick`. Raises if it cannot be captured, or if a replay gives other values."""

    def __init__(self, tick: InPlace, noise: Noise, inputs: Inputs) -> None:
        self._noise, self._inputs = each(owned, (noise, inputs))
        tensors = leaves((self._noise, self._inputs))
        self._replay = replayable(lambda: tick(*tensors)[0], noise.normal.device)
        outcomes = self(inputs, once(noise)), in_place(tick, each(owned, inputs), once(each(owned, noise)))
        if not agree(*([rows[0], *leaves(state)] for state, rows in outcomes)):
            raise RuntimeError("the replayed tick gives other values than the plain one")

    def __call__(self, inputs: Inputs, noises: Noise) -> tuple[Any, Tensor]:
        torch.foreach.copy_(leaves(self._inputs), leaves(inputs))
        rows = []
        for noise in ticks_of(noises):
            torch.foreach.copy_(list(self._noise), list(noise))
            rows.append(self._replay().clone())
        return each(owned, self._inputs.state), torch.stack(rows)
