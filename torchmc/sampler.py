"""The public entry points: `Sampler`, and `sample`, which is made of it."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

import torch

from torchmc import options
from torchmc.diagnostics.monitor import ESS_PER_CHAIN
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel
from torchmc.model.density import Density, Model
from torchmc.model.examination import examine
from torchmc.model.layout import Layout, Parameters
from torchmc.model.precision import require_precision
from torchmc.model.starts import disperse, given
from torchmc.progress import Progress
from torchmc.result import ConvergenceWarning, Result
from torchmc.sampling import conclusion
from torchmc.sampling.checkpoint import Checkpoint
from torchmc.sampling.memory import require_room_for_chains, require_room_for_draws
from torchmc.sampling.run import Run
from torchmc.sampling.selection import Selection
from torchmc.snapshot import restore_tuned, snapshot_tuned
from torchmc.storage import stamp, unstamp
from torchmc.trees import each
from torchmc.warmup.explore import explore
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
        log_prob: Callable[..., Any],
        init: Any,
        *,
        constraints: Any = None,
        args: Any = (),
        batched: bool = False,
        with_gradient: bool = False,
        starts: Any = None,
        tune: int | None = None,
        chains: int | None = None,
        chunk_size: int | None = None,
        kernel: str | Kernel = "auto",
        flow: FlowOption = "auto",
        compile: bool | Literal["auto"] = "auto",
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function or nn.Module; got {type(log_prob).__name__}.")
        self._tune, self._seed = options.count("tune", tune, least=0), options.seed(seed)
        self._chunk_size, chains = options.count("chunk_size", chunk_size), options.count("chains", chains)
        self._kernel, self._flow = options.kernel(kernel), options.flow(flow)
        self._shown, compile = (
            options.switch("progress", progress),
            options.switch("compile", compile, "auto"),
        )
        forms = options.switch("batched", batched), options.switch("with_gradient", with_gradient)
        with torch.inference_mode(False):
            self._layout = Layout(init, constraints)
            self._starts = None if starts is None else self._layout.unconstrain(starts)
        self._chains = (chains or _DEFAULT_CHAINS) if self._starts is None else len(self._starts)
        if chains not in (None, self._chains):
            raise ValueError(f"chains is {chains}, but starts holds {self._chains}.")
        require_room_for_chains(self._layout.origin, self._chains)
        self._superchains = _SUPERCHAINS if self._chains >= _MANY_CHAINS and starts is None else 0
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        self._model = Model(log_prob, self._layout, args, *forms)
        generator = torch.Generator(self._layout.origin.device)
        generator.manual_seed(generator.seed() if self._seed is None else self._seed)
        with self._full_precision():
            self._check, evaluations = examine(self._model, self._starts, generator)
            self._density = self._model.density(self._check)
        self._engine = Engine(self._in_chunks(self._density), generator, compile)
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
        request = options.request(self._chains, ess, draws, max_gradients, thin, keep, store_on)
        with self._working(()) as progress:
            return self._run(progress, request, self._checkpoint(checkpoint, checkpoint_every, request))

    def state_dict(self) -> dict[str, Any]:
        """Chains, tuning and random stream, as plain tensors and numbers."""
        content = {
            "engine": self._engine.state(),
            "warmup_gradients": self._warmup_gradients,
            "tuned": self._tuned and snapshot_tuned(self._tuned),
        }
        return stamp("sampler state", content)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave, on a sampler with the same variables and number of chains."""
        content = unstamp("sampler state", state, "This state dict")
        with self._full_precision():
            like = self._layout.origin.expand(self._chains, -1)
            self._tuned = content["tuned"] and restore_tuned(
                content["tuned"], self._engine, like, self._kernel, self._flow
            )
        self._engine.restore(content["engine"])
        self._warmup_gradients = content["warmup_gradients"]

    def _in_chunks(self, density: Density) -> Density:
        return density.in_chunks(self._chunk_size) if self._chunk_size else density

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
            self._density = model.renewed(self._density, self._check.position)
            self._model, self._engine.density = model, self._in_chunks(self._density)
            yield progress

    def _warm_up(self, progress: Progress, ess: int = 0) -> Tuned:
        engine, groups = self._engine, self._superchains or self._chains
        before = engine.evaluations
        if self._starts is None:
            starts = disperse(self._model, engine.evaluate, groups, engine.generator)
        else:
            starts = given(self._model, engine.evaluate, self._starts)
        starts = each(lambda t: t[torch.arange(self._chains, device=t.device) % groups], starts)
        allowance = Allowance(progress, math.inf if self._tune is None else self._tune)
        explored = explore(engine, starts, allowance)
        if not explored.hurried:
            require_precision(self._layout, engine.evaluate, each(lambda t: t[-1], explored.seen))
        self._tuned = warm_up(
            engine, explored, self._kernel, self._flow, allowance, max(ess, ESS_PER_CHAIN * groups)
        )
        self._warmup_gradients += engine.evaluations - before
        return self._tuned

    def _ready(self, progress: Progress, ess: int = 0) -> Tuned:
        if self._tuned is None:
            return self._warm_up(progress, ess)
        self._tuned.chains.reevaluate()
        return self._tuned

    def _checkpoint(self, path: Any, every: Any, request: options.Request) -> Checkpoint | None:
        every = options.seconds("checkpoint_every", every)
        if path is None:
            return None
        layout = self._layout
        call = {
            "variables": [(variable.name, tuple(variable.shape)) for variable in layout.variables],
            "dtype": layout.origin.dtype,
            "chains": self._chains,
            "seed": self._seed,
            "tune": self._tune,
            "kernel": type(self._kernel).__name__ if self._kernel else "auto",
            "flow": self._flow if isinstance(self._flow, bool | str) else "object",
            "draws": request.draws,
            "ess": request.ess,
            "thin": request.thin,
            "keep": request.keep,
            "max_gradients": request.budget,
        }
        texts = {name: str(value) for name, value in call.items()}
        return Checkpoint(
            options.path("checkpoint", path), every, texts, self._engine.density, self._check.position
        )

    def _save(self, checkpoint: Checkpoint | None, run: Run | None, now: bool = False) -> None:
        if checkpoint:
            checkpoint.offer(lambda: {"sampler": self.state_dict(), "run": run and run.state()}, now)

    def _begin(
        self,
        progress: Progress,
        selection: Selection,
        request: options.Request,
        checkpoint: Checkpoint | None,
    ) -> Run:
        """A new run, or the one in the checkpoint. One that was stopped in warmup repeats its warmup."""
        if checkpoint and (saved := checkpoint.load()):
            self.load_state_dict(saved["sampler"])
            if self._tuned and saved["run"]:
                return Run(selection, self._tuned, request, self._superchains).restore(saved["run"])
        self._save(checkpoint, None, now=True)
        run = Run(selection, self._ready(progress, request.ess), request, self._superchains)
        automatic = self._tune is None and not request.draws and self._flow in (True, "auto")
        run.retunings = _RETUNINGS if automatic and selection.whole else 0
        self._save(checkpoint, run, now=True)
        return run

    def _retuned(self, run: Run, progress: Progress) -> Run:
        """A new run under a flow fitted to what `run` met, which then counts as warmup; or else `run`."""
        before, position = self._engine.evaluations, run.tuned.chains.point.position
        slices = flow_slices(position)
        hardest = position.repeat(slices, 1)
        hardest[:, : self._layout.size] = run.collector.hardest(len(hardest))
        tuned = retune(run.tuned, hardest.view(slices, *position.shape), Allowance(progress))
        self._warmup_gradients += self._engine.evaluations - before
        successor = run
        if tuned is not None:
            self._tuned, successor = tuned, Run(run.selection, tuned, run.request, self._superchains)
            self._warmup_gradients += run.gradients
        successor.retunings, successor.patience = run.retunings - 1, 4 * run.gradients
        return successor

    def _run(self, progress: Progress, request: options.Request, checkpoint: Checkpoint | None) -> Result:
        selection, run = Selection(self._layout, request.keep), None
        require_room_for_draws(selection, request, self._chains)
        try:
            run = self._begin(progress, selection, request, checkpoint)
            while not run.done:
                run.advance(progress)
                if run.wants_retuning:
                    run = self._retuned(run, progress)
                self._save(checkpoint, run, now=run.done)
            problems = conclusion.problems(run)
        except KeyboardInterrupt:
            result = conclusion.interrupted(run, selection, self._chains, self._spent(run), "Ctrl-C")
        except Exception as error:
            if run is not None:
                cause = type(error).__name__
                _attach(error, conclusion.interrupted(run, selection, self._chains, self._spent(run), cause))
            raise
        else:
            run.show(progress)
            result = conclusion.pack(run, problems, self._warmup_gradients)
        progress.close()
        try:
            for sentence in result.warnings:
                warnings.warn(sentence, ConvergenceWarning, stacklevel=3)
        except ConvergenceWarning as error:  # The caller has made warnings errors.
            _attach(error, result)
            raise
        return result

    def _spent(self, run: Run | None) -> int:
        return self._warmup_gradients if run else self._engine.evaluations


