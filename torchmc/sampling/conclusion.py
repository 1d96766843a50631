"""Judges a run and packs it into a `Result`."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from torchmc.diagnostics import verdict
from torchmc.diagnostics.mixing import FEWEST_DRAWS
from torchmc.execution.engine import Engine
from torchmc.kernels import Report
from torchmc.model.agreement import matching_heights
from torchmc.model.density import Model
from torchmc.model.precision import too_coarse
from torchmc.model.route import DIRECT_POINTS, lacks_gradient
from torchmc.results.result import ConvergenceWarning, Result
from torchmc.sampling.collector import Notes
from torchmc.sampling.missed_mass import missed_mass
from torchmc.sampling.run import Run
from torchmc.sampling.selection import Selection
from torchmc.trees import each
from torchmc_flows import Point

BLOCKED_SHARE = 1e-3
_STUCK_RATIO = 10
_COMPARED_DRAWS = 1024


def _next_step(run: Run) -> str:
    if run.request.draws and run.gradients < run.request.budget:
        return "Ask for more draws, or let ess= decide."
    return (
        f"Sampling stopped after {run.gradients:,} gradients, as it could not finish within "
        f"max_gradients={run.request.budget:,.0f}. Raise that, or reparameterise."
    )


def _too_short(run: Run) -> list[str]:
    selection, counts = run.selection, run.tuned.chains.engine.ranks.gathered(run.collector.transitions)
    latest = torch.cat(selection.columns(run.tuned.chains.point.position), 1)
    if beyond := selection.out_of_range(selection.crowding(latest[None]), len(latest), run.request.ess):
        return [verdict.overflow(name, latest.dtype) for name in beyond]
    if counts.max() > _STUCK_RATIO * (counts.min() + 1):
        return [verdict.stuck(int(counts.argmin()), latest[:, : selection.free], selection.name)]
    return [f"{run.length} draws a chain are too few to judge any variable. {_next_step(run)}"]


def problems(run: Run) -> list[str]:
    """Why the draws of a finished run cannot be trusted, a sentence for each cause."""
    if run.length < 2 * FEWEST_DRAWS:
        return _too_short(run)
    selection, monitor, ranks = run.selection, run.monitor, run.tuned.chains.engine.ranks
    pages, notes = run.columns, run.collector.notes(run.length)
    crowding = ranks.reduced(torch.stack([selection.crowding(page) for page in pages]).sum(0))
    if beyond := selection.out_of_range(crowding, run.length * run.chain_count, run.request.ess):
        return [verdict.overflow(name, pages[0].dtype) for name in beyond]

    found = too_coarse(ranks.reduced(notes.log_density.abs().min(), "MIN"))
    coordinates = verdict.Coordinates(
        [page[..., : selection.free] for page in pages], selection.name, ranks.by_coordinate
    )
    measured = monitor.measure(pages)
    shortfall = monitor.shortfall(measured)
    if shortfall[worst := int(shortfall.argmax())] > 1:
        series = coordinates.series(torch.cat([page[..., worst] for page in pages]))
        figures = each(lambda t: t[worst], measured)
        found.append(
            verdict.poor_mixing(selection.name(worst), series, figures, monitor.ess, _next_step(run))
        )
    totals = Report(*ranks.reduced(torch.stack([t.sum() for t in notes.totals])))
    if totals.diverged:
        diverged = ranks.gathered(notes.totals.diverged, 1) > 0
        found += verdict.divergences(diverged, coordinates, float(measured.bulk.min()))
    # The score identities do not hold for a density that stops at an edge.
    if not found and totals.blocked <= BLOCKED_SHARE * totals.finished:
        found += verdict.unexplored_tails(notes.latent, notes.score, coordinates)
    return found


def _missed_mass(run: Run) -> list[str]:
    chains, selection = run.tuned.chains, run.selection
    layout, engine = selection.layout, chains.engine

    def draws() -> tuple[Tensor, Tensor]:
        if not selection.whole:
            return chains.point[:2]
        stride = math.ceil(run.length * len(chains.state.point.position) / _COMPARED_DRAWS)
        position = torch.cat([page[..., : selection.free].flatten(0, 1)[::stride] for page in run.columns])
        position = position.to(layout.origin.device)
        companion = engine.normal(len(position), len(layout.origin) - layout.size, like=position)
        return engine.evaluate(torch.cat([position, companion], 1), 1)[:2]

    missed = missed_mass(engine, layout, chains.geometry, chains.state.point, draws, engine.ticks)
    if missed is None:
        return []
    columns = torch.cat(selection.columns(torch.cat([missed.position[None], chains.point.position])), 1)
    offsets = ((columns[0] - columns[1:].mean(0)) / columns[1:].std(0)).abs().nan_to_num(0)
    column = selection.constrained(int(offsets[: selection.free].argmax()))
    among = bool(offsets[: selection.free].max() < 2)
    return [verdict.missed_mass(selection.name(column), float(columns[0, column]), missed.share, among)]


def unsound(engine: Engine, model: Model, point: Point) -> list[str]:
    """Holds where the chains are, however their ticks were run, to the density as it is written."""
    sampled = each(lambda t: t[:: math.ceil(len(t) / DIRECT_POINTS)], point)
    values, gradients = model.one_by_one(sampled.position)
    engine.evaluations += len(values)
    if not matching_heights(sampled.log_density, values).all():
        return [verdict.UNFAITHFUL]
    return list(map(verdict.no_gradient, model.layout.variables_at(lacks_gradient(values, gradients))))


def verdict_on(run: Run, model: Model) -> list[str]:
    """`problems`, and those that take further evaluations of the density to find."""
    found, chains = problems(run), run.tuned.chains
    return chains.engine.led(lambda: unsound(chains.engine, model, chains.point) + found or _missed_mass(run))


def statistics(notes: Notes, step: Tensor | float) -> dict[str, Tensor]:
    """`Result.stats`, from notes `[draw, chain, ...]`."""
    totals = notes.totals
    stats = {
        "lp": notes.log_density,
        "diverging": totals.diverged > 0,
        "n_steps": notes.gradients.long(),
        "acceptance_rate": totals.acceptance / totals.tried.clamp_min(1),
        "step_size": torch.zeros_like(notes.log_density) + step,
        "refined": totals.refined.long(),
        "out_of_support": totals.blocked.long(),
        "reached_max_treedepth": totals.saturated > 0,
    }
    return {name: t.transpose(0, 1).clone(memory_format=torch.contiguous_format) for name, t in stats.items()}


def blank_statistics(zeros: Tensor) -> dict[str, Tensor]:
    return statistics(Notes(zeros, zeros, zeros, zeros, Report(*[zeros] * len(Report._fields))), 0.0)


def pack(run: Run, sentences: list[str], warmup_gradients: int) -> Result:
    """Moves the draws out of `run`."""
    collector, length = run.collector, run.length
    stats = statistics(collector.notes(length), run.tuned.chains.step)
    pages = collector.store.drain(collector.skip, collector.skip + length)
    return Result(
        draws=run.selection.parameters(pages, len(collector.transitions), length, collector.store.like),
        stats=stats,
        converged=not sentences,
        warnings=sentences,
        gradient_evaluations={"warmup": warmup_gradients, "sampling": run.gradients},
        choices=run.tuned.choices | {"thinning": f"one draw kept in {collector.thin}"},
    )


def interrupted(
    run: Run | None, selection: Selection, chains: int, warmup_gradients: int, cause: str
) -> Result:
    """The result of a call that ended early, or without a `run`, during warmup."""
    if run:
        sentence = f"Sampling was interrupted by {cause} at {run.length} draws a chain."
        return replace(pack(run, [sentence], warmup_gradients), interrupted=True)
    blank = selection.layout.origin.new_zeros(0, chains)
    return Result(
        draws=selection.parameters([], chains, 0, blank),
        stats=blank_statistics(blank),
        converged=False,
        warnings=[f"Warmup was interrupted by {cause}, so there are no draws."],
        gradient_evaluations={"warmup": warmup_gradients, "sampling": 0},
        interrupted=True,
    )


def attach(error: Exception, result: Result) -> None:
    vars(error)["partial_result"] = result
    error.add_note("The draws so far are in this exception's .partial_result.")


def announced(result: Result) -> Result:
    """Raise the result's warnings, at the line that called our caller."""
    try:
        for sentence in result.warnings:
            warnings.warn(sentence, ConvergenceWarning, stacklevel=3)
    except ConvergenceWarning as error:  # The caller has made warnings errors.
        attach(error, result)
        raise
    return result
