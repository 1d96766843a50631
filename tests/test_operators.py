"""Every rule gives what torch gives, in NumPy and in XLA, on awkward numbers too."""

import math

import pytest
import torch
from torch.nn import functional

from tests.test_transcript import repeated
from torchmc.execution import operators, xla
from torchmc.execution.purity import purified
from torchmc.model.tracing import record

aten = torch.ops.aten
AWKWARD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 1e-18, -1e18, 3.0, -1.0]
UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tanh sinh cosh asin acos atan asinh acosh atanh"
)
UNARY += (
    " abs neg reciprocal round floor ceil trunc sign sgn sigmoid relu isnan nan_to_num logical_not t erf erfc"
)
BINARY = "add sub mul div eq ne lt le gt ge"


def awkward(x, y):
    mask, other = x > 0, y < 1
    return [
        *(getattr(torch, name)(x) for name in UNARY.split()),
        *(getattr(aten, name).Tensor(x, y) for name in BINARY.split()),
        *(getattr(aten, name).Scalar(x, -2) for name in [*BINARY.split(), "remainder", "fmod"]),
        *(
            getattr(torch, name)(x, y)
            for name in ["maximum", "minimum", "fmax", "fmin", "logaddexp", "xlogy", "logical_and"]
        ),
        *(x**power for power in (1, 2, 3, 0.5, -1, -2, 1.5)),
        *(
            1 - x,
            x.add(y, alpha=2),
            aten.sub.Scalar(x, 1, 3),
            x + mask,
            x * math.inf,
            x * y.double(),
            aten.isinf(x),
        ),
        *(x.clamp_min(0), x.clamp_max(0), x.clamp(-1, 1), x.addcmul(y, x), x.addcmul(y, y, value=2)),
        *(mask & other, mask | other, mask ^ other, ~mask, x.logical_or(y), x.logical_xor(y), mask * 0.1),
        *(mask.sum(0), mask.sum(0, dtype=torch.bool), x.addcmul(mask, other), mask == 1e-50, x == 1e-50),
        *(
            x.where(mask, y),
            x.masked_fill(other, -math.inf),
            mask.masked_fill(other, 1),
            x.nan_to_num(0, 0, 0),
        ),
        *(aten.tanh_backward(x, y), aten.sigmoid_backward(x, y), aten.threshold_backward(x, y, 0)),
        *(functional.softplus(x), functional.softplus(x, 2, 3), functional.logsigmoid(x)),
        *(
            x.sum(0),
            x.sum(-1, True),
            x.amax(0),
            x.amin(1),
            mask.all(0),
            mask.any(1),
            torch.stack([x, y]).logsumexp(0),
        ),
    ]


