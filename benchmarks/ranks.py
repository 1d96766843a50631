"""Throughput of all ranks against the first alone, one thread each, and the bytes that a rank sends.

Run it as `torchrun --standalone --nproc-per-node 2 -m benchmarks.ranks`.
"""

import time
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed

import torchmc
from benchmarks import study
from benchmarks.targets import load
from torchmc.execution.ranks import Ranks

DRAWS, REPEATS = 150, 3


def _kernel_regression() -> tuple:
    """A Gaussian process on 200 points, whose covariance each chain must build and factorise."""
    x = torch.linspace(0, 20, 200)
    y, squares = (
        x.sin() + torch.randn(200, generator=torch.Generator().manual_seed(0)) / 2,
        (x - x[:, None]) ** 2,
    )

    def log_prob(p: torch.Tensor) -> torch.Tensor:
        covariance = p[0].exp() / (1 + squares * p[1].exp()) + torch.eye(200) * p[2].exp()
        return torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y) - p.square().sum() / 2

    return log_prob, torch.zeros(3)


MODELS = {
    "Gaussian process, 200 points": _kernel_regression,
    "Logistic, 100,000 rows": lambda: load("logistic").for_torch(torch.float32)[:2],
}


def _sent(collective: Any, args: tuple) -> int:
    """The payload that this rank gives to one collective."""
    payload = (
        args[0] if collective in (distributed.all_reduce, distributed.broadcast_object_list) else args[1]
    )
    return payload.nbytes if isinstance(payload, torch.Tensor) else len(payload[0] or b"")


def _measure(model: str, group: Any) -> tuple[float, float, int, int]:
    """Warmup's seconds, sampling's gradients a second, and the bytes sent in each."""
    sent, call = [], Ranks._call

    def counted(ranks: Ranks, collective: Any, *args: Any, **options: Any) -> None:
        sent.append(_sent(collective, args))
        call(ranks, collective, *args, **options)

    log_prob, init = MODELS[model]()
    sampler = torchmc.Sampler(log_prob, init, chains=16, group=group, compile=False, seed=0, progress=False)
    with patch.object(Ranks, "_call", counted):
        start = time.perf_counter()
        sampler.warmup()
        middle, calls = time.perf_counter(), len(sent)
        gradients = sampler.run(draws=DRAWS).gradient_evaluations["sampling"]
    return middle - start, gradients / (time.perf_counter() - middle), sum(sent[:calls]), sum(sent[calls:])


def main() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    if first := distributed.get_rank() == 0:
        study.print_header("Density", "Warmup speed-up", "Sampling speed-up", "Warmup, kB", "Sampling, kB")
    for model in MODELS:
        pairs = []
        for _ in range(REPEATS):
            alone = _measure(model, None) if first else None
            distributed.barrier()
            pairs.append((alone, _measure(model, distributed.group.WORLD)))
        if first:
            warmup = median(alone[0] / together[0] for alone, together in pairs)
            sampling = median(together[1] / alone[1] for alone, together in pairs)
            study.print_row(
                model, f"{warmup:.2f}", f"{sampling:.2f}", *(size // 1000 for size in pairs[0][1][2:])
            )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
