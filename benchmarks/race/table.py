"""Writes the results as Markdown tables."""

import math
from collections import Counter
from statistics import geometric_mean

from benchmarks.race.comparisons import COMPARISONS, Comparison
from benchmarks.race.entrants import PEERS, TORCHMC
from benchmarks.race.records import MEASURES, Results
from benchmarks.race.standings import figure
from benchmarks.targets import NAMES, WIDE

# A loss has no ratio, and zero would erase the mean. It counts as this, or as the worst ratio if lower.
LOSS_RATIO = 0.1


def markdown(results: Results) -> str:
    summary = _table(
        [
            "Measure",
            "Geometric mean",
            "Targets",
            "Mean without losses",
            "Worst other target",
            "Losses",
            "Left out: only torchmc is right",
        ],
        [_summary_row(results, comparison) for comparison in COMPARISONS],
    )
    sections = [
        "# The race",
        "Figures are medians over seeds. A ratio above 1 favours torchmc.",
        f"Means are over the wide set. A target on which torchmc is not right is a loss, and counts as "
        f"{LOSS_RATIO}x, or as the worst ratio if that is lower.",
        summary,
    ]
    for comparison in COMPARISONS:
        sections += [f"## {comparison.title}", _duel_table(results, comparison)]
    return "\n\n".join([*sections, "## Every sampler", _sampler_table(results)]) + "\n"


def _summary_row(results: Results, comparison: Comparison) -> list[str]:
    duels = [duel for duel in comparison.duels(results) if duel.target in WIDE]
    ratios = {duel.target: duel.ratio for duel in duels if duel.ratio}
    losses = [duel.target for duel in duels if duel.ratio == 0]
    counted = [*ratios.values(), *[min([LOSS_RATIO, *ratios.values()])] * len(losses)]
    worst = min(ratios, key=ratios.__getitem__, default=None)
    return [
        comparison.title,
        f"{_number(geometric_mean(counted))}x" if counted else "",
        str(len(counted)),
        f"{_number(geometric_mean(ratios.values()))}x" if ratios else "",
        f"{worst}, {_number(ratios[worst])}x" if worst else "",
        ", ".join(losses),
        ", ".join(duel.target for duel in duels if duel.ratio is None),
    ]


def _duel_table(results: Results, comparison: Comparison) -> str:
    rows = [
        [
            duel.target,
            _number(duel.ours) or "not right",
            duel.peer if duel.theirs < math.inf else "none is right",
            _number(duel.theirs),
            f"{_number(duel.ratio)}x" if duel.ratio else "loss" if duel.ratio == 0 else "",
        ]
        for duel in comparison.duels(results)
    ]
    return _table(["Target", "torchmc", "Peer", "Peer's figure", "Ratio"], rows)


def _sampler_table(results: Results) -> str:
    rows = []
    for target in NAMES:
        for sampler in (*TORCHMC, *PEERS):
            if statuses := Counter(record.status for record in results.of(target, sampler)):
                outcome = ", ".join(f"{count} {status}" for status, count in statuses.items())
                figures = [_number(figure(results, target, sampler, measure)) for measure in MEASURES]
                rows.append([target, sampler, outcome, *figures])
    return _table(["Target", "Sampler", "Seeds", "Warm s", "Gradients", "Cold s"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _number(value: float) -> str:
    """Round to three significant digits; a figure that does not exist is blank."""
    if not math.isfinite(value):
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
