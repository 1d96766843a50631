"""Ticks written out for NumPy give what torch gives."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import torchmc
from tests.checks import assert_moments, sample, standard_normal
from tests.exact import FUNNEL, random_flow
from tests.test_kernels import KERNELS
from torchmc.execution import numpy_rules, ticks, transcript
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.model.density import Model
from torchmc.model.layout import Layout
from torchmc.model.route import Route

aten = torch.ops.aten
AWKWARD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 1e-18, -1e18, 3.0, -1.0]


def repeated(function, *tensors, fixed=()):
    tick = transcript.transcribe(function, [*tensors, *fixed], len(tensors))(*fixed)
    with np.errstate(all="ignore"):
        return [
            torch.as_tensor(t) for t in tick(*(t.numpy() if transcript.is_small(t) else t for t in tensors))
        ]


def every_rule(x, y, plain):
    mask, other, index = x > 0, y < 1, torch.tensor([2, 0, 2])
    unary = "exp exp2 expm1 log log1p sqrt rsqrt sin cos tanh asinh abs neg reciprocal round t"
    binary = "add sub mul div remainder eq ne lt le gt ge"
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(getattr(aten, name).Tensor(x, y) for name in binary.split()),
        *(getattr(aten, name).Scalar(x, -2) for name in binary.split()),
        *(
            x**2,
            x**3,
            x**1,
            x**0.5,
            1 - x,
            x.add(y, alpha=2),
            aten.sub.Scalar(x, 1, 3),
            x + mask,
            x * math.inf,
        ),
        *(
            x.maximum(y),
            x.minimum(y),
            x.clamp_min(0),
            x.clamp_max(0),
            x.addcmul(y, x),
            x.addcmul(y, y, value=2),
        ),
        *(mask & other, mask | other, ~mask, x.logical_and(y), x.logical_or(y), mask.sum(0), mask * 0.1),
        *(
            mask.sum(0, dtype=torch.bool),
            x.addcmul(mask, other),
            mask.addcmul(x, mask, value=2),
            mask == 1e-50,
        ),
        *(x.where(mask, y), x.masked_fill(other, -math.inf), mask.masked_fill(other, 1), x * y.double()),
        *(
            aten.tanh_backward(x, y),
            aten.sigmoid_backward(x, y),
            x.sum(0),
            x.sum(-1, True),
            plain.sum((0, 1)),
        ),
        *(x.view(-1), aten._unsafe_view(y, [3, -1]), x[None].squeeze(), x[:, None].squeeze(1), x.T.clone()),
        *(y[:, None].squeeze((1,)), x[:1].expand(3, -1), x.transpose(0, 1), x[None].permute(2, 0, 1)),
        *(
            x[1],
            x.select(-1, -2),
            x[1:-1:2],
            x[:, -3:],
            *x.split([2, 0, 10], -1),
            *x[:2],
            *x[:, :2].unbind(1),
        ),
        *(x.index_select(1, index), torch.cat([x, mask, y[:, :0]], -1), torch.cat([x, x.new_zeros(0)])),
        *(torch.stack([x, y], -1), torch.stack([x, y], 1), plain @ plain, plain[None] @ plain.T[None]),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_rule_matches_torch_on_awkward_numbers(dtype, generator, monkeypatch):
    used = set()

    def noting(name, rule):
        def noted(*args, **options):
            if (source := rule(*args, **options)) is not None:
                used.add(name)
            return source

        return noted

    monkeypatch.setattr(transcript, "RULES", {k: noting(k, rule) for k, rule in numpy_rules.RULES.items()})
    x = torch.tensor(AWKWARD, dtype=dtype).repeat(len(AWKWARD), 1)
    inputs = x, x.T.contiguous(), torch.randn(x.shape, generator=generator, dtype=dtype)
    torch.testing.assert_close(repeated(every_rule, *inputs), every_rule(*inputs), equal_nan=True)
    assert used == set(numpy_rules.RULES)


def test_writes_in_place_and_large_tensors(generator):
    def function(small, large, weights):
        first, second = small * weights.exp(), small * weights.exp()
        second[:, 0] = large[:4].sum(1)
        return [first, second.mul_(2), large.softmax(0)[:, :3] * small[0]]

    inputs = [torch.randn(shape, generator=generator) for shape in [(4, 3), (200, 200), (3,)]]
    torch.testing.assert_close(repeated(function, *inputs[:2], fixed=inputs[2:]), function(*inputs))


@pytest.mark.parametrize("name", ["ghmc", "walnuts", *(name for name in KERNELS if KERNELS[name].compiles)])
def test_every_kernel_is_transcribed_and_takes_the_eager_course(name, generator):
    kernel = (KERNELS | {"ghmc": torchmc.GHMC(), "walnuts": torchmc.WALNUTS()})[name]
    start = FUNNEL(torch.randn(16, 3, generator=generator, dtype=torch.float64))
    model = Model(FUNNEL.log_prob, Layout(start.position[0], None), (), False, False)
    engine = Engine(Route(model).chosen(start).density, generator, False)
    chains = Chains(engine, kernel, random_flow(3, generator), 0.5, 2.0).start(start)
    noises = engine.noise(kernel, start.position, 12)
    inputs = ticks.Inputs(chains.state, chains.tuning, chains.latent.constants)
    runners = (
        ticks.transcribed(kernel, chains.latent, next(ticks.ticks_of(noises)), inputs),
        partial(ticks.eagerly, kernel, chains.latent),
    )
    torch.testing.assert_close(*(run(inputs, noises)[1] for run in runners))


def test_a_wrong_transcript_is_not_used(monkeypatch):
    monkeypatch.setattr(ticks, "_TRANSCRIBED", ticks.Cache())
    monkeypatch.setitem(numpy_rules.RULES, "aten.cos.default", lambda _, x: f"np.cos({x}) / 2")
    with pytest.warns(torchmc.PerformanceWarning, match="translation to NumPy failed: it gives other"):
        assert_moments(sample(standard_normal, torch.zeros(3)).draws, 0, 1)


def test_a_kernel_that_reads_values_runs_eagerly():
    @dataclass(frozen=True)
    class Peeking(torchmc.GHMC):
        def jittered(self, step, uniform):
            return super().jittered(step, uniform) if uniform.mean() > 0.5 else step + 0 * uniform

    with pytest.warns(torchmc.PerformanceWarning, match="eagerly.*branches on"):
        assert_moments(sample(standard_normal, torch.zeros(3), kernel=Peeking()).draws, 0, 1)


def test_numpys_error_settings_are_neither_felt_nor_changed():
    with np.errstate(all="raise"):
        result = sample(lambda x: (x.log() - x).sum(), torch.ones(2))
        assert set(np.geterr().values()) == {"raise"}
    assert_moments(result.draws, 2, 2)
