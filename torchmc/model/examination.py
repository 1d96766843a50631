"""Refuses a density that no sampler could follow."""

import torch
from torch import Tensor

from torchmc.model.agreement import same_density
from torchmc.model.density import Density, Model
from torchmc.model.guard import STATEFUL
from torchmc.model.layout import Layout
from torchmc.model.masking import Masking
from torchmc.model.randomness import global_streams
from torchmc.model.starts import disperse, given
from torchmc_flows import Point, Target

_CHECKED_POINTS = 3
_DIFFERENCE_STEPS = [10.0**-power for power in range(1, 9)]


def examine(model: Model, starts: Tensor | None, generator: torch.Generator) -> tuple[Point, int]:
    """A few directly evaluated points, near `init` or among `starts`, and the evaluations spent."""
    module = model.log_prob if isinstance(model.log_prob, torch.nn.Module) else torch.nn.Module()
    buffers, stream = [(buffer, buffer.clone()) for buffer in module.buffers()], torch.get_rng_state()
    evaluations = 0

    def counted(positions: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal evaluations
        evaluations += len(positions)
        return model.one_by_one(positions)

    direct = Density(counted)
    try:
        if starts is None:
            point = disperse(model, direct, _CHECKED_POINTS, generator)
        else:
            point = given(
                model, direct, starts[torch.arange(_CHECKED_POINTS, device=starts.device) % len(starts)]
            )
        streams, again = global_streams(point.position.device), direct(point.position)
    finally:
        changed = [buffer.copy_(saved) for buffer, saved in buffers if not torch.equal(buffer, saved)]
    # Noise can be smaller than the rounding of a large total, but then it has still come from somewhere.
    drew = streams != global_streams(point.position.device) and not all(
        map(torch.equal, again, point, strict=True)
    )
    rounding = 16 * torch.finfo(point.position.dtype).eps
    if changed or drew or not torch.allclose(again.log_density, point.log_density, rounding, rounding):
        torch.set_rng_state(stream)
        raise ValueError(STATEFUL)
    with Masking():
        if all(isinstance(model.call(model.parameters_at(row)), float | int) for row in point.position):
            raise TypeError("log_prob must return a tensor; got a Python number, which has no gradient.")
    if model.with_gradient:
        _refuse_wrong_gradient(model.layout, direct, point)
    else:
        _refuse_detached(model.layout, direct, point)
    if model.batched and not same_density(Point(point.position, *model.all_at_once(point.position)), point):
        raise ValueError(
            "With batched=True, log_prob mixes chains: each value must depend on its own row alone."
        )
    return point, evaluations + model.batched * _CHECKED_POINTS


def _own_gradient(layout: Layout, positions: Tensor) -> Tensor:
    """The gradient that the constraints' Jacobians alone contribute."""
    with torch.enable_grad():
        leaf = positions.clone().requires_grad_()
        log_det = layout.constrain(leaf)[1]
        return torch.autograd.grad(log_det.sum(), leaf)[0] if isinstance(log_det, Tensor) else 0 * positions


def _refuse_detached(layout: Layout, target: Target, point: Point) -> None:
    """A variable that changes the density but has no gradient was cut off from autograd."""
    attached = layout.variables_at((point.gradient != _own_gradient(layout, point.position)).any(0))
    for variable in (variable for variable in layout.variables if variable.name not in attached):
        # The starts may all be at a mode, so the gradient must be missing elsewhere too.
        trials = point.position[0].repeat(3, 1)
        trials[:, variable.span] += trials.new_tensor([[0.0], [0.7], [-0.7]])
        _, values, gradients = target(trials)
        values, finite = values - layout.constrain(trials)[1], values.isfinite()
        sloped = (gradients != _own_gradient(layout, trials))[finite, variable.span].any()
        if not sloped and not torch.allclose(values[finite], values[0], rtol=1e-5, atol=1e-5):
            raise ValueError(
                f"log_prob changes with {variable.name!r} but has no gradient for it. It is detached: look "
                "for .detach(), .item(), NumPy, torch.no_grad() or torch.Tensor() on that variable, or "
                "return the gradient too and pass with_gradient=True."
            )


def _refuse_wrong_gradient(layout: Layout, target: Target, point: Point) -> None:
    """Compare with central differences, trusting those that rounding spares and the next step confirms."""
    position, gradient = point.position[0], point.gradient[0]
    steps = position.new_tensor(_DIFFERENCE_STEPS)
    for variable in layout.variables:
        direction = torch.zeros_like(position)
        direction[variable.span] = gradient[variable.span].sign() + 0.5
        ahead, behind = (target(position + sign * steps[:, None] * direction) for sign in (1, -1))
        rise = ahead.log_density - behind.log_density
        claimed = (ahead.position - behind.position) @ gradient
        clear = rise.abs() > 100 * torch.finfo(rise.dtype).eps * ahead.log_density.abs()
        trusted = clear[1:] & torch.isclose((rise / steps)[1:], (rise / steps)[:-1], rtol=0.02, atol=0)
        if trusted.any() and not torch.isclose(claimed, rise, rtol=0.05, atol=0)[1:][trusted].any():
            raise ValueError(
                f"The gradient that log_prob returns for {variable.name!r} does not match its value. It must "
                "be that of the log density, not of the energy, with respect to the constrained value."
            )
