"""One rank of a test: `python -m tests.rank SCENARIO FOLDER`, under torchrun's environment variables."""

import datetime
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import zuko
from torch import distributed
from torch.distributions import Cauchy, Normal

import torchmc
from tests.checks import SCHOOLS, sample, standard_normal
from torchmc.execution.engine import Engine
from torchmc.execution.ranks import Ranks
from torchmc.sampling.run import Run


def refusal(job):
    try:
        job()
    except ValueError as error:
        return str(error)


def workflows(group, folder):
    def shifted(x, centre):
        return standard_normal(x - centre)

    def two_modes(x):
        return torch.logaddexp(Normal(8, 0.5).log_prob(x).sum(), (x - x.exp()).sum() + 1)

    def inside_ticks(*args):
        with patch.object(Ranks, "_call", side_effect=AssertionError("communication inside a block")):
            return run(*args)

    run, zeros, rank = Engine.run, torch.zeros(2), group.rank()
    # Other thread counts round differently, which must not part the ranks.
    torch.set_num_threads(1 + rank)
    with patch.object(Engine, "run", inside_ticks):
        schools = sample(**SCHOOLS, group=group, ess=4000)
    torch.set_num_threads(1)
    schools.save(folder / f"schools{rank}.pt")
    sampler = torchmc.Sampler(shifted, zeros, args=zeros, group=group, progress=False, seed=0)
    steps = [sampler.step(zeros + centre / 20) for centre in range(21)]
    with patch("torchmc.adaptation.elbo._ELBO_STEPS", 20):
        flow = zuko.flows.MAF(2, transforms=1, hidden_features=[8], activation=torch.nn.ELU)
        trained = torchmc.Sampler(standard_normal, zeros, flow=flow, group=group, progress=False, tune=200)
        trained.warmup()
    smc = torchmc.sample_smc(two_modes, Normal(zeros, 8), particles=1024, group=group, seed=0, progress=False)
    apart = {"starts": torch.tensor([1.0, 1, -1, -1]), "tune": 100, "draws": 300, "group": group}
    return {
        "schools": schools.gather(),
        "own": schools,
        "heavy": sample(lambda x: Cauchy(0, 1).log_prob(x).sum(), zeros, group=group, chains=256).gather(),
        "step": steps[-1],
        "stepped": sampler.run().gather(),
        "tuning": sampler.state_dict()["content"]["tuned"]["geometry"],
        "flow": trained.state_dict()["content"]["tuned"]["geometry"]["outer"]["inner"]["weights"],
        "smc": (smc.draws.shape, smc.gather()),
        "apart": sample(lambda x: -((x.abs() - 1) * 30).square(), 1.0, **apart).warnings,
        "refusals": [
            refusal(lambda: sample(shifted, zeros, args=zeros + rank, group=group)),
            refusal(lambda: sample(standard_normal, zeros, group=group, draws=100 + rank)),
            refusal(lambda: sample(standard_normal, zeros, chains=5, group=group)),
            refusal(lambda: sample(shifted, zeros, observations=zeros, group=group)),
            refusal(lambda: sample(lambda x: standard_normal(x) - 1e8, zeros, group=group)),
        ],
    }


def failures(group, folder):
    """What each rank raises when only one of them meets an error."""

    def raised(job):
        try:
            job()
        except Exception as error:
            return type(error).__name__, str(error), hasattr(error, "partial_result")

    def failing_on(rank, after):
        def log_prob(x):
            calls.append(x.sum().item())
            if group.rank() == rank and len(calls) > after:
                raise KeyError("typo")
            return -x.square().sum(1) / 2

        calls = []
        return lambda: sample(log_prob, torch.zeros(2), batched=True, draws=3000, group=group)

    def near_only(x):
        if x.abs().max() > 1e4:
            raise OverflowError
        return -torch.log1p(x.square()).sum(1) * 3

    def plain(**options):
        return lambda: sample(**SCHOOLS, group=group, **options)

    outcomes = [raised(failing_on(rank, after)) for rank in (0, 1) for after in (0, 15, 900)]
    with patch("torchmc.warmup.explore.fit_linear", side_effect=MemoryError("no room")):
        outcomes.append(raised(plain()))
    (folder / "file").touch()
    outcomes.append(raised(plain(checkpoint=folder / "file" / "run.pt")))
    return outcomes, sample(near_only, torch.zeros(2), batched=True, group=group).converged


def long_run(group, folder, mishap=None, checkpoint="run.pt"):
    def advance(*args):
        blocks.append(None)
        if mishap and group.rank() == 1 and len(blocks) == 3:
            mishap()
        real(*args)

    real, blocks = Run.advance, []
    with patch.object(Run, "advance", advance):
        saving = {"checkpoint": folder / checkpoint, "checkpoint_every": 0}
        return sample(**SCHOOLS, group=group, draws=1200, **saving).draws, len(blocks)


SCENARIOS = {
    "workflows": workflows,
    "failures": failures,
    "dies": lambda *args: long_run(*args, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "stalls": lambda *args: long_run(*args, lambda: time.sleep(100)),
    "resumes": lambda *args: (long_run(*args), long_run(*args, checkpoint="unbroken.pt")),
}

if __name__ == "__main__":
    scenario, folder = sys.argv[1], Path(sys.argv[2])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torchmc.ConvergenceWarning)
    distributed.init_process_group("gloo")
    timeout = datetime.timedelta(seconds=10 if scenario == "stalls" else 120)
    group = distributed.new_group(timeout=timeout)
    torch.save(SCENARIOS[scenario](group, folder), folder / f"{scenario}{group.rank()}.pt")
    del group
    distributed.destroy_process_group()
