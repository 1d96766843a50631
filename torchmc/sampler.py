"""The public entry points: `Sampler`, and `sample`, which is made of it."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from torchmc import options
from torchmc.diagnostics.monitor import ESS_PER_CHAIN
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel
from torchmc.model.density import Model
from torchmc.model.layout import Layout, Parameters
from torchmc.model.starts import disperse, examine
from torchmc.progress import Progress
from torchmc.result import ConvergenceWarning, Result
from torchmc.sampling.conclusion import conclude
from torchmc.sampling.run import Run
from torchmc.snapshot import restore_tuned, snapshot_tuned
from torchmc.storage import stamp, unstamp
from torchmc.trees import each
from torchmc.warmup.plan import FlowOption, Tuned, flow_slices, retune, warm_up
from torchmc.warmup.window import Allowance

_DEFAULT_CHAINS = 16
# With this many chains each is short, so groups share a start and R-hat is the nested one.
_MANY_CHAINS = 128
_SUPERCHAINS = 16
_RETUNINGS = 3


class Sampler:
    """Persistent chains on one model. The options are those of `sample`."""

    def __init__(
        self,
        log_prob: Callable[..., Tensor],
        init: Any,
        *,
        constraints: Any = None,
        args: Any = (),
        batched: bool = False,
        tune: int | None = None,
        chains: int | None = None,
        kernel: str | Kernel = "auto",
        flow: FlowOption = "auto",
        compile: bool | Literal["auto"] = "auto",
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function or nn.Module; got {type(log_prob).__name__}.")
        self._tune = options.count("tune", tune, least=0)
        self._chains = options.count("chains", chains) or _DEFAULT_CHAINS
        self._kernel, self._flow = options.kernel(kernel), options.flow(flow)
        self._shown = options.switch("progress", progress)
        compile, seed = options.switch("compile", compile, "auto"), options.count("seed", seed, least=0)
        self._superchains = _SUPERCHAINS if self._chains >= _MANY_CHAINS else 0
        with torch.inference_mode(False):
            self._layout = Layout(init, constraints)
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        self._model = Model(log_prob, self._layout, args, options.switch("batched", batched))
        generator = torch.Generator(self._layout.origin.device)
        generator.manual_seed(generator.seed() if seed is None else seed)
        with self._full_precision():
            self._check, evaluations = examine(self._model, generator)
            self._engine = Engine(self._model.density(self._check), generator, compile)
        self._engine.evaluations = self._warmup_gradients = evaluations + len(self._check.position)
        self._tuned: Tuned | None = None

    def warmup(self, *args: Any) -> None:
        """Move the chains to the posterior and tune them. `args`, if given, replace the model's."""
        with self._working(args) as progress:
            self._warm_up(progress)

    def step(self, *args: Any) -> Parameters:
        """One complete transition of every chain under the model as it is now; returns `[chain, ...]`."""
        with self._working(args, shown=self._tuned is None) as progress:
            chains = self._ready(progress).chains
            chains.complete_transition()
            return self._layout.constrain(chains.geometry.forward(chains.state.point.position)[0])[0]

    def run(
        self, *, ess: int | None = None, draws: int | None = None, max_gradients: int | None = None
    ) -> Result:
        """Sample until `ess` effective draws, or for exactly `draws` draws a chain."""
        request = options.request(ess, draws, max_gradients, self._chains)
        with self._working(()) as progress:
            return self._run(progress, request)

    def state_dict(self) -> dict[str, Any]:
        """Chains, tuning and random stream, as plain tensors and numbers."""
        engine = self._engine
        content = {
            "generator": engine.generator.get_state(),
            "warmup_gradients": self._warmup_gradients,
            "tuned": self._tuned and snapshot_tuned(self._tuned),
        }
        return stamp("sampler state", content)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        content = unstamp("sampler state", state, "This state dict")
        with self._full_precision():
            shape = self._chains, len(self._layout.origin)
            like = self._layout.origin.expand(shape)
            self._tuned = content["tuned"] and restore_tuned(
                content["tuned"], self._engine, like, self._kernel, self._flow
            )
        self._engine.generator.set_state(content["generator"].cpu())
        self._warmup_gradients = content["warmup_gradients"]

    @contextmanager
    def _full_precision(self) -> Iterator[None]:
        """The same arithmetic whatever mode the caller is in."""
        device = self._layout.origin.device.type
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, enabled=False):
            yield

    @contextmanager
    def _working(self, args: tuple[Any, ...], shown: bool = True) -> Iterator[Progress]:
        """Record the model again, since its arguments, weights or closure may have changed."""
        with self._full_precision(), closing(Progress(self._shown and shown)) as progress:
            model = self._model._replace(args=args) if args else self._model
            self._engine.density = model.renewed(self._engine.density, self._check.position)
            self._model = model
            yield progress

    def _warm_up(self, progress: Progress, ess: int = 0) -> Tuned:
        engine, groups = self._engine, self._superchains or self._chains
        before = engine.evaluations
        starts, evaluations = disperse(self._model, engine.density, groups, engine.generator)
        engine.evaluations += evaluations
        starts = each(lambda t: t[torch.arange(self._chains, device=t.device) % groups], starts)
        allowance = Allowance(progress, math.inf if self._tune is None else self._tune)
        self._tuned = warm_up(
            engine, starts, self._kernel, self._flow, allowance, max(ess, ESS_PER_CHAIN * groups)
        )
        self._warmup_gradients += engine.evaluations - before
        return self._tuned

    def _ready(self, progress: Progress, ess: int = 0) -> Tuned:
        if self._tuned is None:
            return self._warm_up(progress, ess)
        self._tuned.chains.reevaluate()
        return self._tuned

    def _retuned(self, run: Run, progress: Progress) -> Run:
        """A new run under a flow fitted to what `run` met, which then counts as warmup; or else `run`."""
        before, position = self._engine.evaluations, run.tuned.chains.state.point.position
        hardest = run.collector.hardest(flow_slices(position) * len(position)).view(-1, *position.shape)
        tuned = retune(run.tuned, hardest, Allowance(progress))
        self._warmup_gradients += self._engine.evaluations - before
        if tuned is None:
            return run
        self._tuned = tuned
        self._warmup_gradients += run.gradients
        return Run(self._layout, tuned, run.request, self._superchains)

    def _run(self, progress: Progress, request: options.Request) -> Result:
        run = Run(self._layout, self._ready(progress, request.ess), request, self._superchains)
        automatic = self._tune is None and not request.draws and self._flow in (True, "auto")
        retunings, patience = _RETUNINGS if automatic else 0, 0
        while not run.done:
            run.advance(progress)
            if retunings and run.gradients > patience and run.labouring:
                run = self._retuned(run, progress)
                retunings, patience = retunings - 1, 4 * run.gradients
        result = conclude(run, self._warmup_gradients)
        run.show(progress)
        progress.close()
        for sentence in result.warnings:
            warnings.warn(sentence, ConvergenceWarning, stacklevel=3)
        return result


