"""The cache of reference answers, which also records why a target has none."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.wide.summary import Summary

FOLDER = Path(__file__).parents[1] / "out" / "references"


@dataclass(frozen=True)
class Reference:
    """`note` says where the summary came from, or why there is none."""

    note: str
    summary: Summary | None = None

    def save(self, name: str) -> None:
        arrays = self.summary and {key: values.tolist() for key, values in vars(self.summary).items()}
        FOLDER.mkdir(parents=True, exist_ok=True)
        (FOLDER / f"{name}.json").write_text(json.dumps({"note": self.note, "summary": arrays}))

    @classmethod
    def load(cls, name: str) -> Reference | None:
        path = FOLDER / f"{name}.json"
        if not path.exists():
            return None
        saved = json.loads(path.read_text())
        arrays = saved["summary"]
        return cls(saved["note"], arrays and Summary(**{key: np.array(rows) for key, rows in arrays.items()}))
