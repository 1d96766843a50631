"""What the statistical studies share: options, and runs spread over the cores."""

import argparse
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import torchmc
from benchmarks.targets import Target
from torchmc.execution import xla

ROUTES = {"auto": "auto", "uncompiled": False, "xla": True, "inductor": True}  # The value of `compile`.


def parser(description: str | None, targets: Iterable[str] = ()) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--workers", type=int, default=os.cpu_count())
    if targets:
        options.add_argument("--targets", nargs="+", default=list(targets))
        options.add_argument("--posteriordb", type=Path, help="the folder that holds posterior_database/")
    return options


def add_routes(options: argparse.ArgumentParser) -> None:
    options.add_argument("--route", choices=ROUTES, default="auto", help="how the ticks are run")


def _prepare_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torchmc.ConvergenceWarning)  # Studies report `converged` themselves.


def in_parallel[Job, Outcome](
    function: Callable[[Job], Outcome], jobs: Iterable[Job], workers: int
) -> Iterator[Outcome]:
    with multiprocessing.get_context("spawn").Pool(workers, _prepare_worker) as pool:
        yield from pool.imap(function, jobs)


def run(
    target: Target, dtype: torch.dtype = torch.float64, route: str = "auto", **options: Any
) -> torchmc.Result:
    log_prob, init, constraints = target.for_torch(dtype)
    options = {"constraints": constraints, "progress": False, "compile": ROUTES[route]} | options
    with patch.object(xla, "installed", (lambda: False) if route == "inductor" else xla.installed):
        return torchmc.sample(log_prob, init, **options)


def arrays(result: torchmc.Result) -> dict[str, np.ndarray]:
    return {name: values.double().numpy() for name, values in result.draws.items()}


def gradients(result: torchmc.Result) -> int:
    return sum(result.gradient_evaluations.values())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