def sample(
    log_prob: Callable[..., Tensor],
    init: Any,
    *,
    constraints: Any = None,
    args: Any = (),
    batched: bool = False,
    ess: int | None = None,
    draws: int | None = None,
    max_gradients: int | None = None,
    tune: int | None = None,
    chains: int | None = None,
    kernel: str | Kernel = "auto",
    flow: FlowOption = "auto",
    compile: bool | Literal["auto"] = "auto",
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Draw from the density proportional to `exp(log_prob(params, *args))`.

    Args:
        log_prob: A function or module giving the log density of one point in constrained space.
        init: One such point, a tensor or a dict of them. It sets the structure, device and dtype.
        constraints: A `torch.distributions` constraint, or a dict of them by variable.
        args: Further arguments of `log_prob`.
        batched: Whether `log_prob` takes a leading chain axis itself.
        ess: The effective draws wanted of every coordinate's centre and spread; 1,000 by default.
        draws: Or exactly this many draws a chain.
        max_gradients: The sampling budget; by default 5,000 for each draw asked.
        tune: Warmup ticks, each one gradient a chain; by default warmup ends when it has settled.
        chains: The number of chains; 16 by default.
        kernel: "auto", "ghmc", "walnuts" or a kernel object.
        flow: "auto" fits a flow if it pays. Or True, False, or a zuko flow to train.
        compile: "auto" compiles once the work left pays for it. Or True or False.
        seed: Seeds a private random stream.
        progress: Whether to show a bar on standard error.
    """
    request = options.request(ess, draws, max_gradients, options.count("chains", chains) or _DEFAULT_CHAINS)
    sampler = Sampler(
        log_prob,
        init,
        constraints=constraints,
        args=args,
        batched=batched,
        tune=tune,
        chains=chains,
        kernel=kernel,
        flow=flow,
        compile=compile,
        seed=seed,
        progress=progress,
    )
    with sampler._full_precision(), closing(Progress(progress)) as bar:
        return sampler._run(bar, request)
