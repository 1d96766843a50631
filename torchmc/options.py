"""Checks on options, made before any work."""

import difflib
import math
import numbers
from typing import Any

from torch import nn

from torchmc.kernels import GHMC, WALNUTS, Kernel

_KERNELS = {"auto": None, "ghmc": GHMC(), "walnuts": WALNUTS()}


def count(name: str, value: Any, least: int = 1) -> int | None:
    """A whole number of at least `least`, however it was written (4000, 4e3, a NumPy integer), or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return math.floor(value)


def switch(name: str, value: Any, *others: str) -> Any:
    """True, False or one of `others`."""
    if not isinstance(value, bool) and not (isinstance(value, str) and value in others):
        raise ValueError(f"{name} must be one of {[True, False, *others]}; got {value!r}.")
    return value


def kernel(value: Any) -> Kernel | None:
    if isinstance(value, Kernel):
        return value
    if isinstance(value, str) and value.lower() in _KERNELS:
        return _KERNELS[value.lower()]
    close = difflib.get_close_matches(str(value).lower(), _KERNELS, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"kernel must be one of {list(_KERNELS)} or a kernel object; got {value!r}.{hint}")


def flow(value: Any) -> Any:
    return value if isinstance(value, nn.Module) else switch("flow", value, "auto")
