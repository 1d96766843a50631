"""The outcome of one run, and the JSON-lines file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

WARM_ESS = 4000
COLD_ESS = 1000
MEASURES = ("warm", "gradients", "cold")

# A "beaten" run was stopped because its warmup alone cost more than another peer's whole run.
Status = Literal["right", "wrong", "beaten", "timed out", "failed", "skipped"]


@dataclass(frozen=True)
class Record:
    """`figures` holds the `MEASURES` that the run yields; they count only if it is right."""

    target: str
    sampler: str
    seed: int
    status: Status
    figures: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, line: str) -> Record:
        return cls(**json.loads(line))


class Results:
    """Records in a file, written as they arrive."""

    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self._records = [Record.from_json(line) for line in lines]

    def of(self, target: str, sampler: str) -> list[Record]:
        return [record for record in self._records if (record.target, record.sampler) == (target, sampler)]

    def add(self, record: Record) -> None:
        self._records.append(record)
        with self._path.open("a") as file:
            print(record.to_json(), file=file)

    def discard(self, targets: list[str], samplers: list[str]) -> None:
        self._records = [
            record
            for record in self._records
            if record.target not in targets or record.sampler not in samplers
        ]
        self._path.write_text("".join(f"{record.to_json()}\n" for record in self._records))
