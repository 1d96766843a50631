"""Thinning, kept variables, chunks and pages."""

import pytest
import torch
from torch.distributions import constraints

import torchmc
from tests.checks import SCHOOLS, assert_moments, sample, standard_normal
from torchmc.sampling import pages


def test_thinning_keeps_every_third_transition():
    def run(thin):
        return sample(standard_normal, torch.zeros(2), draws=300, thin=thin)

    every, third = run(1), run(3)
    assert third.draws.shape == every.draws.shape and third.stats["n_steps"].median() == 3
    assert any(
        torch.equal(third.draws[:, :50], every.draws[:, first : first + 150 : 3]) for first in range(9)
    )


@pytest.mark.parametrize("keep", ["tau", ["tau"], ("tau", "tau")])
def test_keeping_one_variable_changes_no_draw(keep):
    kept = sample(**SCHOOLS, keep=keep, store_on="cpu").draws
    assert list(kept) == ["tau"] and torch.equal(kept["tau"], sample(**SCHOOLS).draws["tau"])


def test_a_large_dropped_variable_is_not_stored_but_still_judged(monkeypatch):
    def log_prob(p):
        return standard_normal(p["a"]) + standard_normal(p["large"].abs() * 10 - 20) - p["scale"]

    widths, real = [], pages.Pages.__init__
    monkeypatch.setattr(pages.Pages, "__init__", lambda *args: widths.append(args[2]) or real(*args))
    init = {"large": torch.zeros(2000), "a": 0.0, "scale": 1.0}
    with pytest.warns(torchmc.ConvergenceWarning, match=r"large\[\d+\]"):
        result = sample(
            log_prob,
            init,
            constraints={"scale": constraints.positive},
            keep="a",
            tune=100,
            draws=50,
            chains=4,
        )
    assert result.draws["a"].shape == (4, 50) and widths[0] < 800


def test_chunks_bound_the_batch():
    sizes = set()

    def log_prob(x):
        sizes.add(len(x) + 0 * int(x.sum() > 0))  # The branch forces real calls.
        return (x - x.exp()).sum(1)

    assert_moments(sample(log_prob, torch.zeros(2), batched=True, chunk_size=6, flow=True).draws.exp(), 1, 1)
    assert max(sizes) == 6
    assert_moments(sample(standard_normal, torch.zeros(2), chunk_size=6).draws, 0, 1)


def test_the_size_of_pages_changes_no_draw(monkeypatch):
    def run():
        kernel = torchmc.GHMC(dynamics="gaussian")
        return sample(lambda x: (x - x.exp()).sum(), torch.zeros(2), kernel=kernel, flow=False)

    whole = run()
    monkeypatch.setattr(pages, "_LONGEST_PAGE", 6)
    paged = run()
    torch.testing.assert_close((paged.draws, paged.stats), (whole.draws, whole.stats), rtol=0, atol=0)
    assert paged.draws.is_contiguous()


@pytest.mark.parametrize("slots", [5, 12, 13, 20])
def test_halved_pages_hold_the_odd_slots(monkeypatch, slots):
    monkeypatch.setattr(pages, "_LONGEST_PAGE", 4)
    rows, store = torch.arange(slots * 6.0).view(slots, 3, 2), pages.Pages(3, 2, torch.zeros(0))
    store.write(torch.arange(slots * 3), rows.flatten(0, 1))
    assert torch.equal(torch.cat(store.between(1, slots)), rows[1:])
    store.pages = store.halved()
    assert torch.equal(torch.cat(list(store.drain(0, slots // 2))), rows[1::2]) and not store.pages
