"""The Stan program that defines a posterior, and how its variables correspond to ours."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Draws = dict[str, np.ndarray]


def _nothing(draws: Draws) -> Draws:
    return {}


@dataclass(frozen=True)
class Program:
    """A program, with its data.

    Attributes:
        read_data: Gives the data as JSON.
        renamed: Stan's name for each variable that we call something else.
        theirs: Computes, from our variables, those of Stan's that we parameterise differently.
        ours: The reverse.
    """

    source: Path
    read_data: Callable[[], str]
    renamed: dict[str, str] = field(default_factory=dict)
    theirs: Callable[[Draws], Draws] = _nothing
    ours: Callable[[Draws], Draws] = _nothing

    def to_stan(self, draws: Draws) -> Draws:
        return {self.renamed.get(name, name): values for name, values in draws.items()} | self.theirs(draws)

    def from_stan(self, draws: Draws) -> Draws:
        names = {theirs: ours for ours, theirs in self.renamed.items()}
        return {names.get(name, name): values for name, values in draws.items()} | self.ours(draws)


def own_program(name: str, **data: np.ndarray | int) -> Program:
    """A simulated target's program, which posteriordb does not have."""
    source = Path(__file__).parents[1] / "stan" / "programs" / f"{name}.stan"
    return Program(source, lambda: json.dumps(data, default=np.ndarray.tolist))


def assemble(columns: Draws) -> Draws:
    """Gather columns such as `L[2,1]` or `L.2.1` into arrays, whose own axes come last."""
    entries: dict[str, dict[tuple[int, ...], np.ndarray]] = {}
    for key, values in columns.items():
        name, *index = re.findall(r"\w+", key)
        entries.setdefault(name, {})[tuple(map(int, index))] = values
    arrays = {}
    for name, by_index in entries.items():
        stacked = np.stack([by_index[index] for index in sorted(by_index)], axis=-1)
        arrays[name] = stacked.reshape((*stacked.shape[:-1], *max(by_index)))
    return arrays