def _attach(error: Exception, result: Result) -> None:
    vars(error)["partial_result"] = result
    error.add_note("The draws so far are in this exception's .partial_result.")


def sample(
    log_prob: Callable[..., Any],
    init: Any,
    *,
    constraints: Any = None,
    args: Any = (),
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
        batched: Whether `log_prob` takes a leading chain axis itself.
        with_gradient: Whether `log_prob` returns `(value, gradient)`, the gradient structured as `init`.
        starts: A start for each chain: as `init` with a leading chain axis, or a list of such points.
        ess: The effective draws wanted of every coordinate's centre and spread; 1,000 by default.
        draws: Or exactly this many draws a chain.
        max_gradients: The sampling budget; by default 5,000 for each draw asked.
        tune: Warmup ticks, each one gradient a chain; by default warmup ends when it has settled.
        chains: The number of chains; 16 by default.
        chunk_size: Evaluate `log_prob` for this many chains at a time, to save memory.
        kernel: "auto", "ghmc", "walnuts" or a kernel object.
        flow: "auto" fits a flow if it pays. Or True, False, or a zuko flow to train.
        compile: "auto" compiles once the work left pays for it. Or True or False.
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
        batched=batched,
        with_gradient=with_gradient,
        starts=starts,
        tune=tune,
        chains=chains,
        chunk_size=chunk_size,
        kernel=kernel,
        flow=flow,
        compile=compile,
        seed=seed,
        progress=progress,
    )
    request = options.request(sampler._chains, ess, draws, max_gradients, thin, keep, store_on)
    # As `Sampler.run`, less recording a model that has only just been recorded.
    with sampler._full_precision(), closing(Progress(progress)) as bar:
        return sampler._run(bar, request, sampler._checkpoint(checkpoint, checkpoint_every, request))
