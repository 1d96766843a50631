"""Persistent chains on one posterior, from the user's function to a `Result`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc import options
from torchmc.diagnostics.monitor import ESS_PER_CHAIN
from torchmc.execution.engine import Engine
from torchmc.execution.looped import looped_if_long
from torchmc.execution.ranks import Ranks
from torchmc.model.density import Density, Model, vmapped
from torchmc.model.examination import examine
from torchmc.model.layout import Layout
from torchmc.model.precision import full_precision, require_precision
from torchmc.model.route import Route
from torchmc.model.starts import disperse, given
from torchmc.progress import Progress
from torchmc.results.result import Result
from torchmc.sampling import conclusion
from torchmc.sampling.checkpoint import Checkpoint
from torchmc.sampling.memory import (
    FEW_CHAINS,
    default_chains,
    require_room_for_chains,
    require_room_for_draws,
)
from torchmc.sampling.run import Run
from torchmc.sampling.selection import Selection
from torchmc.trees import each
from torchmc.warmup.choices import flow_slices
from torchmc.warmup.explore import explore
from torchmc.warmup.follower import Follower
from torchmc.warmup.plan import Tuned, multiplied, retune, warm_start, warm_up
from torchmc.warmup.snapshot import restore_tuned, snapshot_tuned
from torchmc.warmup.window import Allowance
from torchmc_flows import Point, smooth_iaf

# With this many chains each is short, so groups share a start and R-hat is the nested one.
_MANY_CHAINS = 128
_SUPERCHAINS = 16
_WARMUP_CHAINS = 64  # A rank. The fits gain nothing from more, and would keep an accelerator waiting.
_RETUNINGS = 3


def _minibatch_densities(route: Route, check: Point, minibatch: Callable[[], Any]) -> Callable[[], Density]:
    def next_density() -> Density:
        nonlocal route
        route = route.renewed(route.model._replace(args=options.arguments(minibatch())), check.position)
        return route.density

    return next_density


class Pipeline:
    """`check` holds a few directly evaluated points. Every method expects `full_precision`."""

    def __init__(self, setup: options.Setup) -> None:
        self.setup, self._flow = setup, setup.flow
        with torch.inference_mode(False):
            self.layout = Layout(setup.init, setup.constraints)
            self._starts = None if setup.starts is None else self.layout.unconstrain(setup.starts)
        origin = self.layout.origin
        self.ranks = ranks = Ranks(setup.group, origin.device)
        asked = setup.chains if self._starts is None else len(self._starts)
        if setup.chains not in (None, asked):
            raise ValueError(f"chains is {setup.chains}, but starts holds {asked}.")
        if asked and asked % ranks.size:
            raise ValueError(
                f"{ranks.size} ranks cannot share {asked} chains equally. chains counts those of all."
            )
        require_room_for_chains(origin, (asked or FEW_CHAINS) // ranks.size)
        model = Model(setup.log_prob, self.layout, setup.args, setup.batched, setup.with_gradient)
        generator = ranks.generator(setup.seed)
        with full_precision(origin.device), ranks.together():
            self.check, evaluations = examine(model, self._starts, generator)
            self.route = Route(model, looped_if_long if setup.compile else vmapped).chosen(self.check)
            self.engine = Engine(self._density, generator, setup.compile, ranks)
            self.chains = asked or ranks.agreed(default_chains(origin, self.route.density, ranks.size))
            self.engine.require_one_model(self.check, evaluations, self.chains, setup.tune)
        self._warmup_gradients = self.engine.evaluations
        self.tuned: Tuned | None = None
        self._follower = Follower(self.check.position[:1])
        if setup.minibatch:
            self.engine.minibatch = _minibatch_densities(self.route, self.check, setup.minibatch)
            if not isinstance(self._flow, torch.nn.Module):
                with torch.random.fork_rng([]), torch.inference_mode(False):
                    torch.default_generator.manual_seed(generator.initial_seed())
                    self._flow = smooth_iaf(len(origin))

    @property
    def model(self) -> Model:
        return self.route.model

    @property
    def warm(self) -> bool:
        return self.tuned is not None

    @property
    def _superchains(self) -> int:
        return _SUPERCHAINS if self.chains >= _MANY_CHAINS and self._starts is None else 0

    def renew(self, args: tuple[Any, ...]) -> None:
        """Record the model again, since its arguments, weights or closure may have changed."""
        model = self.model._replace(args=args) if args else self.model
        self.route = self.route.renewed(model, self.check.position)
        self.engine.density = self._density

    def step(self, progress: Progress) -> Tensor:
        """Unconstrained positions after one complete transition."""
        chains = (self.tuned or self.warm_up(progress)).chains
        while (position := self._follower.step(chains, self.setup.adapt)) is None:
            chains = self.warm_up(progress).chains
        return position

    def state(self) -> dict[str, Any]:
        return {
            "engine": self.engine.state(),
            "warmup_gradients": self._warmup_gradients,
            "tuned": self.tuned and snapshot_tuned(self.tuned),
            "follower": self._follower.state(),
            "drops_nan": self.route.care.drops_nan,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "tuned" not in state:
            raise ValueError("This state is of a sampler with observations, but this sampler has none.")
        own = self.chains // self.ranks.size
        if state["tuned"] and self.setup.chains is self._starts is None:  # The default depends on the device.
            own = len(state["tuned"]["state"][0])
        like = self.layout.origin.expand(own, -1)
        if state.get("drops_nan"):  # Only warmup may have shown the need, and it will not be repeated.
            self.route = self.route.dropping_nan(self.check)
            self.engine.density = self._density
        self.tuned = state["tuned"] and restore_tuned(
            state["tuned"], self.engine, like, self.setup.kernel, self._flow
        )
        self.chains = own * self.ranks.size
        self._follower.restore(state["follower"])
        self.engine.restore(state["engine"])
        self._warmup_gradients = state["warmup_gradients"]

    @property
    def _density(self) -> Density:
        density = self.route.density
        return density.in_chunks(self.setup.chunk_size) if self.setup.chunk_size else density

    def warm_up(self, progress: Progress, ess: int = 0) -> Tuned:
        before, tuned = self.engine.evaluations, None
        if self.tuned and self.setup.tune is None:
            self.tuned.chains.reevaluate()
            tuned = warm_start(self.tuned, Allowance(progress))
        self.tuned = tuned or self._cold_start(progress, ess)
        self._follower.settle(self.engine)
        self._warmup_gradients += self.engine.evaluations - before
        return self.tuned

    def _cold_start(self, progress: Progress, ess: int) -> Tuned:
        engine, groups = self.engine, self._superchains or self.chains
        if self._starts is None:
            starts = engine.led(lambda: disperse(self.model, engine.evaluate, groups, engine.generator))
        else:
            starts = engine.led(partial(given, self.model, engine.evaluate, self._starts))
        few = self._superchains and self.setup.tune is None
        count = min(self.chains, _WARMUP_CHAINS * self.ranks.size) if few else self.chains
        starts = each(lambda t: t[torch.arange(count, device=t.device) % groups], starts)
        allowance = Allowance(progress, math.inf if self.setup.tune is None else self.setup.tune)
        explored = explore(engine, starts, allowance)
        if self._rerouted(position := explored.seen.position[-1]):
            explored = explore(engine, engine.led(partial(engine.evaluate, position)), allowance)
        if not explored.hurried:
            engine.led(
                partial(require_precision, self.layout, engine.evaluate, each(lambda t: t[-1], explored.seen))
            )
        tuned = warm_up(
            engine, explored, self.setup.kernel, self._flow, allowance, max(ess, ESS_PER_CHAIN * groups)
        )
        return tuned if count == self.chains else multiplied(tuned, self.chains, allowance)

    def _rerouted(self, position: Tensor) -> bool:
        """Check the route again, now that the chains are near the posterior. Whether it had to change."""
        route = self.route.reviewed(position[:FEW_CHAINS])
        if not self.ranks.any(route is not self.route):
            return False
        self.route = route
        self.engine.density = self._density
        return True

    def _ready(self, progress: Progress, ess: int = 0) -> Tuned:
        """Chains in equilibrium under the model as it is now."""
        if self.tuned is None or self._follower.look(self.engine):
            return self.warm_up(progress, ess)
        self.tuned.chains.reevaluate()
        return self.tuned

    def checkpoint(self, path: Any, every: Any, request: options.Request, **more: Any) -> Checkpoint | None:
        every = options.seconds("checkpoint_every", every)
        if path is None:
            return None
        layout = self.layout
        call = {
            "observations": None,
            "variables": [(variable.name, tuple(variable.shape)) for variable in layout.variables],
            "dtype": layout.origin.dtype,
            "chains": self.chains,
            "ranks": self.ranks.size,
            "seed": self.setup.seed,
            "tune": self.setup.tune,
            "kernel": type(self.setup.kernel).__name__ if self.setup.kernel else "auto",
            "flow": self._flow if isinstance(self._flow, bool | str) else "object",
            "draws": request.draws,
            "ess": request.ess,
            "thin": request.thin,
            "keep": request.keep,
            "max_gradients": request.budget,
        }
        texts = {name: str(value) for name, value in (call | more).items()}
        file = options.path("checkpoint", path)
        return Checkpoint(file, every, texts, self.route, self.check.position, self.ranks)

    def _save(self, checkpoint: Checkpoint | None, run: Run | None, now: bool = False) -> None:
        if checkpoint:
            checkpoint.offer(lambda: {"sampler": self.state(), "run": run and run.state()}, now)

    def _begin(
        self,
        progress: Progress,
        selection: Selection,
        request: options.Request,
        checkpoint: Checkpoint | None,
    ) -> Run:
        """A new run, or the one in the checkpoint. One that was stopped in warmup repeats its warmup."""
        if checkpoint and (saved := checkpoint.load()):
            self.restore(saved["sampler"])
            if self.tuned and saved["run"]:
                checkpoint.require_same(self.tuned.chains.point)
                return Run(selection, self.tuned, request, self._superchains).restore(saved["run"])
        self._save(checkpoint, None, now=True)
        run = Run(selection, self._ready(progress, request.ess), request, self._superchains)
        automatic = self.setup.tune is None and not request.draws and self._flow in (True, "auto")
        run.retunings = _RETUNINGS if automatic and selection.whole else 0
        self._save(checkpoint, run, now=True)
        return run

    def _retuned(self, run: Run, progress: Progress) -> Run:
        """A new run under a flow fitted to what `run` met, which then counts as warmup; or else `run`."""
        before, position = self.engine.evaluations, run.tuned.chains.point.position
        slices = flow_slices(position)
        hardest = position.repeat(slices, 1)
        hardest[:, : self.layout.size] = self.ranks.gathered(
            run.collector.hardest(len(hardest) // self.ranks.size)
        )[:, : self.layout.size]
        tuned = retune(run.tuned, hardest.view(slices, *position.shape), run.cost, Allowance(progress))
        self._warmup_gradients += self.engine.evaluations - before
        successor = run
        if tuned is not None:
            self.tuned, successor = tuned, Run(run.selection, tuned, run.request, self._superchains)
            self._warmup_gradients += run.gradients
        successor.retunings, successor.patience = run.retunings - 1, 4 * run.gradients
        return successor

    def run(self, progress: Progress, request: options.Request, checkpoint: Checkpoint | None) -> Result:
        selection, run = Selection(self.layout, request.keep), None
        own = self.chains // self.ranks.size
        try:
            with self.ranks.together():
                self.ranks.require_alike((request._replace(device=None), checkpoint is None))
                require_room_for_draws(selection, request, own)
                run = self._begin(progress, selection, request, checkpoint)
                while not run.done:
                    run.advance(progress)
                    if run.wants_retuning:
                        run = self._retuned(run, progress)
                    self._save(checkpoint, run, now=run.done)
                before = self.engine.evaluations
                problems = conclusion.verdict_on(run, self.model)
                self._warmup_gradients += self.engine.evaluations - before
        except KeyboardInterrupt:
            result = conclusion.interrupted(run, selection, own, self._spent(run), "Ctrl-C")
        except Exception as error:
            if run is not None:
                cause = type(error).__name__
                so_far = conclusion.interrupted(run, selection, own, self._spent(run), cause)
                conclusion.attach(error, so_far)
            raise
        else:
            run.show(progress)
            result = conclusion.pack(run, problems, self._warmup_gradients)
        result.group = self.ranks.group
        return result

    def _spent(self, run: Run | None) -> int:
        return self._warmup_gradients if run else self.engine.evaluations
