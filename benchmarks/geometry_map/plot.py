"""The heat map."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import SymLogNorm


def worst_delta(runs: list[dict[str, Any]]) -> float:
    """The largest over the scores of each one's median over seeds."""
    return max(median(run["deltas"][score] for run in runs) for score in runs[0]["deltas"])


def draw(runs: dict[str, dict[str, list[dict[str, Any]]]], path: Path) -> None:
    """`runs` are by cell and then by sampler."""
    deltas = np.array([list(map(worst_delta, row.values())) for row in runs.values()])
    figure, axes = plt.subplots(figsize=(8.5, 7), layout="constrained")
    image = axes.imshow(deltas, cmap="YlOrRd", norm=SymLogNorm(3, vmin=0, vmax=100), aspect="auto")
    for (row, column), delta in np.ndenumerate(deltas):
        seeds = list(list(runs.values())[row].values())[column]
        warned = "*" * (median(run["converged"] for run in seeds) < 1)
        text = f"{delta:.{int(delta < 10)}f}{warned}  ({median(run['seconds'] for run in seeds):.1f} s)"
        axes.text(
            column, row, text, ha="center", va="center", size=8, color="white" if delta > 12 else "black"
        )
    axes.set_xticks(range(deltas.shape[1]), [name.replace(" ", "\n") for name in next(iter(runs.values()))])
    axes.set_yticks(range(len(runs)), list(runs))
    axes.xaxis.tick_top()
    axes.set_xlabel("* not converged, and said so")
    figure.colorbar(image, ticks=[0, 3, 10, 100], format="%d", label="Glass's delta, worst score")
    figure.savefig(path, dpi=100)
