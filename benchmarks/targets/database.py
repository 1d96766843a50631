"""Reads data sets and reference draws from a clone of stan-dev/posteriordb."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Database:
    """`root` is the folder that holds `posterior_database/`."""

    root: Path

    def data(self, name: str) -> dict[str, Any]:
        """Return a data set, with its lists as float arrays."""
        entries = self._read("data/data", name)
        return {
            key: np.array(value, dtype=np.float64) if isinstance(value, list) else value
            for key, value in entries.items()
        }

    def reference(self, name: str) -> dict[str, np.ndarray]:
        chains = self._read("reference_posteriors/draws/draws", name)
        return {key: np.array([chain[key] for chain in chains]) for key in chains[0]}

    def _read(self, folder: str, name: str) -> Any:
        with zipfile.ZipFile(self.root / "posterior_database" / folder / f"{name}.json.zip") as archive:
            return json.loads(archive.read(f"{name}.json"))
