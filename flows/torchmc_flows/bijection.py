"""What a bijection is, and how a log density and its gradient move through one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Direction = Callable[[Tensor], tuple[Tensor, Tensor]]


class Point(NamedTuple):
    """Positions `[..., d]` with the log density `[...]` and its gradient `[..., d]` there."""

    position: Tensor
    log_density: Tensor
    gradient: Tensor


Target = Callable[[Tensor], Point]


class Bijection(Protocol):
    """A named tuple of tensors, so that a refitted map fits the graph compiled for the last one.

    Both directions take `[..., d]` and return the image with that direction's log-determinant.
    """

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]: ...

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]: ...


class Composed(NamedTuple):
    """`outer(inner(latent))`."""

    inner: Bijection
    outer: Bijection

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return _chain(self.inner.forward, self.outer.forward, latent)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return _chain(self.outer.inverse, self.inner.inverse, position)


def _chain(first: Direction, second: Direction, start: Tensor) -> tuple[Tensor, Tensor]:
    middle, first_log_det = first(start)
    end, second_log_det = second(middle)
    return end, first_log_det + second_log_det


def differentiable(tensor: Tensor) -> Tensor:
    """The same values without their history, in a tensor that autograd may save."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def pull_back(direction: Direction, target: Target, source: Tensor) -> Point:
    """Evaluate `target(T(y)) + log|det dT/dy|` and its gradient at `y = source`, for `T = direction`."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = differentiable(source).requires_grad_()
        image, log_det = direction(leaf)
        there = target(image.detach())
        # Passing cotangents instead would make torch import SymPy, which takes longer than a small run.
        (gradient,) = torch.autograd.grad(
            (image * differentiable(there.gradient)).sum() + log_det.sum(), leaf
        )
    return Point(source, there.log_density + log_det.detach(), gradient)


def to_latent(bijection: Bijection, point: Point) -> Point:
    """Express an evaluated point in latent coordinates, with no new density evaluation."""
    return pull_back(bijection.forward, lambda _: point, bijection.inverse(point.position)[0])


def to_model(bijection: Bijection, point: Point) -> Point:
    """Undo `to_latent`."""
    return pull_back(bijection.inverse, lambda _: point, bijection.forward(point.position)[0])
