"""Reads data sets, programs and reference draws from a clone of stan-dev/posteriordb."""

import json
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.targets.program import Program


def indices(labels: np.ndarray) -> np.ndarray:
    """Convert Stan's labels, which count from one."""
    return labels.astype(np.int64) - 1


@dataclass(frozen=True)
class Database:
    """`root` is the folder that holds `posterior_database/`."""

    root: Path

    def data(self, name: str) -> dict[str, Any]:
        """Return a data set, with its lists as float arrays."""
        entries = json.loads(self._read("data/data", name))
        return {
            key: np.array(value, dtype=np.float64) if isinstance(value, list) else value
            for key, value in entries.items()
        }

    def reference(self, name: str) -> dict[str, np.ndarray]:
        chains = json.loads(self._read("reference_posteriors/draws/draws", name))
        return {key: np.array([chain[key] for chain in chains]) for key in chains[0]}

    def source(self, name: str) -> Path:
        return self.root / "posterior_database" / "models" / "stan" / f"{name}.stan"

    def program(self, name: str, data: str, **correspondence: Any) -> Program:
        return Program(self.source(name), partial(self._read, "data/data", data), **correspondence)

    def _read(self, folder: str, name: str) -> str:
        with zipfile.ZipFile(self.root / "posterior_database" / folder / f"{name}.json.zip") as archive:
            return archive.read(f"{name}.json").decode()
