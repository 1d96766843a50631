"""Refuses a model whose rounding errors, and not its density, would decide which proposals are accepted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchmc.model.layout import Layout
from torchmc_flows import Point, Target

# In units of log density. Step sizes are tuned for energy errors of about 0.1.
_WIDEST_SPACING = 0.1
_LARGEST_NOISE = 0.07
_STEEPEST_GRID = 0.5  # Between neighbouring values of one coordinate.
_CLIMB = 0.1
_BACKENDS: Any = torch.backends
_SWITCHES = {
    "cuda": [_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn],
    "cpu": [_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn],
}


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """The same arithmetic whatever mode the caller is in. TF32's errors would decide acceptances."""
    coarse = [
        (s, s.fp32_precision) for s in _SWITCHES.get(device.type, ()) if s.fp32_precision in ("tf32", "bf16")
    ]
    try:
        for switch, _ in coarse:
            switch.fp32_precision = "ieee"
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, before in coarse:
            switch.fp32_precision = before


def _advice(like: Tensor) -> str:
    if like.dtype == torch.float32:
        return "Use float64 for init and the data."
    return "Drop large constants from log_prob, and centre its variables."


def _spacing(values: Tensor) -> Tensor:
    return values.abs().nextafter(values.new_tensor(torch.inf)) - values.abs()


def too_coarse(log_density: Tensor) -> list[str]:
    """A sentence, if these typical log densities are too large for their dtype."""
    size = log_density.abs().min()
    if not _spacing(size) > _WIDEST_SPACING:
        return []
    return [
        f"log_prob is about {size:.2g} in size, where {size.dtype} has steps of {_spacing(size):.2g}, so "
        f"rounding would decide which proposals are accepted. {_advice(size)}"
    ]


def require_precision(layout: Layout, target: Target, point: Point) -> None:
    """`point` `[chain, d]` is as near the posterior as exploring could get."""
    position, log_density, gradient = point
    if sentences := too_coarse(log_density):
        raise ValueError(sentences[0])
    if position.dtype != torch.float32:
        return
    spacing = _spacing(position)
    slope = torch.fmax(gradient.abs(), target(position + spacing).gradient.abs())
    if names := layout.variables_at((slope * spacing).median(0).values > _STEEPEST_GRID):
        raise ValueError(
            f"The posterior of {names[0]!r} is narrower than float32 can resolve so far from zero. "
            f"{_advice(position)}"
        )
    # Large terms may cancel, so the sum's size does not tell all. Over so short a climb, the trapezoid rule
    # is exact but for rounding.
    nearby = target(position + _CLIMB * gradient / gradient.square().sum(-1, keepdim=True).clamp_min(1e-30))
    rise = ((nearby.position - position) * (nearby.gradient + gradient)).sum(-1) / 2
    noise = (nearby.log_density - log_density - rise).abs().nan_to_num(0, 0).median()
    if noise > _LARGEST_NOISE:
        raise ValueError(
            f"log_prob has rounding errors of {noise:.2g} or more in float32, which would decide which "
            f"proposals are accepted. {_advice(position)}"
        )
