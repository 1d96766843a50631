"""Refuses a model whose rounding errors, and not its density, would decide which proposals are accepted."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from torchmc.model.density import Unsampleable
from torchmc.model.layout import Layout
from torchmc.torch_private import restoring_float32_precision
from torchmc_flows import Point, Target

# In units of log density. Step sizes are tuned for energy errors of about 0.1.
_WIDEST_SPACING = 0.1
_LARGEST_NOISE = 0.07
_STEEPEST_GRID = 0.5  # Between neighbouring values of one coordinate.
_CLIMB = 0.1


class _WithoutTF32:
    """The switches are the whole process's, so the first thread in sets them and the last out resets them."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._undo.enter_context(restoring_float32_precision())
                backends: Any = torch.backends
                # The older switches go too, as torch refuses to read them while the two kinds disagree.
                torch.set_float32_matmul_precision("highest")
                backends.cudnn.allow_tf32 = False
                for library in backends.cudnn, backends.mkldnn:
                    library.conv.fp32_precision = library.rnn.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_WITHOUT_TF32 = _WithoutTF32()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """The same arithmetic whatever mode the caller is in. TF32's errors would decide acceptances."""
    with (
        _WITHOUT_TF32,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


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
        raise Unsampleable(sentences[0])
    if position.dtype != torch.float32:
        return
    spacing = _spacing(position)
    slope = torch.fmax(gradient.abs(), target(position + spacing).gradient.abs())
    if names := layout.variables_at((slope * spacing).median(0).values > _STEEPEST_GRID):
        raise Unsampleable(
            f"The posterior of {names[0]!r} is narrower than float32 can resolve so far from zero. "
            f"{_advice(position)}"
        )
    # Large terms may cancel, so the sum's size does not tell all. Over so short a climb, the trapezoid rule
    # is exact but for rounding.
    nearby = target(position + _CLIMB * gradient / gradient.square().sum(-1, keepdim=True).clamp_min(1e-30))
    rise = ((nearby.position - position) * (nearby.gradient + gradient)).sum(-1) / 2
    noise = (nearby.log_density - log_density - rise).abs().nan_to_num(0, 0).median()
    if noise > _LARGEST_NOISE:
        raise Unsampleable(
            f"log_prob has rounding errors of {noise:.2g} or more in float32, which would decide which "
            f"proposals are accepted. {_advice(position)}"
        )
