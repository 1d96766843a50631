"""Hamiltonian Monte Carlo with a fixed number of steps, under unit mass or a local one."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchmc.dynamics import DYNAMICS, Phase
from torchmc.kernels.base import Noise, one_of, positive, select, whole
from torchmc.kernels.metropolis import Metropolis
from torchmc.trees import on_host, placed
from torchmc_flows import Point, Target

_JITTER = 0.4  # Without it, a fixed length can bring a direction back to where it began.


@dataclass(frozen=True)
class HMC(Metropolis):
    """Leapfrog steps from a fresh momentum. A tick is a whole transition.

    Args:
        steps: Their number.
        acceptance: "metropolis", or "barker" to accept with probability `r / (1 + r)`.
    """

    steps: int = 10
    acceptance: str = "metropolis"
    uniforms: ClassVar[int] = 2
    divergence: ClassVar[float] = 1000.0

    def __post_init__(self) -> None:
        whole("steps", self.steps, 1, 10_000)
        one_of("acceptance", self.acceptance, ["metropolis", "barker"])

    def gradients(self, dimension: int) -> int:
        return self.steps

    def accept(self, log_ratio: Tensor, noise: Noise) -> Tensor:
        if self.acceptance == "barker":
            return noise.uniform[0] < log_ratio.sigmoid()
        return super().accept(log_ratio, noise)

    def propose(self, point: Point, target: Target, step: Tensor, noise: Noise) -> tuple[Point, Tensor]:
        phase, error = Phase(point, noise.normal), torch.zeros_like(point.log_density)
        step = step[:, 0] * (1 + _JITTER * (2 * noise.uniform[1] - 1))
        for _ in range(self.steps):
            moved, more = DYNAMICS["gaussian"].leapfrog(phase, target, step)
            # A path stops once it diverges, or its overflow would look like an edge of the support.
            sound = error < self.divergence
            phase, error = select(sound, moved, phase), torch.where(sound, error + more, error)
        return phase.point, point.log_density - phase.point.log_density - error


@dataclass(frozen=True)
class SoftAbsHMC(HMC):
    """HMC whose mass is drawn for each transition from an inverse Wishart around the local curvature `G`.

    `G` is minus the Hessian, by differences of gradients, with each eigenvalue `l` made
    `l coth(sharpness l)`. The mass stays fixed along the path, and the acceptance includes the ratio of its
    densities at the two ends. A transition takes `2 d + steps` gradients and `O(d^3)` arithmetic.

    Args:
        freedom: The inverse Wishart's degrees of freedom, over `d + 1`; `2 d + 3` by default. More follow
            the curvature more closely, and are refused more often where it changes.
        sharpness: One over the least curvature.
    """

    steps: int = 3
    freedom: int | None = None
    sharpness: float = 2.0
    divergence: ClassVar[float] = math.inf  # An unlucky mass blows a path up even on a normal target.

    def __post_init__(self) -> None:
        super().__post_init__()
        positive("sharpness", self.sharpness)
        if self.freedom is not None:
            whole("freedom", self.freedom, 4, 1_000_000)

    @property
    def compiles(self) -> bool:
        return False

    def _freedom(self, dimension: int) -> int:
        if self.freedom is not None and self.freedom <= dimension + 1:
            raise ValueError(
                f"freedom must be over the dimension plus one, {dimension + 1}; got {self.freedom}."
            )
        return self.freedom or 2 * dimension + 3

    def noise_sizes(self, dimension: int) -> tuple[int, int]:
        return (dimension + 1) * self._freedom(dimension), self.uniforms

    def gradients(self, dimension: int) -> int:
        return 2 * dimension + self.steps

    def first_step(self, dimension: int, misfit: float) -> float:
        return dimension**-0.25 / 2

    def acceptance_goal(self, step: float, coherence: float) -> float:
        return 0.5  # The change of curvature refuses paths for their length, however fine the steps.

    def _curvature(self, point: Point, target: Target) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of `G`. Any fixed function of the position would keep it exact."""
        position = point.position
        nudge = torch.finfo(position.dtype).eps ** 0.4
        axes = nudge * torch.eye(position.shape[1], dtype=position.dtype, device=position.device)
        hessian = torch.stack([point.gradient - target(position + axis).gradient for axis in axes], 1) / nudge
        symmetric = (hessian + hessian.mT).nan_to_num(0, 0, 0) / 2
        values, vectors = placed(tuple(torch.linalg.eigh(on_host(symmetric))), position)
        size = values.abs().clamp_min(1e-4 / self.sharpness)
        return size / (self.sharpness * size).tanh(), vectors

    def log_mass_density(self, values: Tensor, vectors: Tensor, root: Tensor) -> Tensor:
        """The terms in `G` of the inverse Wishart's log density, where the inverse mass is `root root^T`."""
        size, freedom = root.shape[1:]
        trace = (values * (vectors.mT @ root).square().sum(-1)).sum(-1)
        return (freedom * values.log().sum(-1) - (freedom - size - 1) * trace) / 2

    def propose(self, point: Point, target: Target, step: Tensor, noise: Noise) -> tuple[Point, Tensor]:
        size = point.position.shape[1]
        normal, (values, vectors) = noise.normal.unflatten(1, (size + 1, -1)), self._curvature(point, target)
        root = vectors * ((normal.shape[2] - size - 1) * values).rsqrt()[:, None] @ normal[:, 1:]
        visited = [point]

        # Unit mass in the coordinates `u` of `x + root u` is the drawn mass in `x`.
        def along(offset: Tensor, there: Point) -> Point:
            return Point(offset, there.log_density, (there.gradient[:, None] @ root)[:, 0])

        def pulled_back(offset: Tensor) -> Point:
            visited[0] = target(point.position + (root @ offset[..., None])[..., 0])
            return along(offset, visited[0])

        origin = along(torch.zeros_like(normal[:, 0]), point)
        _, correction = super().propose(origin, pulled_back, step, Noise(normal[:, 0], noise.uniform))
        there = self.log_mass_density(*self._curvature(visited[0], target), root)
        return visited[0], correction + there - self.log_mass_density(values, vectors, root)
