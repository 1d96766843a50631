"""The few array operations that densities need beyond operators, for each array library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any


@dataclass(frozen=True)
class Namespace:
    """Functions of one array library. `cholesky` gives NaN where the matrix is not positive definite."""

    asarray: Callable[[np.ndarray], Array]
    exp: Callable[[Array], Array]
    log: Callable[[Array], Array]
    log1p: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]
    tanh: Callable[[Array], Array]
    softplus: Callable[[Array], Array]
    logaddexp: Callable[[Array, Array], Array]
    concatenate: Callable[[list[Array]], Array]
    cholesky: Callable[[Array], Array]


def _shared_functions(module: Any) -> dict[str, Callable[..., Array]]:
    names = ("exp", "log", "log1p", "sqrt", "tanh", "logaddexp", "concatenate")
    return {name: getattr(module, name) for name in names}


def torch_namespace(dtype: Any) -> Namespace:
    import torch

    def asarray(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype if values.dtype.kind == "f" else torch.int64)

    def cholesky(matrix: torch.Tensor) -> torch.Tensor:
        factor, failure = torch.linalg.cholesky_ex(matrix)
        return torch.where(failure == 0, factor, torch.nan)

    return Namespace(
        asarray=asarray, softplus=torch.nn.functional.softplus, cholesky=cholesky, **_shared_functions(torch)
    )


def jax_namespace() -> Namespace:
    import jax
    import jax.numpy as jnp

    return Namespace(
        asarray=jnp.asarray, softplus=jax.nn.softplus, cholesky=jnp.linalg.cholesky, **_shared_functions(jnp)
    )


def pytensor_namespace() -> Namespace:
    import pytensor.tensor as pt

    def cholesky(matrix: Array) -> Array:
        return pt.linalg.cholesky(matrix, on_error="nan")

    return Namespace(asarray=pt.constant, softplus=pt.softplus, cholesky=cholesky, **_shared_functions(pt))
