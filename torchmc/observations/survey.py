"""One call over many observations: side by side where a linear map will do, and else one at a time."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from torchmc import options
from torchmc.diagnostics.monitor import FEWEST_DRAWS, draws_for_rhat
from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC
from torchmc.model.density import PerformanceWarning
from torchmc.model.layout import as_dict
from torchmc.observations.batch import Batch, Finished, Plan
from torchmc.observations.data import Observations, ObservedDensity
from torchmc.observations.tuning import tune
from torchmc.progress import Progress
from torchmc.result import Result
from torchmc.sampler import Sampler
from torchmc.sampling import conclusion
from torchmc.sampling.memory import require_room_for_draws
from torchmc.sampling.selection import Selection
from torchmc.tracing import Untraceable

_DEFAULT_CHAINS = 8
_DRAWS_PER_ESS = 1.6
_LARGEST_DIMENSION = 128  # Each observation has a dense map.
_BATCH_ELEMENTS = 2**16
_DENSITY_ELEMENTS = 2**24
_ATTEMPTS = 3
_NAMED = 5


class Survey:
    """`setup` holds the options of `Sampler`, and `asked` the arguments of `options.request`."""

    @torch.inference_mode(False)
    def __init__(
        self, log_prob: Callable[..., Any], init: Any, observations: Any, setup: dict[str, Any], asked: tuple
    ) -> None:
        self._log_prob, self._init, self._observations = log_prob, init, Observations(observations)
        self._setup = (
            setup | {"chains": _DEFAULT_CHAINS} if setup["chains"] is setup["starts"] is None else setup
        )
        self._shown = options.switch("progress", setup["progress"])
        self._first = first = self._sampler(0, setup["seed"])
        self._request = request = options.request(first._chains, *asked)
        self._selection = selection = Selection(first._layout, request.keep)
        enough = max(
            FEWEST_DRAWS, request.ess / first._chains, draws_for_rhat(1.1, first._chains, selection.width)
        )
        draws = request.draws or math.ceil(_DRAWS_PER_ESS * enough)
        self._plan = Plan(draws, request.thin or 1, request.ess, judged=draws >= 1.2 * enough)
        count, like = len(self._observations), first._layout.origin.to(request.device)
        require_room_for_draws(selection, request._replace(draws=draws), first._chains, count)

        shapes = as_dict(selection.parameters([], first._chains, 0, like))
        self._draws = {
            k: like.new_full((len(t), draws, count, *t.shape[2:]), math.nan) for k, t in shapes.items()
        }
        self._stats = conclusion.blank_statistics(like.new_zeros(draws, first._chains, count))
        self._done, self._converged = (torch.zeros(count, dtype=torch.bool, device="cpu") for _ in range(2))
        self._gradients = {"warmup": first._engine.evaluations, "sampling": 0}
        self._problems: dict[int, str] = {}
        self._together = 0

    def run(self) -> Result:
        with self._first._full_precision(), closing(Progress(self._shown)) as progress:
            try:
                self._side_by_side(progress)
                self._together = int(self._done.sum())
                for index in (~self._done).nonzero().flatten().tolist():
                    self._alone(index)
                    progress.observations(int(self._done.sum()), len(self._done))
            except KeyboardInterrupt:
                return self._result("Ctrl-C")
            except Exception as error:
                conclusion.attach(error, self._result(type(error).__name__))
                raise
        return self._result()

    def _sampler(self, index: int, seed: int | None) -> Sampler:
        args = self._observations[index], *options.arguments(self._setup["args"])
        setup: dict[str, Any] = self._setup | {"args": args, "seed": seed, "progress": False}
        try:
            return Sampler(self._log_prob, self._init, **setup)
        except Exception as error:
            error.add_note(f"This is observation {index}.")
            raise

    def _density(self) -> ObservedDensity | None:
        """None if the observations must be sampled one at a time."""
        first, setup = self._first, self._setup
        asked_alone = any(setup[name] is not None for name in ("starts", "tune", "chunk_size", "minibatch"))
        if (
            asked_alone
            or first._flow not in ("auto", False)
            or len(first._layout.origin) > _LARGEST_DIMENSION
        ):
            return None
        try:
            return ObservedDensity(first._model, self._observations, first._check)
        except Untraceable as cause:
            advice = (
                "Use torch.where, or multiply by a mask, wherever the parameters or the observation decide."
            )
            warnings.warn(
                f"Observations are sampled one at a time, which is slow, because {cause}. {advice}",
                PerformanceWarning,
                stacklevel=5,
            )
            return None

    def _side_by_side(self, progress: Progress) -> None:
        if (density := self._density()) is None:
            return
        first, origin, count = self._first, self._first._layout.origin, len(self._done)
        rows = min(_BATCH_ELEMENTS / len(origin), _DENSITY_ELEMENTS / (1 + density.one.elements))
        kernel, parts = first._kernel or GHMC(), min(count, math.ceil(count * first._chains / max(1, rows)))
        # Groups come in many sizes, and each size would need a graph.
        engine = Engine(density.one, first._engine.generator, first._engine.compile and "auto")
        batch = Batch(engine, density, kernel, self._selection, self._plan)
        for part in torch.arange(count, device=origin.device).tensor_split(parts):
            progress.observations(int(self._done.sum()), count)
            engine.density, engine.evaluations = density.of(part), 0
            tunings = tune(engine, kernel, origin, len(part), first._chains)
            self._gradients["warmup"], engine.evaluations = self._gradients["warmup"] + engine.evaluations, 0
            for finished in batch.sample(part, tunings):
                self._file(finished)
                progress.observations(int(self._done.sum()), count)
            self._gradients["sampling"] += engine.evaluations

    def _file(self, finished: Finished) -> None:
        chosen, (draws, chains, count, _) = finished.observations.cpu(), finished.columns.shape
        values = self._selection.parameters(
            [finished.columns.flatten(1, 2)], chains * count, draws, finished.columns
        )
        grouped = {
            name: t.unflatten(0, (chains, count)).transpose(1, 2) for name, t in as_dict(values).items()
        }
        self._store(chosen, grouped, finished.stats, self._plan.judged)

    def _store(
        self, where: Tensor | int, draws: dict[str, Tensor], stats: dict[str, Tensor], passed: bool
    ) -> None:
        for wholes, parts in (self._draws, draws), (self._stats, stats):
            for name, part in parts.items():
                wholes[name][:, : part.shape[1], where] = part.to(wholes[name])
        self._done[where], self._converged[where] = True, passed

    def _alone(self, index: int) -> None:
        """The whole pipeline. Its first run may refit the flow, and shows how far to thin the second."""
        generator, plan, silent = self._first._engine.generator, self._plan, Progress(False)
        sampler = self._sampler(
            index, int(torch.randint(2**62, (), generator=generator, device=generator.device))
        )
        result = sampler._run(silent, self._request._replace(draws=None, thin=None), None)
        sound, problems = result.converged, result.warnings
        thin = plan.thin
        if sound and sampler._tuned:
            thin = max(thin, math.ceil(1.5 * sampler._tuned.correlation_time))
        for attempt in range(_ATTEMPTS if sound and plan.judged else 1):
            if result.interrupted:
                break
            result = sampler._run(
                silent, self._request._replace(draws=plan.draws, thin=thin * 3**attempt), None
            )
            if result.converged:
                break
        if result.interrupted:
            raise KeyboardInterrupt
        self._gradients["warmup"] += result.gradient_evaluations["warmup"]
        self._gradients["sampling"] += sampler._engine.evaluations - result.gradient_evaluations["warmup"]
        if problems := problems or result.warnings:
            self._problems[index] = problems[0]
        self._store(index, as_dict(result.draws), result.stats, not problems)

    def _result(self, interruption: str = "") -> Result:
        count, plan = len(self._done), self._plan
        sentences = [f"Observation {index}: {text}" for index, text in list(self._problems.items())[:_NAMED]]
        if len(self._problems) > _NAMED:
            sentences.append(
                f"{len(self._problems) - _NAMED} more did not converge; see observation_converged."
            )
        if not plan.judged:
            sentences.append(
                f"{plan.draws} draws a chain are too few to judge any variable. Ask for more draws, or let "
                "ess= decide."
            )
        if interruption:
            sentences.append(
                f"Sampling was interrupted by {interruption} after {int(self._done.sum())} of {count} "
                "observations. The draws of the others are NaN."
            )
        return Result(
            draws=self._selection.layout.structured(self._draws),
            stats=self._stats,
            converged=not sentences,
            warnings=sentences,
            gradient_evaluations=self._gradients,
            choices={
                "observations": f"{self._together} side by side, {count - self._together} one at a time"
            },
            interrupted=bool(interruption),
            observation_converged=self._converged,
        )
