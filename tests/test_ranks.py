"""Two real processes on loopback."""

import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import torchmc
from tests.checks import SCHOOLS_LOG_TAU_TAILS, assert_mean, assert_moments, standard_normal

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(scenario, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared["GLOO_SOCKET_IFNAME"] = LOOPBACK
    command, root = [sys.executable, "-m", "tests.rank", scenario, str(folder)], Path(__file__).parents[1]
    return [
        subprocess.Popen(command, env=shared | {"RANK": rank}, cwd=root, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]


def outcomes(scenario, folder):
    ranks = launch(scenario, folder)
    errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "\n".join(errors)
    return [torch.load(folder / f"{scenario}{rank}.pt", weights_only=False) for rank in (0, 1)]


def test_two_ranks_share_tuning_and_verdicts_but_not_chains(tmp_path):
    first, second = outcomes("workflows", tmp_path)
    own = [torchmc.Result.load(tmp_path / f"schools{rank}.pt") for rank in (0, 1)]
    assert own[0].draws["mu"].shape == own[1].draws["mu"].shape and len(own[0].draws["mu"]) == 8
    assert torch.corrcoef(torch.stack([part.draws["mu"].flatten() for part in own]))[0, 1].abs() < 0.1
    assert (own[0].choices, own[0].gradient_evaluations) == (own[1].choices, own[1].gradient_evaluations)
    schools = first["schools"]
    assert torch.equal(schools.draws["mu"], torch.cat([part.draws["mu"] for part in own]))
    assert schools.converged and len(schools.stats["step_size"].unique()) == 1
    assert 4000 <= min(row["ess_bulk"] for row in schools.summary().rows.values()) < 8000
    assert_mean(schools.draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0], 0.05)

    assert first["heavy"].converged and len(first["heavy"].draws) == 256
    assert_mean(first["heavy"].draws.abs() > 6.314, 0.1)
    assert first["step"].shape == (8, 2) and not torch.equal(first["step"], second["step"])
    assert_moments(first["stepped"].draws, 1, 1)
    assert torch.equal(first["tuning"]["scale"], second["tuning"]["scale"])
    torch.testing.assert_close(first["flow"], second["flow"], rtol=0, atol=0)

    shape, smc = first["smc"]
    assert shape == (8, 64, 2) and smc.converged and smc.log_evidence == second["smc"][1].log_evidence
    assert abs(smc.log_evidence - math.log(1 + math.e)) < 0.1
    assert_mean(smc.draws[..., 0] > 4, 1 / (1 + math.e))

    # Each rank's own chains agree, so only pooled diagnostics can see the two modes.
    assert first["apart"] == second["apart"] and "chains disagree" in first["apart"][0]
    causes = "ranks differ", "ranks differ", "cannot share 5", "need no group", "Use float64"
    for outcome in first, second:
        assert all(cause in text for cause, text in zip(causes, outcome["refusals"], strict=True))


def test_an_error_on_one_rank_is_raised_on_all_and_leaves_them_in_step(tmp_path):
    (first, sound), (second, also_sound) = outcomes("failures", tmp_path)
    causes = [(0, "KeyError")] * 3 + [(1, "KeyError")] * 3 + [(0, "MemoryError"), (0, "FileExistsError")]
    for (rank, cause), *both in zip(causes, first, second, strict=True):
        own, told = both[rank], both[1 - rank]
        assert own[0] == cause and told[:2] == ("RuntimeError", f"Rank {rank} raised {cause}: {own[1]}")
    assert first[2][2] and second[2][2] and sound and also_sound


@pytest.mark.parametrize("mishap", ["dies", "stalls"])
def test_a_lost_rank_ends_the_other_and_the_run_resumes(mishap, tmp_path):
    survivor, victim = launch(mishap, tmp_path)
    error = survivor.communicate(timeout=90)[1]
    victim.kill()
    victim.communicate()
    assert survivor.returncode and "lost touch with another rank" in error
    if mishap == "dies":
        for (resumed, blocks), (unbroken, all_blocks) in outcomes("resumes", tmp_path):
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
            assert blocks == all_blocks - 2


def test_nothing_keeps_a_destroyed_group_alive(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        sampler = torchmc.Sampler(standard_normal, torch.zeros(2), group=distributed.group.WORLD, seed=0)
        result = sampler.run()
    finally:
        distributed.destroy_process_group()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        result.gather()
