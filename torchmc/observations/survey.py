"""Chains for many observations: side by side where a linear map will do, and else one at a time."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC
from torchmc.model.density import PerformanceWarning, Unsampleable
from torchmc.model.precision import full_precision
from torchmc.model.tracing import Untraceable
from torchmc.observations.batch import Batch
from torchmc.observations.crowd import Crowd
from torchmc.observations.data import Observations, ObservedDensity
from torchmc.observations.harvest import Harvest
from torchmc.options import Request, Setup
from torchmc.pipeline import Pipeline
from torchmc.progress import Progress
from torchmc.results.result import ConvergenceWarning, Result
from torchmc.sampling import conclusion
from torchmc.sampling.checkpoint import Checkpoint

_DEFAULT_CHAINS = 8
_LARGEST_DIMENSION = 128  # Each observation has a dense map.
_BATCH_ELEMENTS = 2**16
_DENSITY_ELEMENTS = 2**24
_ATTEMPTS = 3
_FIRST_ATTEMPTS = 8
_SILENT = Progress(False)


class Survey:
    """As `Pipeline`, for each observation.

    Observations are warmed up in parts, each giving a crowd. One that no crowd takes is a loner, with a
    pipeline of its own.
    """

    def __init__(self, setup: Setup, observations: Any) -> None:
        if setup.group is not None:
            raise ValueError(
                "Observations need no group, as they share nothing. Give each rank its own, such as "
                "observations=rows[rank::world_size]."
            )
        with torch.inference_mode(False):
            self._observations = Observations(observations)
        self._setup = (
            setup._replace(chains=_DEFAULT_CHAINS) if setup.chains is setup.starts is None else setup
        )
        self._first_index, self._first = self._first_sound()
        first = self._first
        self.layout, self.chains, self.ranks = first.layout, first.chains, first.ranks
        self._like, self._kernel = first.layout.origin.expand(first.chains, -1), setup.kernel or GHMC()
        # Groups come in many sizes, and each size would need a graph.
        self._engine = Engine(first.engine.density, first.engine.generator, setup.compile and "auto")
        self._warmup_gradients = first.engine.evaluations
        self._crowds: dict[int, Crowd | None] = {}
        self._loners: dict[int, Pipeline] = {}
        self._refused: set[int] = set()
        self._witness: list[Any] = []  # An observation, with positions in its posterior and their densities.
        self._density: ObservedDensity | None = None
        self._parts: tuple[Tensor, ...] = ()
        asked_alone = any(
            t is not None for t in (setup.starts, setup.tune, setup.chunk_size, setup.minibatch)
        )
        asked_alone |= not self._kernel.whitened
        if not asked_alone and setup.flow in ("auto", False) and self._like.shape[1] <= _LARGEST_DIMENSION:
            self._record()
        if self._density:
            count, elements = len(self._observations), self._density.one.elements
            rows = max(1, min(_BATCH_ELEMENTS / self._like.shape[1], _DENSITY_ELEMENTS / (1 + elements)))
            indices = torch.arange(count, device=self._like.device)
            self._parts = indices.tensor_split(min(count, math.ceil(count * self.chains / rows)))

    @property
    def warm(self) -> bool:
        return bool(self._crowds or self._loners)

    def renew(self, args: tuple[Any, ...]) -> None:
        self._setup = self._setup._replace(args=args or self._setup.args)
        model = self._first.model._replace(args=self._arguments(self._first_index))
        self._first.route = replace(self._first.route, model=model)
        if self._density:
            self._record()
        for index, loner in self._loners.items():
            loner.renew(self._arguments(index))

    def warm_up(self, progress: Progress) -> None:
        for number in range(len(self._parts)):
            self._crowd(number, progress)
        for index in self._outside_crowds():
            with self._skipping_refusal(index):
                self._loner(index).warm_up(progress)

    def step(self, progress: Progress) -> Tensor:
        position = self._like.new_full((self.chains, len(self._observations), self._like.shape[1]), math.nan)
        for number in range(len(self._parts)):
            crowd = self._crowds[number] if number in self._crowds else self._crowd(number, progress)
            while crowd and self._density and (moved := crowd.step(self._density, self._setup.adapt)) is None:
                crowd = self._crowd(number, progress, afresh=True)
            if crowd and moved is not None:
                position[:, crowd.members] = moved
        for index in self._outside_crowds():
            with self._skipping_refusal(index):
                position[:, index] = self._loner(index).step(progress)
        return position

    def checkpoint(self, path: Any, every: Any, request: Request) -> Checkpoint | None:
        if path is not None:
            self._first.renew(())
        return self._first.checkpoint(path, every, request, observations=path and self._observations.digest())

    def run(self, progress: Progress, request: Request, checkpoint: Checkpoint | None) -> Result:
        harvest = Harvest(self.layout, request, self.chains, len(self._observations))
        if checkpoint and (saved := checkpoint.load()):
            self.restore(saved["sampler"])
            harvest.restore(saved["harvest"])
            self._witness = saved.get("witness", [])
            if witness := self._witness:
                checkpoint.require_same(
                    witness[1:], self._first.model._replace(args=self._arguments(witness[0]))
                )

        def save(now: bool = False) -> None:
            progress.observations(int(harvest.done.sum()), len(harvest.done))
            if checkpoint:
                checkpoint.offer(
                    lambda: {"sampler": self.state(), "harvest": harvest.state(), "witness": self._witness},
                    now,
                )

        try:
            save(now=True)
            for number in range(harvest.parts_done, len(self._parts)):
                self._run_together(number, harvest)
                save()
            for index in (~harvest.done).nonzero().flatten().tolist():
                try:
                    self._run_alone(index, request, harvest)
                except Unsampleable as refusal:
                    harvest.add_refused(index, str(refusal))
                save()
            save(now=True)
        except KeyboardInterrupt:
            return harvest.result(self._warmup_gradients, "Ctrl-C")
        except Exception as error:
            conclusion.attach(error, harvest.result(self._warmup_gradients, type(error).__name__))
            raise
        return harvest.result(self._warmup_gradients)

    def state(self) -> dict[str, Any]:
        return {
            "shape": (len(self._observations), len(self._parts)),
            "engine": self._engine.state(),
            "warmup_gradients": self._warmup_gradients,
            "crowds": {number: crowd and crowd.state() for number, crowd in self._crowds.items()},
            "loners": {index: loner.state() for index, loner in self._loners.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state.get("shape") != (len(self._observations), len(self._parts)):
            raise ValueError(
                f"This state is not of a sampler with {len(self._observations)} observations like these."
            )
        density: Any = self._density
        crowds = {
            number: saved and Crowd.restored(saved, self._engine, density, self._kernel, self._like)
            for number, saved in state["crowds"].items()
        }
        loners = {index: self._pipeline(index, 0) for index in state["loners"]}
        for index, loner in loners.items():
            loner.restore(state["loners"][index])
        self._engine.restore(state["engine"])
        self._crowds, self._loners, self._warmup_gradients = crowds, loners, state["warmup_gradients"]

    def _arguments(self, index: int) -> tuple[Any, ...]:
        return self._observations[index], *self._setup.args

    def _pipeline(self, index: int, seed: int | None) -> Pipeline:
        try:
            return Pipeline(self._setup._replace(args=self._arguments(index), seed=seed))
        except Exception as error:
            error.add_note(f"This is observation {index}.")
            raise

    def _first_sound(self) -> tuple[int, Pipeline]:
        """If none of several rows can be sampled, the fault is the model's."""
        *rows, last = self._observations.likely_sound(_FIRST_ATTEMPTS)
        for index in rows:
            with suppress(Unsampleable):
                return index, self._pipeline(index, self._setup.seed)
        return last, self._pipeline(last, self._setup.seed)

    @contextmanager
    def _skipping_refusal(self, index: int) -> Iterator[None]:
        try:
            yield
        except Unsampleable as refusal:
            if index not in self._refused:
                self._refused.add(index)
                warnings.warn(
                    f"Observation {index} is left as NaN. {refusal}", ConvergenceWarning, stacklevel=5
                )

    def _new_pipeline(self, index: int) -> Pipeline:
        generator = self._engine.generator
        return self._pipeline(
            index, int(torch.randint(2**62, (), generator=generator, device=generator.device))
        )

    def _loner(self, index: int) -> Pipeline:
        if index not in self._loners:
            self._loners[index] = self._new_pipeline(index)
        return self._loners[index]

    def _outside_crowds(self) -> list[int]:
        outside = torch.ones(len(self._observations), dtype=torch.bool, device="cpu")
        for crowd in filter(None, self._crowds.values()):
            outside[crowd.members.cpu()] = False
        return outside.nonzero().flatten().tolist()

    def _record(self) -> None:
        first = self._first
        try:
            with full_precision(self._like.device):
                self._density = ObservedDensity(
                    first.route, self._observations, self._first_index, first.check.position, self._density
                )
        except Untraceable as cause:
            self._density, self._parts, self._crowds = None, (), {}
            warnings.warn(
                f"Observations are sampled one at a time, which is slow, because {cause}. Use torch.where, "
                "or multiply by a mask, wherever the parameters or the observation decide.",
                PerformanceWarning,
                stacklevel=4,
            )

    def _crowd(self, number: int, progress: Progress, afresh: bool = False) -> Crowd | None:
        """The crowd of one part, in equilibrium under the model as it is now."""
        assert self._density
        crowd, before = self._crowds.get(number), self._engine.evaluations
        if afresh or not crowd or crowd.changed(self._density):
            crowd = Crowd.warmed(self._engine, self._density, self._kernel, self._parts[number], self._like)
        self._crowds[number] = crowd
        self._warmup_gradients += self._engine.evaluations - before
        progress.warmup("tuning", self._warmup_gradients)
        return crowd

    def _run_together(self, number: int, harvest: Harvest) -> None:
        if (crowd := self._crowd(number, _SILENT)) and self._density:
            batch = Batch(self._engine, self._density, self._kernel, harvest.selection, harvest.plan)
            before = self._engine.evaluations
            for finished in batch.sample(crowd.members, crowd.tunings):
                harvest.add_together(finished)
            harvest.sampling_gradients += self._engine.evaluations - before
        harvest.parts_done += 1

    def _run_alone(self, index: int, request: Request, harvest: Harvest) -> None:
        """The first run may refit the flow, and shows how far to thin the second."""
        loner, plan = self._loners.get(index) or self._new_pipeline(index), harvest.plan
        result = loner.run(_SILENT, request._replace(draws=None, thin=None), None)
        sound, problems, thin = result.converged, result.warnings, plan.thin
        sampled = result.gradient_evaluations["sampling"]
        if sound and loner.tuned:
            thin = max(thin, math.ceil(1.5 * loner.tuned.correlation_time))
        for attempt in range(_ATTEMPTS if sound and plan.judged else 1):
            if result.interrupted:
                break
            result = loner.run(_SILENT, request._replace(draws=plan.draws, thin=thin * 3**attempt), None)
            sampled += result.gradient_evaluations["sampling"]
            if result.converged:
                break
        if result.interrupted:
            raise KeyboardInterrupt
        self._warmup_gradients += result.gradient_evaluations["warmup"]
        harvest.sampling_gradients += sampled
        if loner.tuned:
            self._witness = [index, *loner.tuned.chains.point[:2]]
        harvest.add_alone(index, result, problems or result.warnings)
