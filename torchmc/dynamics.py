"""Motion with unit mass. Under each kind of momentum a coordinate has about unit speed, so steps compare."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc_flows import Point, Target


class Phase(NamedTuple):
    point: Point
    momentum: Tensor

    def reversed(self) -> Phase:
        return Phase(self.point, -self.momentum)


class Dynamics(ABC):
    """Times and persistences are `[chain, 1]` or scalar tensors, and times are positive."""

    longest_step = math.pi

    def integration_error(self, dimension: int, misfit: float) -> float:
        """Roughly, the energy error's variance at unit step, given the Fisher divergence `misfit`."""
        return dimension / 4 + misfit

    def draw(self, normal: Tensor) -> Tensor:
        """A momentum from its invariant law, given standard normal noise."""
        return normal

    def refresh(self, momentum: Tensor, normal: Tensor, persistence: Tensor) -> Tensor:
        """Mix in fresh noise, keeping the invariant law and a correlation of about `persistence`."""
        return persistence * momentum + (1 - persistence * persistence).sqrt() * normal

    def leapfrog(self, phase: Phase, target: Target, step: Tensor) -> tuple[Phase, Tensor]:
        """One step of each chain's size `[chain]`, with its energy error."""
        moved, kinetic = self.advance(phase, target, step[:, None])
        return moved, phase.point.log_density - moved.point.log_density + kinetic

    @abstractmethod
    def advance(self, phase: Phase, target: Target, step: Tensor) -> tuple[Phase, Tensor]:
        """Half a kick, a drift and half a kick. Also returns the change in kinetic energy."""


class Gaussian(Dynamics):
    """Hamiltonian dynamics with a normal momentum."""

    def force(self, point: Point) -> Tensor:
        return point.gradient

    def drift(self, position: Tensor, momentum: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(position, time, momentum), momentum

    def advance(self, phase: Phase, target: Target, step: Tensor) -> tuple[Phase, Tensor]:
        momentum = torch.addcmul(phase.momentum, step, self.force(phase.point), value=0.5)
        position, momentum = self.drift(phase.point.position, momentum, step)
        point = target(position)
        momentum = torch.addcmul(momentum, step, self.force(point), value=0.5)
        return Phase(point, momentum), ((momentum - phase.momentum) * (momentum + phase.momentum)).sum(-1) / 2


class Harmonic(Gaussian):
    """The same dynamics, split so that the standard normal part of the target is solved exactly.

    The drift is a rotation and the kicks carry only what the preconditioner missed. On a well
    preconditioned target, one gradient covers the quarter turn to an independent point.
    """

    longest_step = math.pi / 2

    def integration_error(self, dimension: int, misfit: float) -> float:
        return misfit

    def force(self, point: Point) -> Tensor:
        return point.gradient + point.position

    def drift(self, position: Tensor, momentum: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = time.cos(), time.sin()
        return cos * position + sin * momentum, cos * momentum - sin * position


def _unit(vectors: Tensor) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


class Isokinetic(Dynamics):
    """Constant speed, `du/dt = (I - u u^T) g / (d - 1)` for a unit vector `u`. Needs `d >= 2`."""

    def draw(self, normal: Tensor) -> Tensor:
        return _unit(normal)

    def refresh(self, momentum: Tensor, normal: Tensor, persistence: Tensor) -> Tensor:
        return _unit(super().refresh(momentum * math.sqrt(momentum.shape[-1]), normal, persistence))

    def kick(self, velocity: Tensor, gradient: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The exact turn towards a constant gradient, and minus its log Jacobian on the sphere."""
        freedom = velocity.shape[-1] - 1
        force = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
        uphill = gradient / force.clamp_min(torch.finfo(force.dtype).tiny)
        cosine = (uphill * velocity).sum(-1, keepdim=True)
        rapidity = distance * force / freedom
        loss = torch.expm1(-rapidity)
        turned = 2 * (1 + loss) * velocity - loss * (2 + loss - cosine * loss) * uphill
        # log(cosh + cosine * sinh), in a form that neither overflows nor cancels for small turns.
        work = rapidity + torch.log1p((1 - cosine) / 2 * loss * (2 + loss))
        return _unit(turned), freedom * work.squeeze(-1)

    def advance(self, phase: Phase, target: Target, step: Tensor) -> tuple[Phase, Tensor]:
        distance = math.sqrt(phase.momentum.shape[-1]) * step
        velocity, first = self.kick(phase.momentum, phase.point.gradient, distance / 2)
        point = target(torch.addcmul(phase.point.position, distance, velocity))
        velocity, second = self.kick(velocity, point.gradient, distance / 2)
        return Phase(point, velocity), first + second


DYNAMICS: dict[str, Dynamics] = {"harmonic": Harmonic(), "gaussian": Gaussian(), "isokinetic": Isokinetic()}
