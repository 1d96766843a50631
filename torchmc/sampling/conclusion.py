"""Judges a finished run and packs it into a `Result`."""

import torch

from torchmc.diagnostics import verdict
from torchmc.diagnostics.mixing import FEWEST_DRAWS
from torchmc.result import Result
from torchmc.sampling.run import Run
from torchmc.trees import each

_BLOCKED_SHARE = 1e-3
_STUCK_RATIO = 10


def _next_step(run: Run) -> str:
    if run.request.draws and run.gradients < run.request.budget:
        return "Ask for more draws, or let ess= decide."
    return (
        f"Sampling stopped after {run.gradients:,} gradients, as it could not finish within "
        f"max_gradients={run.request.budget:,.0f}. Raise that, or reparameterise."
    )


def _problems(run: Run) -> list[str]:
    layout, draws, monitor = run.layout, run.draws, run.monitor
    positions, totals, names = draws.position, draws.totals, layout.free_names()
    if overflowing := layout.overflowing(positions if len(positions) else run.tuned.chains.point.position):
        return [verdict.overflow(name) for name in overflowing]
    if len(positions) < 2 * FEWEST_DRAWS:
        counts = run.collector.transitions
        if counts.max() > _STUCK_RATIO * (counts.min() + 1):
            return [verdict.stuck(int(counts.argmin()), run.tuned.chains.point.position, names)]
        return [f"{len(positions)} draws a chain are too few to judge any variable. {_next_step(run)}"]

    problems = []
    measured = monitor.measure(positions)
    shortfall = monitor.shortfall(measured)
    if shortfall[worst := int(shortfall.argmax())] > 1:
        series, figures = layout.columns(positions)[..., worst], each(lambda t: t[worst], measured)
        name = layout.column_names()[worst]
        problems.append(verdict.poor_mixing(name, series, figures, monitor.ess, _next_step(run)))
    problems += verdict.divergences(totals.diverged > 0, positions, names, float(measured.bulk.min()))
    # The score identities do not hold for a density that stops at an edge.
    if not problems and totals.blocked.sum() <= _BLOCKED_SHARE * totals.finished.sum():
        problems += verdict.unexplored_tails(draws.latent, draws.score, positions, names)
    return problems


def conclude(run: Run, warmup_gradients: int) -> Result:
    problems, draws = _problems(run), run.draws
    values, _ = run.layout.constrain(draws.position.transpose(0, 1))
    totals = draws.totals
    stats = {
        "lp": draws.log_density,
        "diverging": totals.diverged > 0,
        "n_steps": draws.ticks.long(),
        "acceptance_rate": totals.acceptance / totals.tried.clamp_min(1),
        "step_size": torch.full_like(draws.log_density, run.tuned.chains.step),
        "refined": totals.refined.long(),
        "out_of_support": totals.blocked.long(),
        "reached_max_treedepth": totals.saturated > 0,
    }
    return Result(
        draws={k: t.contiguous() for k, t in values.items()}
        if isinstance(values, dict)
        else values.contiguous(),
        stats={name: t.T.contiguous() for name, t in stats.items()},
        converged=not problems,
        warnings=problems,
        gradient_evaluations={"warmup": warmup_gradients, "sampling": run.gradients},
        choices=run.tuned.choices | {"thinning": f"one draw kept in {run.collector.thin}"},
    )
