"""Chooses the fastest way to evaluate a model for many chains that is faithful to it."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from torchmc.model.agreement import same_density
from torchmc.model.control_flow import catches_failures, discards_terms
from torchmc.model.density import Density, Model, PerformanceWarning, vmapped, warn_of_failure
from torchmc.model.guard import Guard
from torchmc.model.masking import Masking
from torchmc.model.recording import Recording
from torchmc.model.tracing import Untraceable, record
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


@dataclass(frozen=True, eq=False)
class Route:
    """`recorded` is the model's recording, batched by `lowering`. With none, it is called as written."""

    model: Model
    lowering: Callable[[Recording], Density] = vmapped
    care: Care = field(default_factory=Care)
    recorded: Density | None = None

    def chosen(self, check: Point) -> Route:
        """The fastest route for this model. `check` holds a few directly evaluated points."""
        model, position = self.model, check.position[0]
        care = Care(catches_failures(model, position), discards_terms(model, position))
        return replace(self, care=care)._tried(check)

    @property
    def density(self) -> Density:
        model, recorded = self.model, self.recorded
        if recorded is None:
            return Density(without_walls(model.all_at_once if model.batched else model.one_by_one))
        if self.care.catches:
            return Density(without_walls(partial(_handling_failures, model, recorded)))
        return replace(recorded, function=without_walls(recorded.function))

    def renewed(self, model: Model, positions: Tensor) -> Route:
        """For the model as it is now. Only a graph unlike the present one needs checking again."""
        route = replace(self, model=model)
        if self.recorded is None:
            return route
        with contextlib.suppress(Untraceable):
            if (recorded := route._record(positions[0])).key == self.recorded.key:
                return replace(route, recorded=recorded)
        return route.chosen(Point(positions, *model.one_by_one(positions)))

    def reviewed(self, positions: Tensor) -> Route:
        """This route if it holds at and around `positions` `[n, d]`, or else one that does."""
        if self.recorded is None:
            return self
        few, centre = positions[:DIRECT_POINTS], positions.mean(0)
        check = Point(few, *self.model.one_by_one(few))
        around = positions, centre + _WIDENING * (positions - centre)
        if not self.care.drops_nan and any(lacks_gradient(*self.recorded(part)[1:]).any() for part in around):
            return self.dropping_nan(check)
        return self if same_density(self.density(few), check) else self._tried(check)

    def dropping_nan(self, check: Point) -> Route:
        if self.recorded is None or self.care.drops_nan:
            return self
        return replace(self, care=self.care._replace(drops_nan=True))._tried(check)

    def _record(self, position: Tensor) -> Density:
        return self.lowering(record(partial(self.care.evaluate, self.model), [position]))

    def _tried(self, check: Point) -> Route:
        """A recorded route if it reproduces `check`, or else the slow one."""
        recorded = None
        try:
            recorded = self._record(check.position[0])
            route, found = replace(self, recorded=recorded), recorded(check.position)
            if not self.care.drops_nan and lacks_gradient(*found[1:]).any():
                return route.dropping_nan(check)
            if not same_density(route.density(check.position) if self.care.catches else found, check):
                raise Untraceable("its recording gives other values than it does")
        except PerformanceWarning:
            raise
        except Exception as cause:
            if recorded and recorded.looped:
                warn_of_failure("loops unrolled, as their compilation", cause)
                return replace(self, lowering=vmapped)._tried(check)
            # The function has already run as written, so this is no error of the user's.
            if not self.model.batched:
                warnings.warn(
                    f"log_prob is evaluated one chain at a time, which is slow, because {cause}. Use "
                    "torch.where in place of Python branches, or batch it yourself and pass batched=True.",
                    PerformanceWarning,
                    stacklevel=2,
                )
            return replace(self, recorded=None)
        return route


def _handling_failures(model: Model, recorded: Density, positions: Tensor) -> tuple[Tensor, Tensor]:
    values, gradients = (t.clone() for t in recorded(positions)[1:])
    failed = ~values.isfinite()
    values[failed], gradients[failed] = model.one_by_one(positions[failed])
    return values, gradients
