"""The wide set's transforms, its errors against references, and how the race counts a loss."""

from statistics import NormalDist

import numpy as np
import pytest
import torch
from torch.distributions import biject_to

from benchmarks.race.records import Record, Results
from benchmarks.race.table import markdown
from benchmarks.targets import load
from benchmarks.targets.namespace import torch_namespace
from benchmarks.targets.parameters import above, corr_cholesky, interval, simplex
from benchmarks.targets.program import assemble
from benchmarks.wide.summary import errors_against, summarise, tail_errors


@pytest.mark.parametrize("parameter", [above(0.5, 3), interval(-10, 20, 3), simplex(5), corr_cholesky(4)])
def test_peers_get_the_coordinates_that_torchmc_samples(parameter):
    transform, xp = biject_to(parameter.torch_constraint()), torch_namespace(torch.float64)
    offsets = []
    for free in torch.tensor(np.random.default_rng(0).normal(size=(3, parameter.size))):
        value, log_jacobian = parameter.constrain(xp, free)
        torch.testing.assert_close(value, transform(free))
        np.testing.assert_allclose(parameter.unconstrain(value.numpy()), free)
        offsets.append(log_jacobian - transform.log_abs_det_jacobian(free, value).sum())
    assert np.ptp(offsets) < 1e-10


def test_stans_columns_are_assembled_by_index_and_not_by_order():
    columns = {f"L.{i}.{j}": np.full(4, 100 * i + j) for j in range(1, 12) for i in (1, 2)}
    arrays = assemble(columns | {"mu": np.zeros(4), "theta[2]": np.ones(4), "theta[1]": np.zeros(4)})
    np.testing.assert_array_equal(arrays["L"][0], 100 * np.arange(1, 3)[:, None] + np.arange(1, 12))
    np.testing.assert_array_equal(arrays["theta"], [[0, 1]] * 4)
    assert arrays["mu"].shape == (4,)


def test_errors_pass_right_draws_and_locate_wrong_ones():
    rng = np.random.default_rng(0)
    reference, draws = summarise(rng.normal(size=(4, 5000, 3))), rng.normal(size=(4, 1000, 3))
    assert max(errors_against(reference, draws).values()) < 4
    errors = errors_against(reference, draws * [1, 1.2, 1] + [0, 0, 0.2])
    assert errors["variance", 1] > 6 and errors["mean", 2] > 6 and errors["mean", 1] < 4


def test_a_tail_that_was_never_reached_is_a_large_error():
    draws = np.random.default_rng(0).normal(0, 3, (4, 1000, 11))
    assert max(tail_errors(load("funnel"), draws).values()) < 4
    cut = draws.clip(min=NormalDist(0, 3).inv_cdf(0.1))
    assert tail_errors(load("funnel"), cut)["exact 5% point", 0] > 6


def test_a_target_without_a_right_answer_lowers_the_mean(tmp_path):
    results = Results(tmp_path / "race.jsonl")
    results.add(Record("banana", "torchmc_cold", 0, "right", {"cold": 1.0}))
    results.add(Record("banana", "numpyro", 0, "right", {"cold": 10.0}))
    results.add(Record("funnel", "torchmc_cold", 0, "timed out"))
    results.add(Record("funnel", "numpyro", 0, "wrong", {"cold": 10.0}))
    assert "| Cold seconds against the best peer | 1x | 2 | 10x | banana, 10x | funnel |" in markdown(results)
