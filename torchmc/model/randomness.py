"""Notices when a user's function draws random numbers."""

import random
import sys
import threading
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
import torch

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_MONITOR_LOCK = threading.RLock()


def global_streams(device: torch.device) -> list[Any]:
    """A value that changes whenever a global generator of torch, NumPy or Python is used."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy_state: Any = np.random.get_state()
    return [
        *(t.numpy().tobytes() for t in states),
        numpy_state[1].tobytes(),
        numpy_state[2],
        random.getstate(),
    ]


def watching_generators[Outcome](job: Callable[[], Outcome]) -> tuple[Outcome, bool]:
    """The outcome of `job`, and whether it called any generator of NumPy or Python, global or not."""
    monitoring, thread, drew = sys.monitoring, threading.get_ident(), False

    def on_call(code: Any, offset: int, function: Any, first: Any) -> None:
        nonlocal drew
        owner = function.__self__ if type(function) in (MethodType, BuiltinMethodType) else first
        drew |= issubclass(type(owner), _GENERATORS) and threading.get_ident() == thread

    with _MONITOR_LOCK:
        tool = next(tool for tool in (3, 4, 5, 2, 1, 0) if monitoring.get_tool(tool) is None)
        monitoring.use_tool_id(tool, "torchmc")
        try:
            monitoring.register_callback(tool, monitoring.events.CALL, on_call)
            monitoring.set_events(tool, monitoring.events.CALL)
            return job(), drew
        finally:
            monitoring.set_events(tool, 0)
            monitoring.free_tool_id(tool)
