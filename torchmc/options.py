"""Checks on options, made before any work."""

import difflib
import math
import numbers
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchmc.diagnostics.monitor import FEWEST_DRAWS
from torchmc.kernels import GHMC, WALNUTS, Kernel

_DEFAULT_ESS = 1000
_LEAST_ESS = 400  # With a fixed number of draws, fewer effective ones cannot support R-hat.
_GRADIENTS_PER_DRAW = 5000
_MOST_TICKS = 10**10  # The fastest tick takes about ten microseconds.
_KERNELS = {"auto": None, "ghmc": GHMC(), "walnuts": WALNUTS()}


def count(name: str, value: Any, least: int = 1) -> int | None:
    """A whole number of at least `least`, however it was written (4000, 4e3, a NumPy integer), or None."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor | np.ndarray) and not value.shape:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(math.floor(value))  # noqa: RUF046


def ticks(name: str, value: Any, least: int, repeats: int = 1) -> int | None:
    """A `count` of ticks that is run `repeats` times, and that a run could live to finish."""
    if (number := count(name, value, least)) and number * repeats > _MOST_TICKS:
        raise ValueError(
            f"{name}={number:,} asks for {number * repeats:.0e} ticks, which would take days or years."
        )
    return number


def seed(value: Any) -> int | None:
    number = count("seed", value, least=-(2**63))
    return number and number % 2**64


class Setup(NamedTuple):
    """The set-up options of `Sampler`, checked."""

    log_prob: Callable[..., Any]
    init: Any
    constraints: Any
    args: tuple[Any, ...]
    batched: bool
    with_gradient: bool
    starts: Any
    tune: int | None
    chains: int | None
    chunk_size: int | None
    kernel: Kernel | None
    flow: Any
    minibatch: Callable[[], Any] | None
    adapt: bool
    compile: Any
    group: Any
    seed: int | None


class Request(NamedTuple):
    """Exactly `draws` draws a chain, or else until `ess`; either way within `budget` gradients.

    The variables in `keep` are stored on `device`, one transition in `thin`. None leaves each to us.
    """

    ess: int
    draws: int | None
    budget: float
    thin: int | None
    keep: list[str] | None
    device: torch.device | None


def request(
    chains: int, ess: Any, draws: Any, max_gradients: Any, thin: Any, keep: Any, store_on: Any
) -> Request:
    draws = count("draws", draws)
    thin = ticks("thin", thin, 1, draws or FEWEST_DRAWS)
    ess = count("ess", ess) or (_LEAST_ESS if draws else _DEFAULT_ESS)
    wanted = max(ess, _DEFAULT_ESS, 50 * chains, (draws or 0) * chains)
    budget = count("max_gradients", max_gradients) or (_GRADIENTS_PER_DRAW + 10 * (thin or 0)) * wanted
    return Request(ess, draws, budget, thin, names("keep", keep), device("store_on", store_on))


def names(name: str, value: Any) -> list[str] | None:
    if value is None:
        return None
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not entries or not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"{name} must be a variable's name or a list of names; got {value!r}.")
    return sorted(set(entries))


def device(name: str, value: Any) -> torch.device | None:
    try:
        return None if value is None else torch.empty(0, device=value).device
    except RuntimeError, TypeError, AssertionError, ImportError:
        raise ValueError(f"{name} must be a device of this machine, such as 'cpu'; got {value!r}.") from None


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or (file := Path(value).expanduser()).is_dir():
        raise ValueError(f"{name} must be the path of a file; got {value!r}.")
    return file


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be a number of seconds; got {value!r}.")
    return float(value)


def switch(name: str, value: Any, *others: str) -> Any:
    """True, False or one of `others`."""
    value = bool(value) if isinstance(value, np.bool_) else value
    if not isinstance(value, bool) and not (isinstance(value, str) and value in others):
        raise ValueError(f"{name} must be one of {[True, False, *others]}; got {value!r}.")
    return value


def log_prob(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"log_prob must be a function or nn.Module; got {type(value).__name__}.")
    return value


def kernel(value: Any) -> Kernel | None:
    if isinstance(value, Kernel):
        return value
    if isinstance(value, str) and value.lower() in _KERNELS:
        return _KERNELS[value.lower()]
    close = difflib.get_close_matches(str(value).lower(), _KERNELS, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"kernel must be one of {list(_KERNELS)} or a kernel object; got {value!r}.{hint}")


def group(value: Any) -> Any:
    """A weak reference. A group that outlives `destroy_process_group` can abort the process as it exits."""
    if value is not None and not isinstance(value, torch.distributed.ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank is in, such as torch.distributed.group.WORLD; "
            f"got {value!r}."
        )
    return None if value is None else weakref.ref(value)


def flow(value: Any) -> Any:
    return value if isinstance(value, nn.Module) else switch("flow", value, "auto")


def arguments(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def minibatch(value: Any, flow: Any) -> Callable[[], Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"minibatch must be a function that returns args; got {type(value).__name__}.")
    if value is not None and flow is False:
        raise ValueError("minibatch serves only to fit a flow, but flow is False.")
    return value
