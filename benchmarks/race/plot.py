"""Draws every right sampler's figures, target by target."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race.entrants import PEERS, TORCHMC, TORCHMC_COLD, TORCHMC_FLOAT32, TORCHMC_WARM
from benchmarks.race.records import COLD_ESS, WARM_ESS, Results
from benchmarks.race.standings import figure
from benchmarks.targets import NAMES

LABELS = {
    "warm": f"Warm seconds to {WARM_ESS:,} ESS",
    "gradients": f"Gradients to {WARM_ESS:,} ESS",
    "cold": f"Cold seconds to {COLD_ESS:,} ESS",
}
STAR = {"marker": "*", "s": 130, "edgecolor": "black", "zorder": 3}
STYLES = {
    TORCHMC_FLOAT32: {**STAR, "color": "none", "label": "torchmc, float32"},
    TORCHMC_WARM: {**STAR, "color": "black", "label": "torchmc"},
    TORCHMC_COLD: {**STAR, "color": "black"},
    **{
        peer: {"marker": "osD^v<>PX"[index % 9], "color": f"C{index}", "alpha": 0.8, "label": peer}
        for index, peer in enumerate(PEERS)
    },
}


def save_plot(results: Results, path: Path) -> None:
    targets = [name for name in NAMES if any(results.of(name, sampler) for sampler in (*TORCHMC, *PEERS))]
    canvas = Figure(figsize=(12, 1.6 + 0.33 * len(targets)), layout="constrained")
    panels = canvas.subplots(1, len(LABELS), sharey=True)
    for panel, (measure, label) in zip(panels, LABELS.items(), strict=True):
        panel.set(xscale="log", xlabel=label, ylim=(len(targets) - 0.5, -0.5))
        panel.set_yticks(range(len(targets)), targets)
        panel.tick_params(axis="x", which="minor", labelbottom=False)
        panel.grid(alpha=0.25)
        drawn = []
        for sampler, style in STYLES.items():
            figures = {row: figure(results, target, sampler, measure) for row, target in enumerate(targets)}
            right = {row: value for row, value in figures.items() if value < math.inf}
            panel.scatter(list(right.values()), list(right), **style)
            drawn += right.values()
        panel.set_xlim(min(drawn, default=1) / 3, max(drawn, default=1) * 3)
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    canvas.savefig(path, dpi=130)
