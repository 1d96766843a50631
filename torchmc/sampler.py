"""`Sampler` and `sample`: the public faces of one posterior's pipeline, or of a survey of many."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

import torch

from torchmc import options
from torchmc.kernels import Kernel
from torchmc.model.layout import Parameters
from torchmc.model.precision import full_precision
from torchmc.observations.survey import Survey
from torchmc.pipeline import Pipeline
from torchmc.progress import Progress
from torchmc.results.result import Result
from torchmc.results.storage import stamp, unstamp
from torchmc.sampling.conclusion import announced
from torchmc.warmup.choices import FlowOption


class Sampler:
    """Persistent chains on one model. It takes the set-up options of `sample`.

    Args:
        adapt: Whether `step` retunes slowly while the model changes, and for 32 steps after.
    """

    def __init__(
        self,
        log_prob: Callable[..., Any],
        init: Any,
        *,
        constraints: Any = None,
        args: Any = (),
        observations: Any = None,
        batched: bool = False,
        with_gradient: bool = False,
        starts: Any = None,
        tune: int | None = None,
        chains: int | None = None,
        chunk_size: int | None = None,
        kernel: str | Kernel = "auto",
        flow: FlowOption = "auto",
        minibatch: Callable[[], Any] | None = None,
        adapt: bool = True,
        compile: bool | Literal["auto"] = "auto",
        group: Any = None,
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        setup = options.Setup(
            log_prob=options.log_prob(log_prob),
            init=init,
            constraints=constraints,
            args=options.arguments(args),
            batched=options.switch("batched", batched),
            with_gradient=options.switch("with_gradient", with_gradient),
            starts=starts,
            tune=options.ticks("tune", tune, least=0),
            chains=options.count("chains", chains),
            chunk_size=options.count("chunk_size", chunk_size),
            kernel=options.kernel(kernel),
            flow=options.flow(flow),
            minibatch=options.minibatch(minibatch, flow),
            adapt=options.switch("adapt", adapt),
            compile=options.switch("compile", compile, "auto"),
            group=options.group(group),
            seed=options.seed(seed),
        )
        self._shown = options.switch("progress", progress) and (group is None or group.rank() == 0)
        self._core = Pipeline(setup) if observations is None else Survey(setup, observations)

    def warmup(self, *args: Any) -> None:
        """Move the chains to the posterior and tune them, starting from any earlier tuning that still suits.

        `args`, if given, replace the model's.
        """
        with self._working() as progress, self._core.ranks.together():
            self._core.renew(args)
            self._core.warm_up(progress)

    def step(self, *args: Any) -> Parameters:
        """One complete transition of every chain under the model as it is now.

        Returns `[chain, ...]`, or `[chain, N, ...]` with observations.
        """
        with self._working(shown=not self._core.warm) as progress, self._core.ranks.together():
            self._core.renew(args)
            return self._core.layout.constrain(self._core.step(progress))[0]

    def run(
        self,
        *,
        ess: int | None = None,
        draws: int | None = None,
        max_gradients: int | None = None,
        thin: int | None = None,
        keep: str | Iterable[str] | None = None,
        store_on: torch.device | str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60,
    ) -> Result:
        """Sample until `ess` effective draws, or for exactly `draws` draws a chain."""
        request = options.request(self._core.chains, ess, draws, max_gradients, thin, keep, store_on)
        with self._working(shown=False), self._core.ranks.together():
            self._core.renew(())
        return announced(self._run(request, checkpoint, checkpoint_every))

    def state_dict(self) -> dict[str, Any]:
        """Chains, tuning and random stream, as plain tensors and numbers."""
        return stamp("sampler state", self._core.state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave, on a sampler with the same variables and number of chains."""
        with self._working(shown=False):
            self._core.restore(unstamp("sampler state", state, "This state dict"))

    @contextmanager
    def _working(self, shown: bool = True) -> Iterator[Progress]:
        with full_precision(self._core.layout.origin.device), closing(Progress(self._shown and shown)) as bar:
            yield bar

    def _run(self, request: options.Request, path: Any, every: Any) -> Result:
        with self._working() as progress:
            return self._core.run(progress, request, self._core.checkpoint(path, every, request))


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
    group: Any = None,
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
        chains: The number of chains; by default 16, up to 2,048 on CUDA, or 8 for each observation.
        chunk_size: Evaluate `log_prob` for this many chains at a time, to save memory.
        kernel: "auto", "ghmc", "walnuts" or a kernel object.
        flow: "auto" fits a flow if it pays. Or True, False, or a zuko flow to train.
        minibatch: Returns a minibatch's `args`, under which `log_prob` is unbiased, to fit the flow on.
        compile: "auto" compiles once the work left pays for it. Or True or False.
        group: A `torch.distributed` process group, whose ranks all make this call and share the chains.
        thin: Keep one transition in this many; by default as many as leaves the draws nearly independent.
        keep: The variables to return; all by default.
        store_on: The device that holds the draws, such as "cpu"; that of `init` by default.
        checkpoint: A file to save the run in. If it exists, the run resumes from it.
        checkpoint_every: Seconds between saves.
        seed: Seeds a private random stream.
        progress: Whether to show a bar on standard error.
    """
    sampler = Sampler(
        log_prob,
        init,
        constraints=constraints,
        args=args,
        observations=observations,
        batched=batched,
        with_gradient=with_gradient,
        starts=starts,
        tune=tune,
        chains=chains,
        chunk_size=chunk_size,
        kernel=kernel,
        flow=flow,
        minibatch=minibatch,
        compile=compile,
        group=group,
        seed=seed,
        progress=progress,
    )
    # As `Sampler.run`, less recording a model that has only just been recorded.
    request = options.request(sampler._core.chains, ess, draws, max_gradients, thin, keep, store_on)
    return announced(sampler._run(request, checkpoint, checkpoint_every))
