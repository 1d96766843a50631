"""Writes the results as Markdown tables."""

import math
from collections import Counter
from statistics import geometric_mean

from benchmarks.race.comparisons import COMPARISONS, Comparison
from benchmarks.race.entrants import PEERS, TORCHMC
from benchmarks.race.records import MEASURES, Results
from benchmarks.race.standings import figure
from benchmarks.targets import NAMES


def markdown(results: Results) -> str:
    summary = _table(
        ["Measure", "Geometric mean", "Targets", "Worst target", "Left out: torchmc is not right"],
        [_summary_row(results, comparison) for comparison in COMPARISONS],
    )
    sections = [
        "# The race",
        "Figures are medians over seeds. A ratio above 1 favours torchmc.",
        summary,
    ]
    for comparison in COMPARISONS:
        sections += [f"## {comparison.title}", _duel_table(results, comparison)]
    return "\n\n".join([*sections, "## Every sampler", _sampler_table(results)]) + "\n"


def _summary_row(results: Results, comparison: Comparison) -> list[str]:
    duels = comparison.duels(results)
    ratios = {duel.target: duel.ratio for duel in duels if duel.ratio}
    not_right = ", ".join(duel.target for duel in duels if duel.ratio == 0)
    if not ratios:
        return [comparison.title, "", "0", "", not_right]
    worst = min(ratios, key=ratios.__getitem__)
    mean = geometric_mean(ratios.values())
    return [
        comparison.title,
        f"{_number(mean)}x",
        str(len(ratios)),
        f"{worst}, {_number(ratios[worst])}x",
        not_right,
    ]


def _duel_table(results: Results, comparison: Comparison) -> str:
    rows = [
        [
            duel.target,
            _number(duel.ours) or "not right",
            duel.peer if duel.ratio is not None else "none is right",
            _number(duel.theirs),
            f"{_number(duel.ratio)}x" if duel.ratio else "",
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
