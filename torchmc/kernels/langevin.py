"""Metropolis-adjusted Langevin, with a diffusion that depends on the position."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmc.kernels.base import Noise, one_of, positive
from torchmc.kernels.metropolis import Metropolis
from torchmc_flows import Point, Target


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """`matrix` is `[chain, d, d]`, or a diagonal `[chain, d]`."""
    return matrix * vectors if matrix.dim() == 2 else (matrix @ vectors[..., None])[..., 0]


def _root(matrix: Tensor) -> Tensor:
    if matrix.dim() == 2:
        return matrix.sqrt()
    factor, failure = torch.linalg.cholesky_ex(matrix)
    return factor.where(failure[:, None, None] == 0, torch.nan)


def _own_diffusion(function: Callable[[Tensor], Tensor], position: Tensor) -> tuple[Tensor, Tensor]:
    """The user's matrix or its diagonal, and its divergence by forward differences."""
    size = position.shape[1]
    nudge = torch.finfo(position.dtype).eps ** 0.4
    axes = nudge * torch.eye(size + 1, size, dtype=position.dtype, device=position.device)
    values = torch.vmap(torch.vmap(lambda x: torch.as_tensor(function(x)).to(x)))(position[:, None] + axes)
    if values.shape[2:] not in [(), (size,), (size, size)]:
        raise ValueError(
            f"diffusion must return a scalar, a diagonal ({size},) or a matrix ({size}, {size}); got shape "
            f"{tuple(values.shape[2:])}."
        )
    values = values[..., None].expand(-1, -1, size) if values.dim() == 2 else values
    slopes = (values[:, :-1] - values[:, -1:]).diagonal(dim1=1, dim2=-1) / nudge
    return values[:, -1], slopes if values.dim() == 3 else slopes.sum(-1)


@dataclass(frozen=True)
class Langevin(Metropolis):
    """Proposes `N(x + h (A g + div A), 2 h A)`, for a positive-definite `A(x)` and a tuned `h`.

    Args:
        diffusion: "constant" for plain MALA; "tempering" for Roberts and Stramer's `A = density^(-2 power)`;
            "student" for a Student-t's Stein kernel, `A = (freedom + |x|^2) / (freedom + d - 2)`. Or a
            function from the flat unconstrained position `[d]` to a scalar, a diagonal or a matrix; no map is
            fitted then.
        power: From 0 to 1/2. The default, `1 / (d + 3)`, suits a Student-t with 3 degrees of freedom.
        freedom: Of the Stein kernel.
    """

    diffusion: str | Callable[[Tensor], Tensor] = "constant"
    power: float | None = None
    freedom: float = 3.0

    def __post_init__(self) -> None:
        if not callable(self.diffusion):
            one_of("diffusion", self.diffusion, ["constant", "tempering", "student"])
        positive("freedom", self.freedom)
        if self.power is not None and not 0 <= self.power <= 0.5:
            raise ValueError(f"power must be from 0 to 0.5; got {self.power!r}.")

    @property
    def whitened(self) -> bool:
        return not callable(self.diffusion)

    @property
    def compiles(self) -> bool:
        return not callable(self.diffusion)

    def gradients(self, dimension: int) -> int:
        return 2 if self.diffusion == "tempering" else 1

    def acceptance_goal(self, step: float, coherence: float) -> float:
        return 0.574

    def _diffusion(self, point: Point, peak: Tensor) -> tuple[Tensor, Tensor]:
        """`A` or its diagonal, and `div A`."""
        position, size = point.position, point.position.shape[1]
        if callable(self.diffusion):
            return _own_diffusion(self.diffusion, position)
        if self.diffusion == "student":
            scale = 1 / (self.freedom + size - 2)
            return (scale * (self.freedom + position.square().sum(1, True))).expand(
                -1, size
            ), 2 * scale * position
        if self.diffusion == "tempering":
            power = 1 / (size + 3) if self.power is None else self.power
            heat = (2 * power * (peak - point.log_density).nan_to_num(0, 0, 0)).exp()[:, None]
            return heat.expand(-1, size), -2 * power * heat * point.gradient
        return torch.ones_like(position), torch.zeros_like(position)

    def log_determinant(self, root: Tensor) -> Tensor:
        return (root if root.dim() == 2 else root.diagonal(dim1=1, dim2=2)).log().sum(1)

    def propose(self, point: Point, target: Target, step: Tensor, noise: Noise) -> tuple[Point, Tensor]:
        # Densities are measured against that at the map's centre, since they have no natural unit.
        peak = (target(0 * point.position) if self.diffusion == "tempering" else point).log_density

        def mean_and_root(point: Point) -> tuple[Tensor, Tensor]:
            matrix, divergence = self._diffusion(point, peak)
            return point.position + step * step / 2 * (_times(matrix, point.gradient) + divergence), _root(
                matrix
            )

        mean, root = mean_and_root(point)
        proposal = target(mean + step * _times(root, noise.normal))
        mean, root_back = mean_and_root(proposal)
        back = (point.position - mean) / step
        if root.dim() == 2:
            back = back / root_back
        else:
            back = torch.linalg.solve_triangular(root_back, back[..., None], upper=False)[..., 0]
        volumes = self.log_determinant(root) - self.log_determinant(root_back)
        return proposal, (noise.normal.square() - back.square()).sum(1) / 2 + volumes
