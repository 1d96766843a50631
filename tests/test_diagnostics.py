from types import SimpleNamespace

import arviz
import numpy as np
import pytest
import torch

from torchmc.diagnostics import mixing, verdict
from torchmc.execution.engine import Block
from torchmc.execution.ranks import ALONE
from torchmc.kernels import Report
from torchmc.model.layout import Layout
from torchmc.sampling.collector import Collector
from torchmc.sampling.selection import Selection
from torchmc_flows import Linear, Point


def autoregression(generator, correlation, chains, length, series=1):
    values = torch.randn(series, chains, length, generator=generator, dtype=torch.float64)
    for t in range(1, length):
        values[..., t] = correlation * values[..., t - 1] + (1 - correlation**2) ** 0.5 * values[..., t]
    return values


@pytest.mark.parametrize(("chains", "length"), [(4, 301), (16, 100), (2, 12)])
@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.6, 0.98])
@pytest.mark.parametrize(
    "shape", [torch.clone, torch.exp, lambda x: (3 * x).round()], ids=["normal", "skew", "ties"]
)
def test_diagnostics_agree_with_arviz(shape, correlation, chains, length, generator):
    series = shape(autoregression(generator, correlation, chains, length))
    measured, values = mixing.mixing(series), series[0].numpy()
    ours = [measured.bulk, measured.spread, measured.tail, measured.rhat, mixing.standard_error(series)]
    theirs = [
        arviz.ess(values, method="bulk"),
        arviz.ess((values - values.mean()) ** 2, method="bulk"),
        arviz.ess(values, method="tail", prob=(0.05, 0.95)),
        arviz.rhat(values),
        arviz.mcse(values, method="mean"),
    ]
    np.testing.assert_allclose(torch.cat(ours), np.array([np.asarray(x).item() for x in theirs]), rtol=1e-6)


def test_nested_rhat_passes_short_stationary_chains_and_fails_unforgotten_starts(generator):
    series = autoregression(generator, 0.8, chains=1024, length=8)
    assert mixing.mixing(series).rhat > 1.2
    assert mixing.mixing(series, superchains=16).rhat < 1.01
    starts = torch.randn(16, generator=generator).repeat(64)[:, None]
    assert mixing.mixing(series + starts / 2, superchains=16).rhat > 1.05


def test_nested_rhat_of_a_worked_example():
    # Superchain means 2 and 7, so B = 12.5; each has chain means 2 apart and chains of variance 2, so W = 4.
    series = torch.tensor([[[0.0, 2], [5, 7], [2, 4], [7, 9]]])
    assert mixing.nested_rhat(series, 2).item() == pytest.approx((1 + 12.5 / 4) ** 0.5)


def test_a_missing_tail_is_named_and_healthy_draws_raise_no_alarm(generator):
    def alarms(values, score):
        return verdict.unexplored_tails(values, score, verdict.Coordinates([values], "x[{}]".format))

    draws = torch.randn(250, 16, 200, generator=generator, dtype=torch.float64)
    assert alarms(draws, -draws) == []
    cauchy = torch.empty_like(draws).cauchy_(generator=generator)
    assert alarms(cauchy, -2 * cauchy / (1 + cauchy**2)) == []
    draws[..., 7] = torch.special.ndtri(0.05 + 0.95 * torch.special.ndtr(draws[..., 7]))
    (sentence,) = alarms(draws, -draws)
    assert "tail of x[7]" in sentence


def test_the_collector_keeps_each_chains_first_draws_whatever_its_pace(generator):
    finished = torch.rand(90, 3, generator=generator) < torch.tensor([1.0, 0.5, 0.3])
    counts = finished.cumsum(0).float()[..., None]
    identity = Linear.diagonal(torch.zeros(1), torch.ones(1))
    state, engine = SimpleNamespace(point=Point(counts[0], None, None)), SimpleNamespace(ranks=ALONE)
    chains = SimpleNamespace(geometry=identity, state=state, engine=engine, gradients_per_tick=1)
    selection = Selection(Layout(torch.zeros(1), None), None)
    collector = Collector(chains, torch.arange(1), selection, "cpu", thin=2, skip=2)
    for done, count in zip(finished.split(7), counts.split(7), strict=True):
        reports = done.float()[..., None].expand(-1, -1, len(Report._fields))
        collector.add(Block(Point(count, count[..., 0], count), reports))
    assert collector.complete == int(counts[-1].min()) // 2 - 2
    assert torch.cat(collector.columns(4))[..., 0].T.tolist() == [[6, 8, 10, 12]] * 3
    assert collector.notes(4).totals.finished.unique().tolist() == [2]
    collector.halve()
    assert torch.cat(collector.columns(3))[..., 0].T.tolist() == [[8, 12, 16]] * 3
    assert collector.notes(3).gradients[:, 0].tolist() == [4, 4, 4]
