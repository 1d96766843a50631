"""The bijection from unconstrained space onto each supported constraint."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.nn.functional import logsigmoid, pad


class _Ordered(constraints.Constraint):
    """Vectors that strictly increase along their last axis."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value.diff(dim=-1) > 0).all(-1)


ordered = _Ordered()


class _OrderedTransform(Transform):
    """The first entry, then the logarithm of each gap."""

    domain = constraints.real_vector
    codomain = ordered
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., :1], y.diff(dim=-1).log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., 1:].sum(-1)


class _SimplexTransform(Transform):
    """Stick breaking, in logarithms. torch's own clamps each break, which cuts off a small last share."""

    domain = constraints.real_vector
    codomain = constraints.simplex
    bijective = True

    @staticmethod
    def _centring(x: Tensor) -> Tensor:
        return torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[:-1], shape[-1] - 1])

    def _log_shares(self, x: Tensor) -> Tensor:
        odds = x - self._centring(x)
        return pad(logsigmoid(odds), (0, 1)) + pad(logsigmoid(-odds).cumsum(-1), (1, 0))

    def _call(self, x: Tensor) -> Tensor:
        return self._log_shares(x).softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        rest = y[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return y[..., :-1].log() - rest.log() + self._centring(rest)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._log_shares(x).sum(-1)


class _CholeskyTransform(Transform):
    """The logarithm of a Cholesky factor's diagonal, then the entries below it."""

    domain = constraints.real_vector
    codomain = constraints.lower_cholesky
    bijective = True

    @staticmethod
    def _rows(x: Tensor) -> int:
        return math.isqrt(2 * x.shape[-1])

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[:-2], shape[-1] * (shape[-1] + 1) // 2])

    def _call(self, x: Tensor) -> Tensor:
        n = self._rows(x)
        row, column = torch.tril_indices(n, n, -1, device=x.device)
        factor = x[..., :n].exp().diag_embed().flatten(-2)
        return factor.index_add(-1, row * n + column, x[..., n:]).unflatten(-1, (n, n))

    def _inverse(self, y: Tensor) -> Tensor:
        row, column = torch.tril_indices(y.shape[-1], y.shape[-1], -1, device=y.device)
        return torch.cat([y.diagonal(dim1=-2, dim2=-1).log(), y[..., row, column]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., : self._rows(x)].sum(-1)


class _CovarianceTransform(_CholeskyTransform):
    """A positive-definite matrix, through its Cholesky factor."""

    codomain = constraints.positive_definite  # type: ignore[assignment]

    def _call(self, x: Tensor) -> Tensor:
        factor = super()._call(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return super()._inverse(torch.linalg.cholesky(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        n = self._rows(x)
        return (x[..., :n] * torch.arange(n + 1, 1, -1, device=x.device)).sum(-1) + n * math.log(2)


_OWN_TRANSFORMS: dict[type, type[Transform]] = {
    _Ordered: _OrderedTransform,
    type(constraints.simplex): _SimplexTransform,
    type(constraints.lower_cholesky): _CholeskyTransform,
    type(constraints.positive_definite): _CovarianceTransform,
}


def elementwise(support: constraints.Constraint) -> constraints.Constraint:
    """A distribution's support, less the wrappers that only regroup its axes."""
    return elementwise(support.base_constraint) if isinstance(support, constraints.independent) else support


def moves(support: constraints.Constraint) -> bool:
    """Whether a support's bounds were computed from values that require gradients."""
    return any(
        isinstance(bound, Tensor) and bound.requires_grad for bound in vars(elementwise(support)).values()
    )


def centre_of(support: constraints.Constraint, shape: torch.Size, like: Tensor, name: str) -> Tensor:
    """The value of that shape whose unconstrained coordinates are zero."""
    transform = transform_onto(support, name)
    return transform(like.new_zeros(transform.inverse_shape(shape)))


def transform_onto(constraint: object, name: str) -> Transform:
    """The bijection for variable `name`; torch's own wherever it has one."""
    if not isinstance(constraint, constraints.Constraint):
        raise TypeError(
            f"The constraint on {name!r} must come from torch.distributions.constraints, such as "
            f"constraints.positive; got {constraint!r}."
        )
    if constraints.is_dependent(constraint):
        raise ValueError(f"The constraint on {name!r} depends on parameters; give it fixed bounds.")
    if constraint.is_discrete:
        raise ValueError(f"The constraint on {name!r} is discrete. Sum that variable out of log_prob.")
    if (kind := type(elementwise(constraint))) in _OWN_TRANSFORMS:
        return _OWN_TRANSFORMS[kind]()
    try:
        return biject_to(constraint)
    except NotImplementedError:
        raise ValueError(f"The constraint {constraint} on {name!r} has no known bijection.") from None
