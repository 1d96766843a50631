"""The user's process is left as it was found."""

import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import distributions as dist

from tests.checks import SCHOOLS, assert_moments, sample, standard_normal
from torchmc.model.cache import Cache

SETTINGS_SURVIVE = """
import random, numpy, torch
torch.set_num_threads(3)
torch.distributions.Distribution.set_default_validate_args({validate})

def settings():
    streams = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
    return streams, modes, torch.distributions.Distribution._validate_args

before = settings()
import torchmc
assert settings() == before
torchmc.sample(lambda x: (x - x.exp()).sum(), torch.zeros(2), flow=not {compile}, compile={compile})
assert settings() == before
"""


@pytest.mark.parametrize(("validate", "compile"), [(True, True), (False, False)])
def test_importing_and_sampling_change_no_setting(validate, compile):
    subprocess.run(
        [sys.executable, "-c", SETTINGS_SURVIVE.format(validate=validate, compile=compile)], check=True
    )


def test_a_plain_run_waits_for_none_of_the_slow_imports():
    code = """
import sys; from tests.checks import *
sample(**SCHOOLS)
sample(lambda x: torch.distributions.Bernoulli(logits=x).log_prob(torch.eye(2)).sum(), torch.zeros(2))
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True)
    assert "torchmc" in imported.split() and not {"sympy", "torch._dynamo", "arviz", "xarray", "jax"} & set(
        imported.split()
    )


def test_threads_give_the_draws_that_they_give_alone(monkeypatch):
    def walled():
        return sample(lambda x: dist.Exponential(2.0).log_prob(x), torch.tensor(1.0)).draws

    def schools():
        return sample(**SCHOOLS).draws

    monkeypatch.setattr(dist.Distribution, "_validate_args", False)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda job: job(), [walled, schools, schools]))
    torch.testing.assert_close(together, [walled(), schools(), schools()], rtol=0, atol=0)
    assert_moments(together[0], 0.5, 0.25)
    assert dist.Distribution._validate_args is False


@pytest.mark.filterwarnings("ignore::torchmc.ConvergenceWarning")
def test_memory_is_flat_over_many_runs_of_ever_new_models(monkeypatch):
    for cache in [item for item in gc.get_objects() if type(item) is Cache]:
        monkeypatch.setattr(cache, "_capacity", 8)
        monkeypatch.setattr(cache, "_values", {})

    def held_after(runs):
        for run in runs:
            sample(lambda x, shift=float(run): standard_normal(x - shift), torch.zeros(2), tune=0, draws=1)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects()), tracemalloc.get_traced_memory()[
            0
        ]

    tracemalloc.start()
    try:
        (tensors, size), (later_tensors, later_size) = held_after(range(20)), held_after(range(20, 50))
    finally:
        tracemalloc.stop()
    assert later_tensors <= tensors and later_size < size + 30 * 2000
