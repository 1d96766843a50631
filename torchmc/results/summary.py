"""The table behind `Result.summary()`."""

import html
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmc.diagnostics.mixing import FEWEST_DRAWS, by_coordinate, mixing, quantiles, standard_error
from torchmc.model.layout import element_name

COLUMNS = ("mean", "sd", "5%", "50%", "95%", "mcse_mean", "ess_bulk", "ess_tail", "r_hat")
_SHOWN_ROWS = 60


@dataclass(repr=False)
class Summary:
    """`summary["theta[0]"]["mean"]` reads one figure, and `pandas.DataFrame(summary.rows).T` all of them."""

    rows: dict[str, dict[str, float]]
    notes: list[str]

    def __getitem__(self, name: str) -> dict[str, float]:
        return self.rows[name]

    def _shown(self) -> tuple[list[list[str]], list[str]]:
        """The cells of the table, and the lines under it."""
        body = [[name, *_cells(row)] for name, row in list(self.rows.items())[:_SHOWN_ROWS]]
        hidden = len(self.rows) - len(body)
        return [["", *COLUMNS], *body], [f"... and {hidden} more in .rows"] * bool(hidden) + self.notes

    def _repr_html_(self) -> str:
        (header, *body), notes = self._shown()

        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        rows = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in body)
        head = f"<thead><tr>{tagged('th', header)}</tr></thead>"
        return f'<table class="dataframe">{head}<tbody>{rows}</tbody></table>{tagged("p", notes)}'

    def __repr__(self) -> str:
        table, notes = self._shown()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
            for name, *cells in table
        ]
        return "\n".join([*lines, "", *notes])


def _cells(row: dict[str, float]) -> list[str]:
    """Locations get as many digits as the spread warrants, which a heavy tail must not inflate."""
    spread = min(row["sd"], row["95%"] - row["5%"]) or row["sd"]
    decimals = 2 - math.floor(math.log10(spread)) if 0 < spread < math.inf else 2
    style = f".{max(0, decimals)}f" if -6 < decimals < 8 else ".3e"
    styles = [style] * 6 + [".0f", ".0f", ".3f"]
    return [format(row[column], style) for column, style in zip(COLUMNS, styles, strict=True)]


def _figures(series: Tensor) -> Tensor:
    figures = series.new_full((len(series), len(COLUMNS)), math.nan)
    if series.shape[2] >= FEWEST_DRAWS:
        measured = mixing(series)
        figures[:, 5:] = torch.stack([standard_error(series), measured.bulk, measured.tail, measured.rhat], 1)
    if series.shape[1:].numel() > 1:
        figures[:, 0], figures[:, 1] = series.mean((1, 2)), series.std((1, 2))
        figures[:, 2:5] = quantiles(series, [0.05, 0.5, 0.95]).flatten(1).T
    return figures


def summarise(draws: dict[str, Tensor], notes: list[str]) -> Summary:
    names = [
        element_name(name, index) for name, values in draws.items() for index in np.ndindex(values.shape[2:])
    ]
    # A scalar named `x[0]` beside a vector `x`.
    counts, scalar = Counter(names), [t.dim() == 2 for t in draws.values() for _ in np.ndindex(t.shape[2:])]
    names = [repr(n) if counts[n] > 1 and alone else n for n, alone in zip(names, scalar, strict=True)]
    columns = (values.unsqueeze(-1).flatten(2).transpose(0, 1) for values in draws.values())
    figures = torch.cat([by_coordinate(_figures, part) for part in columns if part.shape[-1]]).tolist()
    return Summary(
        {name: dict(zip(COLUMNS, row, strict=True)) for name, row in zip(names, figures, strict=True)}, notes
    )
