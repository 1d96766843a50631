"""`sample`: warmup and sampling in one call, of one posterior or of one for each observation."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Literal

import torch

from torchmc import options
from torchmc.kernels import Kernel
from torchmc.observations.survey import Survey
from torchmc.progress import Progress
from torchmc.result import Result
from torchmc.sampler import Sampler
from torchmc.sampling.conclusion import announced
from torchmc.warmup.plan import FlowOption


def sample(
    log_prob: Callable[..., Any],
    init: Any,
    *,
    constraints: Any = None,
    args: Any = (),
    observations: Any = None,
    batched: bool = False,
    with_gradient: bool = False,
    starts: Any = None,
    ess: int | None = None,
    draws: int | None = None,
    max_gradients: int | None = None,
    tune: int | None = None,
    chains: int | None = None,
    chunk_size: int | None = None,
    kernel: str | Kernel = "auto",
    flow: FlowOption = "auto",
    minibatch: Callable[[], Any] | None = None,
    compile: bool | Literal["auto"] = "auto",
    thin: int | None = None,
    keep: str | Iterable[str] | None = None,
    store_on: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60,
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Draw from the density proportional to `exp(log_prob(params, *args))`.

    Ctrl-C returns the draws so far. An exception during sampling carries them as `partial_result`.

    Args:
        log_prob: A function or module giving the log density of one point in constrained space.
        init: One such point, a tensor or a dict of them. It sets the structure, device and dtype.
        constraints: A `torch.distributions` constraint, or a dict of them by variable.
        args: Further arguments of `log_prob`.
        observations: A tensor, or a dict of them, with a leading axis N. Each row has its own posterior
            `log_prob(params, observation, *args)`, and draws are `[chain, draw, N, ...]`.
        batched: Whether `log_prob` takes a leading chain axis itself.
        with_gradient: Whether `log_prob` returns `(value, gradient)`, the gradient structured as `init`.
        starts: A start for each chain: as `init` with a leading chain axis, or a list of such points.
        ess: The effective draws wanted of every coordinate's centre and spread; 1,000 by default.
        draws: Or exactly this many draws a chain.
        max_gradients: The sampling budget; by default 5,000 for each draw asked.
        tune: Warmup ticks, each one gradient a chain; by default warmup ends when it has settled.
        chains: The number of chains; 16 by default, or 8 for each observation.
        chunk_size: Evaluate `log_prob` for this many chains at a time, to save memory.
        kernel: "auto", "ghmc", "walnuts" or a kernel object.
        flow: "auto" fits a flow if it pays. Or True, False, or a zuko flow to train.
        minibatch: Returns a minibatch's `args`, under which `log_prob` is unbiased, to fit the flow on.
        compile: "auto" compiles once the work left pays for it. Or True or False.
        thin: Keep one transition in this many; by default as many as leaves the draws nearly independent.
        keep: The variables to return; all by default.
        store_on: The device that holds the draws, such as "cpu"; that of `init` by default.
        checkpoint: A file to save the run in. If it exists, the run resumes from it.
        checkpoint_every: Seconds between saves.
        seed: Seeds a private random stream.
        progress: Whether to show a bar on standard error.
    """
    setup = {
        "constraints": constraints,
        "args": args,
        "batched": batched,
        "with_gradient": with_gradient,
        "starts": starts,
        "tune": tune,
        "chains": chains,
        "chunk_size": chunk_size,
        "kernel": kernel,
        "flow": flow,
        "minibatch": minibatch,
        "compile": compile,
        "seed": seed,
        "progress": progress,
    }
    asked = ess, draws, max_gradients, thin, keep, store_on
    if observations is not None:
        if checkpoint is not None:
            raise ValueError(
                "checkpoint does not work with observations. Sample them in parts, and save each."
            )
        return announced(Survey(log_prob, init, observations, setup, asked).run())
    sampler = Sampler(log_prob, init, **setup)
    request = options.request(sampler._chains, *asked)
    # As `Sampler.run`, less recording a model that has only just been recorded.
    with sampler._full_precision(), closing(Progress(progress)) as bar:
        result = sampler._run(bar, request, sampler._checkpoint(checkpoint, checkpoint_every, request))
    return announced(result)
