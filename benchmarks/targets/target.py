"""A density written once, and its forms for each sampler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.targets.namespace import Array, Namespace, torch_namespace
from benchmarks.targets.parameters import Parameter
from benchmarks.targets.program import Draws, Program


class Values:
    """Arrays as attributes; unlike `types.SimpleNamespace`, `torch.compile` can trace it."""

    def __init__(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            setattr(self, name, array)


@dataclass(frozen=True)
class Target:
    """A posterior to sample.

    Attributes:
        parameters: In the order of the flat unconstrained vector.
        density: Log density in constrained space, of a namespace, the parameters and the data.
        data: Arrays that reach the density converted to its library. They include any
            constant with which torch.distributions would otherwise work in single precision.
        tails: Exact 5% and 95% points by flat unconstrained index, where the law is known.
        derived: Further quantities of the reference draws, computed from a sampler's draws.
        read_reference: Reads posteriordb's reference draws, where there are some.
        draw_exactly: Gives independent draws, of a generator and their leading shape, where that is possible.
        relabel: Puts exchangeable components in order, so that draws from equivalent modes can be compared.
        program: The same posterior in Stan, where there is one.
        in_pytensor: Whether PyTensor gets the density and its gradient right.
        start_radius: The density is finite within this distance of the origin in each coordinate.
    """

    parameters: dict[str, Parameter]
    density: Callable[[Namespace, Values, Values], Array]
    data: dict[str, np.ndarray] = field(default_factory=dict)
    tails: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    derived: Callable[[Draws], Draws] | None = None
    read_reference: Callable[[], Draws] | None = None
    draw_exactly: Callable[[np.random.Generator, tuple[int, ...]], Draws] | None = None
    relabel: Callable[[Draws], Draws] | None = None
    program: Program | None = None
    in_pytensor: bool = True
    start_radius: float = 1.0

    @property
    def dimension(self) -> int:
        return sum(parameter.size for parameter in self.parameters.values())

    def log_prob(self, xp: Namespace) -> Callable[[dict[str, Array]], Array]:
        """Return the log density of named constrained values, without a Jacobian."""
        density = self.density
        data = Values(**{name: xp.asarray(values) for name, values in self.data.items()})

        def log_prob(params: dict[str, Array]) -> Array:
            return density(xp, Values(**params), data)

        return log_prob

    def flat_log_prob(self, xp: Namespace) -> Callable[[Array], Array]:
        """Return the log density of the flat unconstrained vector, with its Jacobian."""
        log_prob = self.log_prob(xp)

        def flat_log_prob(position: Array) -> Array:
            params, log_jacobian = self.constrain(xp, position)
            return log_prob(params) + log_jacobian

        return flat_log_prob

    def for_torch(self, dtype: Any) -> tuple[Callable[[dict[str, Array]], Array], dict[str, Array], dict]:
        """Return the log density, the values at the unconstrained origin, and the constraints."""
        xp = torch_namespace(dtype)
        init, _ = self.constrain(xp, xp.asarray(np.zeros(self.dimension)))
        constraints = {
            name: parameter.torch_constraint()
            for name, parameter in self.parameters.items()
            if parameter.support != "real"
        }
        return self.log_prob(xp), {name: value.clone() for name, value in init.items()}, constraints

    def unconstrain(self, draws: Draws) -> np.ndarray:
        """Map named draws [chain, draw, ...] to one array [chain, draw, dimension]."""
        blocks = [
            parameter.unconstrain(np.asarray(draws[name], dtype=np.float64))
            for name, parameter in self.parameters.items()
        ]
        return np.concatenate([block.reshape(*block.shape[:2], -1) for block in blocks], axis=-1)

    def comparable(self, draws: Draws) -> np.ndarray:
        """Return the unconstrained draws, relabelled if the target has equivalent modes."""
        return self.unconstrain(self.relabel(draws) if self.relabel else draws)

    def coordinate_names(self) -> list[str]:
        """Name each unconstrained coordinate by its variable, and its flat index there."""
        return [
            f"{name}[{index}]" if parameter.shape else name
            for name, parameter in self.parameters.items()
            for index in range(parameter.size)
        ]

    def placeholders(self) -> Draws:
        """Return arrays with the variables' shapes, from which to learn the names of Stan's."""
        return {name: np.full(parameter.shape, 0.5) for name, parameter in self.parameters.items()}

    def program_absence(self) -> str | None:
        """Return why Stan cannot run this target, if it cannot."""
        if self.program is None:
            return "no Stan program"
        return None if self.program.source.is_file() else f"posteriordb lacks {self.program.source.name}"

    def reference(self) -> Draws:
        """Return posteriordb's reference draws [chain, draw], under names such as `theta[1]`."""
        if self.read_reference is None:
            raise ValueError("This target has no reference draws.")
        return self.read_reference()

    def reported(self, draws: Draws) -> Draws:
        """Return the quantities of `reference`, computed from a sampler's draws."""
        quantities = {name: np.asarray(values, dtype=np.float64) for name, values in draws.items()}
        if self.derived is not None:
            quantities |= self.derived(quantities)

        def select(key: str) -> np.ndarray:
            name, _, index = key.rstrip("]").partition("[")
            return quantities[name][..., int(index) - 1] if index else quantities[name]

        return {key: select(key) for key in self.reference()}

    def constrain(self, xp: Namespace, position: Array) -> tuple[dict[str, Array], Array]:
        """Return the named values at a flat unconstrained vector, and the log-determinant of the Jacobian."""
        params, log_jacobian, start = {}, 0.0, 0
        for name, parameter in self.parameters.items():
            free = position[start : start + parameter.size] if parameter.shape else position[start]
            if len(parameter.free_shape) > 1:
                free = free.reshape(parameter.free_shape)
            params[name], log_determinant = parameter.constrain(xp, free)
            log_jacobian = log_jacobian + log_determinant
            start += parameter.size
        return params, log_jacobian
