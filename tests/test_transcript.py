"""Ticks written out for NumPy give what torch gives."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import torchmc
from tests.checks import assert_moments, sample, standard_normal
from tests.exact import FUNNEL, random_flow
from tests.test_kernels import KERNELS
from torchmc.execution import operators, ticks, transcript
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.model.density import Model
from torchmc.model.layout import Layout
from torchmc.model.route import Route
from torchmc.model.tracing import record


def repeated(function, *tensors, fixed=()):
    tick = transcript.transcribe(function, [*tensors, *fixed], len(tensors))(*fixed)
    with np.errstate(all="ignore"):
        return [
            torch.as_tensor(t) for t in tick(*(t.numpy() if transcript.is_small(t) else t for t in tensors))
        ]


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
    monkeypatch.setitem(operators.ARITHMETIC, "cos", lambda xp, x: xp.cos(x) / 2)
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


def test_a_write_is_made_a_copy_unless_another_view_sees_it():
    def unseen(x):
        return [x.exp().add_(x).mul_(2), (x > 0).logical_and_(x < 1)]

    def seen(x):
        whole, flags = x.exp(), x.sin()
        part = whole[:1]
        whole.mul_(2)
        return [part + 0, flags.logical_and_(x > 0), x.cos().add_(x.double())]

    first, second = torch.randn(2, 3)
    assert record(unseen, [first]).pure
    for function in unseen, seen:
        recording = record(function, [first])
        torch.testing.assert_close(list(recording.graph()(second, *recording.constants)), function(second))
