"""Checks that a model can be sampled, and finds each chain a finite start."""

import torch
from torch import Tensor

from torchmc.model.density import Density, Model, agree
from torchmc.model.layout import Layout
from torchmc_flows import Point

_SPREAD = 2.0
_RETRIES = 30
_CHECKED_POINTS = 3


def is_finite(point: Point) -> Tensor:
    return point.log_density.isfinite() & point.gradient.isfinite().all(-1)


def _jitter(origin: Tensor, count: int, attempt: int, generator: torch.Generator) -> Tensor:
    """Points around `origin`, nearer on later attempts; the first few vary instead of shrinking."""
    noise = torch.rand(count, len(origin), generator=generator, dtype=origin.dtype, device=origin.device)
    return origin + _SPREAD * 0.4 ** max(0, attempt - 3) * (2 * noise - 1)


def disperse(model: Model, density: Density, count: int, generator: torch.Generator) -> tuple[Point, int]:
    """Finite points around `init`, and the evaluations that finding them took."""
    origin = model.layout.origin
    point = Point(*(t.clone() for t in density(_jitter(origin, count, 0, generator))))
    evaluations = count
    for attempt in range(1, _RETRIES):
        failed = (~is_finite(point)).nonzero().flatten()
        if not len(failed):
            return point, evaluations
        for old, new in zip(point, density(_jitter(origin, len(failed), attempt, generator)), strict=True):
            old[failed] = new
        evaluations += len(failed)
    raise ValueError(_explain_failure(model))


def _explain_failure(model: Model) -> str:
    layout = model.layout
    problem = "No finite start was found around init"
    value, gradient = model.value_and_gradient(layout.origin)
    if value.isfinite():
        names = layout.variables_at(~gradient.isfinite())
        return f"{problem}: the gradient of log_prob is not finite for {_quoted(names, layout)}."
    advice = f"Check the starting value and constraint of {_quoted(_suspects(model), layout)}."
    try:
        return f"{problem}: log_prob is {float(model.value(layout.origin))} there. {advice}"
    except (ValueError, torch.linalg.LinAlgError) as error:
        return f"{problem}. {advice} At init, log_prob raised: {error}"


def _suspects(model: Model) -> list[str]:
    """The variables that make the density finite when they alone are moved."""
    layout = model.layout
    suspects, start = [], 0
    for variable in layout.variables:
        stop = start + variable.free_shape.numel()
        trials = layout.origin.repeat(3, 1)
        trials[:, start:stop] = trials.new_tensor([[0.0], [0.5], [2.0]])
        if model.one_by_one(trials)[0].isfinite().any():
            suspects.append(variable.name)
        start = stop
    return suspects


def _quoted(names: list[str], layout: Layout) -> str:
    return ", ".join(map(repr, names or [variable.name for variable in layout.variables]))


def examine(model: Model, generator: torch.Generator) -> tuple[Point, int]:
    """Refuse a density that no sampler could follow; return a few directly evaluated points."""
    device = model.layout.origin.device
    module = model.log_prob if isinstance(model.log_prob, torch.nn.Module) else torch.nn.Module()
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # A random density would otherwise advance the global generator before it is refused.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        point, evaluations = disperse(model, Density(model.one_by_one), _CHECKED_POINTS, generator)
        again = model.one_by_one(point.position)[0]
    changed = [buffer.copy_(saved) for buffer, saved in buffers if not torch.equal(buffer, saved)]
    rounding = 16 * torch.finfo(again.dtype).eps
    if changed or not torch.allclose(again, point.log_density, rtol=rounding, atol=rounding):
        raise ValueError(
            "log_prob is random or changes its own state, so it is not one density. Put modules in eval() "
            "mode (dropout, batch norm) and use the whole data set, not minibatches."
        )
    _refuse_detached(model, point)
    if model.batched and not agree(model.value_and_gradient(point.position), point[1:]):
        raise ValueError(
            "With batched=True, log_prob mixes chains: each value must depend on its own row alone."
        )
    return point, evaluations + _CHECKED_POINTS


def _refuse_detached(model: Model, point: Point) -> None:
    """A variable that changes the density but has no gradient was cut off from autograd."""
    layout = model.layout
    with torch.enable_grad():
        leaf = point.position[0].clone().requires_grad_()
        log_det = layout.constrain(leaf)[1]
        own = torch.autograd.grad(log_det, leaf)[0] if isinstance(log_det, Tensor) else torch.zeros_like(leaf)
    attached = layout.variables_at(point.gradient[0] != own)
    start = 0
    for variable in layout.variables:
        stop = start + variable.free_shape.numel()
        if variable.name not in attached:
            pair = point.position[0].repeat(2, 1)
            pair[1, start:stop] = point.position[1, start:stop]
            before, after = model.one_by_one(pair)[0] - layout.constrain(pair)[1]
            if after.isfinite() and not torch.isclose(before, after, rtol=1e-5, atol=1e-5):
                raise ValueError(
                    f"log_prob changes with {variable.name!r} but has no gradient for it. It is detached: "
                    "look for .detach(), .item(), NumPy, torch.no_grad() or torch.tensor() on that variable."
                )
        start = stop
