"""What is done with a result afterwards must not mislead."""

import random
import stat

import numpy as np
import pytest
import scipy.stats
import torch

import torchmc
from tests.checks import assert_moments, sample, standard_normal


def named(*names):
    init = {name: torch.zeros(2 if name in ("a", "x") else ()) for name in names}
    return sample(lambda p: sum(map(standard_normal, p.values())), init)


@pytest.fixture(scope="module")
def result():
    return named("a", "b")


NOISES = {
    "numpy": lambda _: np.random.normal(),
    "numpy generator": lambda own: own.normal(),
    "fresh generator": lambda _: np.random.default_rng(random.getrandbits(32)).normal(),
    "python": lambda _: random.gauss(),
    "scipy": lambda _: scipy.stats.norm.rvs(),
    "torch": lambda _: torch.randn(()),
}


@pytest.mark.parametrize("source", NOISES)
def test_map_draws_new_noise_for_every_draw(result, source):
    np.random.seed(0)
    random.seed(0)
    own = np.random.default_rng(0)
    noise = result.map(lambda p: 0 * p["b"] + NOISES[source](own))
    assert len(noise.unique()) > 0.99 * noise.numel()
    assert_moments(noise, 0, 1)


def test_map_keeps_fractions_after_a_whole_number_and_leaves_the_draws(result):
    before = result.draws["b"].clone()
    first = before[0, 0].item()
    mapped = result.map(lambda p: 0 if p["b"] == first else p["b"].mul_(2))
    assert torch.equal(mapped, (2 * before).where(before != first, 0))
    assert torch.equal(result.draws["b"], before)


@pytest.mark.parametrize("name", ["draw", "chain"])
def test_a_variable_named_as_an_axis_is_refused_with_a_way_out(name):
    result = named(name, "b")
    with pytest.raises(ValueError, match=rf"result.draws.pop\('{name}'\)"):
        result.to_arviz()
    result.draws["tie"] = result.draws.pop(name)
    assert set(result.to_arviz().posterior.data_vars) == {"tie", "b"}


def test_no_name_takes_the_place_of_another(result):
    odd = named("a", "a_dim_0", "x", "x[0]")
    posterior = odd.to_arviz().posterior
    assert all(np.array_equal(posterior[name], values) for name, values in odd.draws.items())
    summary = odd.summary()
    assert summary["'x[0]'"]["mean"] == pytest.approx(odd.draws["x[0]"].double().mean().item())
    assert summary["x[0]"]["mean"] == pytest.approx(odd.draws["x"][..., 0].double().mean().item())
    for options in {"dims": {"a": ["b"]}}, {"dims": {"a": ["draw"]}}, {"derived": {"b": result.draws["a"]}}:
        with pytest.raises(ValueError, match=r"'(b|draw)'"):
            result.to_arviz(**options)
    assert {"lp", "own"} <= set(result.to_arviz(sample_stats={"own": result.draws["b"]}).sample_stats)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_flipped_bit_is_refused_or_harmless(result, tmp_path, checksums):
    path, refused = tmp_path / "result.pt", 0
    torch.serialization.set_crc32_options(checksums)
    try:
        result.save(path)
        assert torch.serialization.get_crc32_options() is checksums
    finally:
        torch.serialization.set_crc32_options(True)
    content, rng = path.read_bytes(), random.Random(0)
    ends = [*range(0, 1500, 11), *range(len(content) - 1500, len(content), 7)]
    for place in [*ends, *rng.sample(range(len(content)), 100)]:
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = torchmc.Result.load(path)
        except ValueError:
            refused += 1
        else:
            torch.testing.assert_close(
                (loaded.draws, loaded.stats), (result.draws, result.stats), rtol=0, atol=0
            )
    assert refused > 100


def test_saving_follows_a_link_and_keeps_the_files_mode(result, tmp_path):
    target, link = tmp_path / "store" / "result.pt", tmp_path / "latest.pt"
    target.parent.mkdir()
    target.touch(0o600)
    link.symlink_to(target)
    result.save(link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert torch.equal(torchmc.Result.load(target).draws["a"], result.draws["a"])
    with pytest.raises(ValueError, match="not an ordinary file"):
        result.save(tmp_path)
