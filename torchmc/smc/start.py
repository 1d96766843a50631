"""The distribution that says where to look for modes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Uniform, constraints

from torchmc.model.layout import LONE_NAME, Layout


def _device(distribution: Distribution) -> torch.device:
    parts = [part for part in vars(distribution).values() if isinstance(part, Tensor | Distribution)]
    if not parts:
        return torch.device("cpu")
    return parts[0].device if isinstance(parts[0], Tensor) else _device(parts[0])


def _support(distribution: Distribution, name: str) -> Any:
    """A uniform's box only says where to look, so it is no constraint."""
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    support: Any = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is not None and support.is_discrete:
        raise ValueError(f"start for {name!r} is discrete, but variables must be continuous.")
    return None if isinstance(distribution, Uniform) or support is constraints.real else support


class Start:
    """One distribution, or a dict of them by variable. Their supports are the default constraints."""

    def __init__(self, given: Any, constraints: Any) -> None:
        self._is_dict = isinstance(given, Mapping)
        self._parts = dict(given) if self._is_dict else {LONE_NAME: given}
        if not self._parts or not all(isinstance(part, Distribution) for part in self._parts.values()):
            raise TypeError(
                "start must be a torch.distributions.Distribution that covers the modes, or a dict of them; "
                f"got {type(given).__name__}."
            )
        self.device = _device(next(iter(self._parts.values())))
        if constraints is None or isinstance(constraints, Mapping):
            supports = {name: _support(part, name) for name, part in self._parts.items()}
            constraints = supports | dict(constraints or {})
        self._constraints = constraints

    def layout_and_draws(self, count: int, seed: int) -> tuple[Layout, Tensor]:
        """The draws are unconstrained, `[count, d]`."""
        devices = [] if self.device.type == "cpu" else [self.device]
        # A distribution can draw only from the global stream, which is put back.
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            torch.default_generator.manual_seed(seed)
            for device in devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            draws = {name: part.sample((count,)) for name, part in self._parts.items()}
        first = {name: values[0] for name, values in draws.items()}
        layout = Layout(first if self._is_dict else first[LONE_NAME], self._constraints)
        return layout, layout.unconstrain(layout.structured(draws))
