import io

import pytest
import torch

import torchmc
from tests.checks import SCHOOLS, assert_moments, standard_normal


def sampler(log_prob, init, **options):
    return torchmc.Sampler(log_prob, init, **({"seed": 0, "progress": False} | options))


def steps(chains, count, *args):
    return torch.stack([chains.step(*args) for _ in range(count)], 1)


@pytest.mark.parametrize("kernel", ["ghmc", "walnuts"])
def test_steps_follow_new_arguments_and_changed_closures(kernel):
    settings = {"scale": 1.0}
    chains = sampler(
        lambda x, centre: standard_normal((x - centre) / settings["scale"]),
        torch.zeros(2),
        args=(torch.zeros(2),),
        kernel=kernel,
    )
    chains.warmup()
    assert_moments(steps(chains, 60), 0, 1)
    settings["scale"] = 0.7
    assert_moments(steps(chains, 80, torch.ones(2))[:, 20:], 1, 0.49)


@pytest.mark.parametrize("kernel", ["auto", "walnuts"])
def test_a_saved_state_resumes_identically(kernel):
    first = sampler(**SCHOOLS, kernel=kernel)
    first.run()
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second = sampler(**SCHOOLS, kernel=kernel, seed=1)
    second.load_state_dict(torch.load(file, weights_only=True))
    torch.testing.assert_close(first.step(), second.step(), rtol=0, atol=0)
    torch.testing.assert_close(first.run(draws=400).draws, second.run(draws=400).draws, rtol=0, atol=0)


def test_a_state_of_another_shape_is_refused():
    first = sampler(standard_normal, torch.zeros(2))
    first.warmup()
    with pytest.raises(ValueError, match="16 chains of 2 coordinates"):
        sampler(standard_normal, torch.zeros(3)).load_state_dict(first.state_dict())
