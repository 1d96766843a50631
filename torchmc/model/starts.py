"""Finds each chain a finite start, or says why there is none."""

import contextlib

import torch
from torch import Tensor

from torchmc.model.density import Model, Unsampleable
from torchmc.model.guard import Guard
from torchmc.model.layout import Layout
from torchmc.model.tracing import Untraceable, sources
from torchmc.torch_private import tree_leaves
from torchmc_flows import Point, Target

_SPREAD = 2.0
_RETRIES = 30


def is_finite(point: Point) -> Tensor:
    return point.log_density.isfinite() & point.gradient.isfinite().all(-1)


def jitter(origin: Tensor, count: int, attempt: int, generator: torch.Generator) -> Tensor:
    """Points around `origin`, nearer on later attempts; the first few vary instead of shrinking."""
    noise = torch.rand(count, len(origin), generator=generator, dtype=origin.dtype, device=origin.device)
    return origin + _SPREAD * 0.4 ** max(0, attempt - 3) * (2 * noise - 1)


def disperse(model: Model, density: Target, count: int, generator: torch.Generator) -> Point:
    """Finite points around `init`."""
    origin = model.layout.origin
    point = Point(*(t.clone() for t in density(jitter(origin, count, 0, generator))))
    for attempt in range(1, _RETRIES):
        failed = (~is_finite(point)).nonzero().flatten()
        if not len(failed):
            return point
        for old, new in zip(point, density(jitter(origin, len(failed), attempt, generator)), strict=True):
            old[failed] = new
    # Some models are finite only very near their init.
    if is_finite(exact := density(origin.repeat(count, 1))).all():
        return exact
    raise Unsampleable(_explain_failure(model, origin, "No finite start was found around init"))


def given(model: Model, density: Target, positions: Tensor) -> Point:
    """The user's own starts."""
    point = density(positions)
    for chain in (~is_finite(point)).nonzero().flatten().tolist():
        raise Unsampleable(
            _explain_failure(model, positions[chain], f"The start of chain {chain} is not finite")
        )
    return point


def first_finite(model: Model, candidates: Tensor) -> Tensor:
    """A few of the rows at which the density is finite."""
    for rows in candidates.split(3):
        if (finite := is_finite(Point(rows, *model.one_by_one(rows)))).any():
            return rows[finite]
    raise Unsampleable(_explain_failure(model, candidates[0], "No draw from start is finite"))


def _explain_failure(model: Model, start: Tensor, problem: str) -> str:
    layout = model.layout
    value, gradient = model.value_and_gradient(start)
    if value.isfinite():
        names = layout.variables_at(~gradient.isfinite())
        return f"{problem}: the gradient of log_prob is not finite for {_quoted(names, layout)}."
    if (shape := _nan_in_data(model, start)) is not None:
        return (
            f"{problem}: the data that log_prob reads hold NaN, in a tensor of shape {shape}. Drop those "
            "entries, or leave their terms out with torch.where."
        )
    advice = f"Check the starting value and constraint of {_quoted(_suspects(model, start), layout)}."
    try:
        return f"{problem}: log_prob is {float(model.value(start))} there. {advice}"
    except (ValueError, torch.linalg.LinAlgError) as error:
        return f"{problem}. {advice} There, log_prob raised: {error}"


def _nan_in_data(model: Model, start: Tensor) -> tuple[int, ...] | None:
    """The shape of an argument, or of any other tensor that the density reads, with a NaN in it."""

    def evaluate(flat: Tensor) -> None:
        with Guard():
            model.value(flat)

    data = [torch.as_tensor(part) for part in tree_leaves(model.args) if isinstance(part, Tensor | float)]
    with contextlib.suppress(Untraceable):
        data += [t for t in sources(evaluate, [start.clone()])[1] if t.dim()]
    return next((tuple(t.shape) for t in data if t.isnan().any()), None)


def _suspects(model: Model, start: Tensor) -> list[str]:
    """The variables that make the density finite when they alone are moved."""
    suspects = []
    for variable in model.layout.variables:
        trials = start.repeat(3, 1)
        trials[:, variable.span] = trials.new_tensor([[0.0], [0.5], [2.0]])
        if model.one_by_one(trials)[0].isfinite().any():
            suspects.append(variable.name)
    return suspects


def _quoted(names: list[str], layout: Layout) -> str:
    return ", ".join(map(repr, names or [variable.name for variable in layout.variables]))
