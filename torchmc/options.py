"""Checks on options, made before any work."""

import difflib
import math
import numbers
from typing import Any, NamedTuple

from torch import nn

from torchmc.kernels import GHMC, WALNUTS, Kernel

_DEFAULT_ESS = 1000
_LEAST_ESS = 400  # With a fixed number of draws, fewer effective ones cannot support R-hat.
_GRADIENTS_PER_DRAW = 5000
_KERNELS = {"auto": None, "ghmc": GHMC(), "walnuts": WALNUTS()}


def count(name: str, value: Any, least: int = 1) -> int | None:
    """A whole number of at least `least`, however it was written (4000, 4e3, a NumPy integer), or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(math.floor(value))  # noqa: RUF046


class Request(NamedTuple):
    """Exactly `draws` draws a chain, or else until `ess`; either way within `budget` gradients."""

    ess: int
    draws: int | None
    budget: float


def request(ess: Any = None, draws: Any = None, max_gradients: Any = None, chains: int = 1) -> Request:
    draws = count("draws", draws)
    ess = count("ess", ess) or (_LEAST_ESS if draws else _DEFAULT_ESS)
    wanted = max(ess, _DEFAULT_ESS, 50 * chains, (draws or 0) * chains)
    return Request(ess, draws, count("max_gradients", max_gradients) or _GRADIENTS_PER_DRAW * wanted)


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
