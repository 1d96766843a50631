"""The few array operations that densities need beyond operators, for each array library."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
# Maps a state, and one item of each sequence, to the next state.
Step = Callable[..., Array]


@dataclass(frozen=True)
class Namespace:
    """Functions of one array library.

    Attributes:
        cholesky: Gives NaN where the matrix is not positive definite.
        dist: The distributions that the library's users call, with the signatures of torch's.
        scan: `scan(step, state, *sequences)` stacks the state after each step, in the library's usual loop.
        fold: As `scan`, but gives only the last state.
    """

    asarray: Callable[[np.ndarray], Array]
    exp: Callable[[Array], Array]
    log: Callable[[Array], Array]
    log1p: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]
    tanh: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    softplus: Callable[[Array], Array]
    logaddexp: Callable[[Array, Array], Array]
    logsumexp: Callable[[Array, int], Array]
    where: Callable[[Array, Array, Array], Array]
    concatenate: Callable[[list[Array]], Array]
    stack: Callable[[list[Array]], Array]
    cholesky: Callable[[Array], Array]
    eigh: Callable[[Array], tuple[Array, Array]]
    dist: Any
    scan: Callable[..., Array]
    fold: Callable[..., Array]


class _ImportedOnUse:
    """A module whose import counts towards a peer's cold seconds only on the targets that need it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


def _shared_functions(module: Any) -> dict[str, Callable[..., Array]]:
    names = ("exp", "log", "log1p", "sqrt", "tanh", "logaddexp", "where", "concatenate", "stack")
    return {name: getattr(module, name) for name in names}


def torch_namespace(dtype: Any) -> Namespace:
    import torch

    def asarray(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype if values.dtype.kind == "f" else None)

    def cholesky(matrix: torch.Tensor) -> torch.Tensor:
        factor, failure = torch.linalg.cholesky_ex(matrix)
        return torch.where(failure == 0, factor, torch.nan)

    def scan(step: Step, state: torch.Tensor, *sequences: torch.Tensor) -> torch.Tensor:
        states = []
        for t in range(len(sequences[0])):
            state = step(state, *(sequence[t] for sequence in sequences))
            states.append(state)
        return torch.stack(states)

    def fold(step: Step, state: torch.Tensor, *sequences: torch.Tensor) -> torch.Tensor:
        for t in range(len(sequences[0])):
            state = step(state, *(sequence[t] for sequence in sequences))
        return state

    return Namespace(
        asarray=asarray,
        sigmoid=torch.sigmoid,
        softplus=torch.nn.functional.softplus,
        logsumexp=torch.logsumexp,
        cholesky=cholesky,
        eigh=torch.linalg.eigh,
        dist=torch.distributions,
        scan=scan,
        fold=fold,
        **_shared_functions(torch),
    )


def jax_namespace() -> Namespace:
    import jax
    import jax.numpy as jnp

    def scan(step: Step, state: jax.Array, *sequences: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda carried, items: (step(carried, *items),) * 2, state, sequences)[1]

    def fold(step: Step, state: jax.Array, *sequences: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda carried, items: (step(carried, *items), None), state, sequences)[0]

    @jax.custom_vjp
    def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        return tuple(jnp.linalg.eigh(matrix))

    def eigh_backward(outputs: tuple[jax.Array, ...], cotangents: tuple[jax.Array, ...]) -> tuple[jax.Array]:
        """Antisymmetrise before dividing by the gaps; JAX's own rule fails where they are tiny."""
        values, vectors = outputs
        rotation, gaps = vectors.T @ cotangents[1], values - values[:, None]
        inner = jnp.where(gaps == 0, 0, (rotation - rotation.T) / (2 * gaps)) + jnp.diag(cotangents[0])
        return (vectors @ inner @ vectors.T,)

    eigh.defvjp(lambda matrix: (eigh(matrix),) * 2, eigh_backward)

    return Namespace(
        asarray=jnp.asarray,
        sigmoid=jax.nn.sigmoid,
        softplus=jax.nn.softplus,
        logsumexp=jax.nn.logsumexp,
        cholesky=jnp.linalg.cholesky,
        eigh=eigh,
        dist=_ImportedOnUse("numpyro.distributions"),
        scan=scan,
        fold=fold,
        **_shared_functions(jnp),
    )


def pytensor_namespace() -> Namespace:
    import pytensor
    import pytensor.tensor as pt

    def cholesky(matrix: Array) -> Array:
        return pt.linalg.cholesky(matrix, on_error="nan")

    def scan(step: Step, state: Array, *sequences: Array) -> Array:
        return pytensor.scan(
            lambda *items: step(items[-1], *items[:-1]), list(sequences), [state], return_updates=False
        )

    return Namespace(
        asarray=pt.constant,
        sigmoid=pt.sigmoid,
        softplus=pt.softplus,
        logsumexp=pt.logsumexp,
        cholesky=cholesky,
        eigh=pt.linalg.eigh,
        dist=_ImportedOnUse("benchmarks.targets.pymc_distributions"),
        scan=scan,
        fold=lambda *arguments: scan(*arguments)[-1],
        **_shared_functions(pt),
    )
