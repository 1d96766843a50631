"""Chooses the fastest way to evaluate a model for many chains that is faithful to it."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.model.agreement import same_density
from torchmc.model.control_flow import catches_failures, discards_terms
from torchmc.model.density import Density, Model, PerformanceWarning, over_chains
from torchmc.model.guard import Guard
from torchmc.model.masking import Masking
from torchmc.model.tracing import Recording, Untraceable, record
from torchmc_flows import Point

DIRECT_POINTS = 4
_WIDENING = 4.0


class Care(NamedTuple):
    """What a model's recording must allow for. Each costs time, so only models that need it get it."""

    catches: bool = False  # It handles failures itself, so a chain that meets one is evaluated directly.
    masks: bool = False  # It may discard a term that has failed a check.
    drops_nan: bool = False  # Autograd gives NaN where its value is finite.

    def evaluate(self, model: Model, position: Tensor) -> tuple[Tensor, Tensor]:
        guard = Masking() if self.masks and not self.catches else Guard()
        return model.guarded(position, guard, self.drops_nan)


def without_walls(function: Callable[..., Sequence[Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A kernel stays exact under any finite gradient, but would never enter where there is none."""

    def evaluate(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = function(*tensors)
        return value, gradient.nan_to_num(0, 0, 0)

    return evaluate


def lacks_gradient(value: Tensor, gradient: Tensor) -> Tensor:
    """Marks the coordinates `[d]` that have no finite gradient at some point where the value is finite."""
    return (value.isfinite()[:, None] & ~gradient.isfinite()).any(0)


class Route(NamedTuple):
    """With no `recording`, the model is called as it is written."""

    model: Model
    care: Care = Care()
    recording: Recording | None = None

    @classmethod
    def chosen(cls, model: Model, check: Point) -> Route:
        """`check` holds a few directly evaluated points."""
        position = check.position[0]
        care = Care(catches_failures(model, position), discards_terms(model, position))
        return cls._tried(model, care, check)

    @property
    def density(self) -> Density:
        model, recording = self.model, self.recording
        if recording is None:
            return Density(without_walls(model.all_at_once if model.batched else model.one_by_one))
        if self.care.catches:
            return Density(without_walls(self._handling_failures))
        return Density.of(recording, without_walls(over_chains(recording)))

    def renewed(self, model: Model, positions: Tensor) -> Route:
        """For the model as it is now. Only a graph unlike the present one needs checking again."""
        if self.recording is None:
            return Route(model)
        with contextlib.suppress(Untraceable):
            route = self._recorded(model, self.care, positions[0])
            if route.recording and route.recording.key == self.recording.key:
                return route
        return self.chosen(model, Point(positions, *model.one_by_one(positions)))

    def reviewed(self, positions: Tensor) -> Route:
        """This route if it holds at and around `positions` `[n, d]`, or else one that does."""
        if self.recording is None:
            return self
        few, centre = positions[:DIRECT_POINTS], positions.mean(0)
        check = Point(few, *self.model.one_by_one(few))
        probes = torch.cat([few, positions, centre + _WIDENING * (positions - centre)])
        if not self.care.drops_nan and any(
            lacks_gradient(*self._raw(part)).any() for part in probes.split(len(positions))
        ):
            return self.dropping_nan(check)
        return self if same_density(self.density(few), check) else self._tried(self.model, self.care, check)

    def dropping_nan(self, check: Point) -> Route:
        if self.recording is None or self.care.drops_nan:
            return self
        return self._tried(self.model, self.care._replace(drops_nan=True), check)

    def _raw(self, positions: Tensor) -> tuple[Tensor, ...]:
        assert self.recording
        return over_chains(self.recording)(positions, *self.recording.constants)

    def _handling_failures(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = (t.clone() for t in self._raw(positions))
        failed = ~values.isfinite()
        values[failed], gradients[failed] = self.model.one_by_one(positions[failed])
        return values, gradients

    @classmethod
    def _recorded(cls, model: Model, care: Care, position: Tensor) -> Route:
        return cls(model, care, record(lambda flat: care.evaluate(model, flat), [position]))

    @classmethod
    def _tried(cls, model: Model, care: Care, check: Point) -> Route:
        """A recorded route if it reproduces `check`, or else the slow one."""
        try:
            route = cls._recorded(model, care, check.position[0])
            if not care.drops_nan and lacks_gradient(*route._raw(check.position)).any():
                route = cls._recorded(model, care._replace(drops_nan=True), check.position[0])
            if not same_density(route.density(check.position), check):
                raise Untraceable("its recording gives other values than it does")
        except Exception as cause:
            # The function has already run as written, so this is no error of the user's.
            if not model.batched:
                warnings.warn(
                    f"log_prob is evaluated one chain at a time, which is slow, because {cause}. Use "
                    "torch.where in place of Python branches, or batch it yourself and pass batched=True.",
                    PerformanceWarning,
                    stacklevel=2,
                )
            return cls(model)
        return route
