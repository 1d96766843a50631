"""Summaries of Stan's draws, which are kept with the source as they take hours to make."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.wide.summary import Summary

FOLDER = Path(__file__).parent / "stan_summaries"


@dataclass(frozen=True)
class Reference:
    """`note` says where the summary came from, or why there is none."""

    note: str
    summary: Summary | None = None

    def save(self, name: str) -> None:
        if self.summary:
            arrays = {key: values.astype(np.float32) for key, values in vars(self.summary).items()}
            np.savez_compressed(FOLDER / name, note=self.note, **arrays)

    @classmethod
    def load(cls, name: str) -> Reference | None:
        path = FOLDER / f"{name}.npz"
        if not path.exists():
            return None
        with np.load(path) as saved:
            return cls(str(saved["note"]), Summary(saved["values"], saved["errors"]))