def ordinary(x, y):
    index, positive = torch.tensor([2, 0, 2]), x.abs() + 0.5
    grid, factor = index.expand(2, 3), torch.linalg.cholesky_ex(x @ x.T + torch.eye(12))[0]
    values, vectors = torch.linalg.eigh(factor @ factor.T)
    return [
        *(x.tan(), positive.lgamma(), positive.digamma(), x.hypot(y), x.atan2(y), x // y, positive**y, 2**x),
        *(x.div(y, rounding_mode="floor"), x.remainder(y), aten.softplus_backward(x, y, 2, 3)),
        aten.log_sigmoid_backward(x, y, aten.log_sigmoid_forward(y)[1]),
        *(
            functional.binary_cross_entropy_with_logits(x, y, reduction=r)[None]
            for r in ("none", "mean", "sum")
        ),
        *(x @ y, x[None] @ y[None], x @ y[0], (x[0] @ y[0])[None], torch.addmm(x[0], x, y, beta=2, alpha=3)),
        *(x.view(-1), aten._unsafe_view(y, [3, -1]), x[None].squeeze(), x[:, None].squeeze(1), x.T.clone()),
        *(x[:1].expand(3, -1), x.transpose(0, 1), x[None].permute(2, 0, 1), x.repeat(2, 1, 2), x.double()),
        *(
            x[1],
            x.select(-1, -2),
            x[1:-1:2],
            x[:, -3:],
            *x.split([2, 0, 10], -1),
            *x.split(5),
            *x[:, :2].unbind(1),
        ),
        *(
            x.flip(0),
            x.roll(2, 1),
            x.roll(5),
            x.diagonal(1),
            x.tril(-1),
            x.triu(),
            functional.pad(x, (1, -2), value=3),
        ),
        *(torch.cat([x, x > 0, y[:, :0]], -1), torch.cat([x, x.new_zeros(0)]), torch.stack([x, y], -1)),
        *(
            x.index_select(1, index),
            x[:, index],
            x[index, index],
            x.gather(1, grid),
            x.index_add(0, index, y[:3]),
        ),
        *(x.index_put((index,), y[0], True), x.index_put((index[:2],), y[:2]), x.scatter_add(1, grid, y)),
        *(x.scatter(1, grid[:, :2], y), x.scatter(1, grid, 2.0), x.select_scatter(y[0], 1, -1)),
        *(
            x.slice_scatter(y[:2], 0, 1, 5, 2),
            x.diagonal_scatter(y[0, 1:], -1),
            aten.copy(x, y[0]),
            aten.fill(x, 2),
        ),
        *(aten.select_backward(x, [12, 3, 12], 1, -1), aten.slice_backward(x, [12, 30], 1, -25, 29, 2)),
        *(
            aten.diagonal_backward(x, [12, 12, 12], 0, 0, 2),
            torch.full_like(x, 2),
            x.new_ones(2),
            aten.zero(x),
        ),
        *(
            x.mean(0),
            x.prod(1),
            x.sum()[None],
            x.max()[None],
            *x.max(1),
            *x.min(0, True),
            x.cumsum(1),
            x.cumprod(0),
        ),
        *(
            functional.elu(x),
            aten.elu(x, 2, 3, 0.5),
            functional.gelu(x),
            functional.gelu(x, approximate="tanh"),
        ),
        *(
            *x.sort(),
            *x.sort(0, descending=True),
            x.logcumsumexp(-1),
            x.var(0),
            x.var(1, correction=0, keepdim=True),
        ),
        *(x.softmax(1), x.log_softmax(0), torch.linalg.vector_norm(x, dim=1)),
        *(aten._softmax_backward_data(x, y, 1, x.dtype), aten._log_softmax_backward_data(x, y, 0, x.dtype)),
        *(factor, torch.linalg.solve_triangular(factor, y, upper=False), values, vectors.abs()),
        torch.linalg.solve_triangular(factor.T, y[None], upper=True, left=False),
        torch.linalg.cholesky_ex(-factor @ factor.T)[1][None] != 0,
    ]


def under_xla(function, *tensors):
    recording = purified(record(function, tensors))
    arrays = [t.numpy() for t in (*recording.inputs, *recording.constants)]
    results = xla.compiled(lambda *given: xla.evaluate(recording, given), *arrays)(*arrays)
    return [torch.tensor(array.__array__()) for array in results]


@pytest.mark.parametrize("run", [repeated, under_xla])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_awkward_numbers(run, dtype):
    x = torch.tensor(AWKWARD, dtype=dtype).repeat(len(AWKWARD), 1)
    torch.testing.assert_close(run(awkward, x, x.T.contiguous()), awkward(x, x.T), equal_nan=True)


@pytest.mark.parametrize("run", [repeated, under_xla])
def test_ordinary_numbers(run, generator):
    inputs = torch.randn(2, 12, 12, generator=generator, dtype=torch.float64).unbind()
    torch.testing.assert_close(run(ordinary, *inputs), ordinary(*inputs))


def test_those_two_use_every_rule_that_is_more_than_another_name():
    inputs = torch.ones(2, 12, 12).unbind()
    used = {operators.name_of(step.operator) for f in (awkward, ordinary) for step in record(f, inputs).steps}
    table = operators.ARITHMETIC | operators.OTHERS
    assert [name for name, rule in table.items() if rule not in map(table.get, used)] == []
