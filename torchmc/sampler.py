"""Persistent chains on one model."""

import math
import os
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
from torchmc.model.starts import disperse, given, is_finite
from torchmc.progress import Progress
from torchmc.result import Result
from torchmc.sampling import conclusion
from torchmc.sampling.checkpoint import Checkpoint
from torchmc.sampling.memory import require_room_for_chains, require_room_for_draws
from torchmc.sampling.run import Run
from torchmc.sampling.selection import Selection
from torchmc.snapshot import restore_tuned, snapshot_tuned
from torchmc.storage import stamp, unstamp
from torchmc.trees import each
from torchmc.warmup.explore import explore
from torchmc.warmup.follower import Follower
from torchmc.warmup.plan import FlowOption, Tuned, flow_slices, retune, warm_start, warm_up
from torchmc.warmup.window import Allowance
from torchmc_flows import Point, smooth_iaf

_DEFAULT_CHAINS = 16
# With this many chains each is short, so groups share a start and R-hat is the nested one.
_MANY_CHAINS = 128
_SUPERCHAINS = 16
_RETUNINGS = 3


def _minibatch_densities(
    model: Model, density: Density, check: Point, minibatch: Callable[[], Any]
) -> Callable[[], Density]:
    def next_density() -> Density:
        nonlocal density
        density = model._replace(args=options.arguments(minibatch())).renewed(density, check.position)
        return density

    return next_density


class Sampler:
    """Persistent chains on one model. It takes the set-up options of `sample`, except `observations`.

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
        seed: int | None = None,
        progress: bool = True,
    ) -> None:
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function or nn.Module; got {type(log_prob).__name__}.")
        self._tune, self._seed = options.count("tune", tune, least=0), options.seed(seed)
        self._chunk_size, chains = options.count("chunk_size", chunk_size), options.count("chains", chains)
        self._kernel, self._flow = options.kernel(kernel), options.flow(flow)
        self._shown, self._adapt = options.switch("progress", progress), options.switch("adapt", adapt)
        compile, minibatch = options.switch("compile", compile, "auto"), options.minibatch(minibatch, flow)
        forms = options.switch("batched", batched), options.switch("with_gradient", with_gradient)
        with torch.inference_mode(False):
            self._layout = Layout(init, constraints)
            self._starts = None if starts is None else self._layout.unconstrain(starts)
        self._chains = (chains or _DEFAULT_CHAINS) if self._starts is None else len(self._starts)
        if chains not in (None, self._chains):
            raise ValueError(f"chains is {chains}, but starts holds {self._chains}.")
        require_room_for_chains(self._layout.origin, self._chains)
        self._superchains = _SUPERCHAINS if self._chains >= _MANY_CHAINS and starts is None else 0
        self._model = Model(log_prob, self._layout, options.arguments(args), *forms)
        generator = torch.Generator(self._layout.origin.device)
        generator.manual_seed(generator.seed() if self._seed is None else self._seed)
        with self._full_precision():
            self._check, evaluations = examine(self._model, self._starts, generator)
            self._density = self._model.density(self._check)
        self._engine = Engine(self._in_chunks(self._density), generator, compile)
        self._engine.evaluations = self._warmup_gradients = evaluations + len(self._check.position)
        self._tuned: Tuned | None = None
        self._follower = Follower(self._check.position[:1])
        if minibatch:
            self._engine.minibatch = _minibatch_densities(self._model, self._density, self._check, minibatch)
            if not isinstance(self._flow, torch.nn.Module):
                with torch.random.fork_rng([]), torch.inference_mode(False):
                    torch.default_generator.manual_seed(generator.initial_seed())
                    self._flow = smooth_iaf(len(self._layout.origin))

    def warmup(self, *args: Any) -> None:
        """Move the chains to the posterior and tune them, starting from any earlier tuning that still suits.

        `args`, if given, replace the model's.
        """
        with self._working(args) as progress:
            self._warm_up(progress)

    def step(self, *args: Any) -> Parameters:
        """One complete transition of every chain under the model as it is now; returns `[chain, ...]`."""
        with self._working(args, shown=self._tuned is None) as progress:
            chains = (self._tuned or self._warm_up(progress)).chains
            self._follower.look(self._engine)
            chains.reevaluate()
            if not is_finite(chains.state.point).all():  # The change has left a chain outside the support.
                chains = self._warm_up(progress).chains
            report = chains.complete_transition()
            position = chains.geometry.forward(chains.state.point.position)[0]
            if self._adapt:
                self._follower.adapt(chains, report)
            return self._layout.constrain(position)[0]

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
            result = self._run(progress, request, self._checkpoint(checkpoint, checkpoint_every, request))
        return conclusion.announced(result)

    def state_dict(self) -> dict[str, Any]:
        """Chains, tuning and random stream, as plain tensors and numbers."""
        content = {
            "engine": self._engine.state(),
            "warmup_gradients": self._warmup_gradients,
            "tuned": self._tuned and snapshot_tuned(self._tuned),
            "follower": self._follower.state(),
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
        self._follower.restore(content["follower"])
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
        before, tuned = self._engine.evaluations, None
        if self._tuned and self._tune is None:
            self._tuned.chains.reevaluate()
            tuned = warm_start(self._tuned, Allowance(progress))
        self._tuned = tuned or self._cold_start(progress, ess)
        self._follower.settle(self._engine)
        self._warmup_gradients += self._engine.evaluations - before
        return self._tuned

    def _cold_start(self, progress: Progress, ess: int) -> Tuned:
        engine, groups = self._engine, self._superchains or self._chains
        if self._starts is None:
            starts = disperse(self._model, engine.evaluate, groups, engine.generator)
        else:
            starts = given(self._model, engine.evaluate, self._starts)
        starts = each(lambda t: t[torch.arange(self._chains, device=t.device) % groups], starts)
        allowance = Allowance(progress, math.inf if self._tune is None else self._tune)
        explored = explore(engine, starts, allowance)
        if not explored.hurried:
            require_precision(self._layout, engine.evaluate, each(lambda t: t[-1], explored.seen))
        return warm_up(
            engine, explored, self._kernel, self._flow, allowance, max(ess, ESS_PER_CHAIN * groups)
        )

    def _ready(self, progress: Progress, ess: int = 0) -> Tuned:
        """Chains in equilibrium under the model as it is now."""
        if self._tuned is None or self._follower.look(self._engine):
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
        hardest[:, : self._layout.size] = run.collector.hardest(len(hardest))[:, : self._layout.size]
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
                partial = conclusion.interrupted(run, selection, self._chains, self._spent(run), cause)
                conclusion.attach(error, partial)
            raise
        else:
            run.show(progress)
            result = conclusion.pack(run, problems, self._warmup_gradients)
        return result

    def _spent(self, run: Run | None) -> int:
        return self._warmup_gradients if run else self._engine.evaluations
