"""Map five samplers over sixteen geometries, or with --draws, score your own sampler on one.

Each run's scores, R-hat, ESS and seconds go to map.json in --out, and the heat map to map.png.
"""

import itertools
import json
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import study
from benchmarks.geometry_map import plot, samplers
from benchmarks.geometry_map.scores import judge_of
from benchmarks.geometry_map.targets import ATTRIBUTES, Geometry, cells

_STRESS = Geometry(dimension=32, correlation=0.9, freedom=3.0, distance=12.0)


def _score(target: Geometry, path: Path) -> None:
    draws = torch.from_numpy(np.load(path))
    if draws.shape[-1] != target.dimension:
        raise SystemExit(f"{path} has shape {tuple(draws.shape)}; its last axis must be {target.dimension}.")
    for name, delta in judge_of(target).deltas(draws).items():
        print(f"{name}: {delta:.1f}")


def main() -> None:
    parser = study.parser(__doc__)
    for name in ATTRIBUTES:
        level = getattr(_STRESS, name)
        parser.add_argument(f"--{name}", type=type(level), default=level, help="its stressed level")
    parser.add_argument("--draws", type=Path, help="a .npy of [..., d] from the target with all four levels")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    given = parser.parse_args()
    stress = Geometry(*(getattr(given, name) for name in ATTRIBUTES))
    if given.draws:
        return _score(stress, given.draws)

    targets = list(dict.fromkeys(cells(stress)))
    jobs = itertools.product(targets, samplers.NAMES, range(given.seeds))
    records, runs = study.in_parallel(samplers.record, jobs, given.workers), {}
    study.print_header("Cell", "Sampler", "Delta", "Converged", "R-hat", "ESS", "Seconds")
    for target, name in itertools.product(targets, samplers.NAMES):
        seeds = runs.setdefault(str(target), {})[name] = list(itertools.islice(records, given.seeds))
        medians = (f"{median(run[key] for run in seeds):.2f}" for key in ("r_hat", "ess", "seconds"))
        study.print_row(
            target, name, f"{plot.worst_delta(seeds):.1f}", sum(run["converged"] for run in seeds), *medians
        )
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "map.json").write_text(json.dumps(runs, indent=1))
    plot.draw(runs, given.out / "map.png")


if __name__ == "__main__":
    main()
