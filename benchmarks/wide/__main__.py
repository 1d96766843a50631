"""Run torchmc with default options on the wide set, each run in a new process with empty compile caches.

The error is the largest, in Monte Carlo standard errors, over the mean, variance and three quantiles of
every unconstrained coordinate; its limit grows with their number. `python -m benchmarks.wide.references`
rebuilds the answers that need Stan. Exits with 1 if a run is converged and wrong.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from benchmarks.race.entrants import TORCHMC_COLD
from benchmarks.race.job import Job
from benchmarks.race.process import Worker
from benchmarks.race.records import Record
from benchmarks.targets import NAMES, NEED_POSTERIORDB, WIDE

HEADER = (
    "Target",
    "Seed",
    "Gradients",
    "Seconds",
    "Converged",
    "Error / limit (s.e.)",
    "Largest in",
    "Tail shares",
    "Outcome",
)
DECEIVED = "loss: converged and wrong"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("--posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument(
        "--targets", nargs="+", choices=NAMES, default=WIDE, metavar="NAME", help=f"any of {', '.join(NAMES)}"
    )
    parser.add_argument("--cap", type=float, default=120, help="seconds for each call of sample")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    if given.seeds < 1 or not given.cap > 0:
        parser.error("--seeds and --cap must be positive")
    needing_data = [name for name in given.targets if name in NEED_POSTERIORDB]
    if needing_data and not (given.posteriordb and (given.posteriordb / "posterior_database").is_dir()):
        parser.error(f"--posteriordb must name a clone of stan-dev/posteriordb for {', '.join(needing_data)}")
    return given


def run(job: Job, seed: int) -> Record:
    worker = Worker(job, sys.executable, "benchmarks.wide.worker")
    try:
        return worker.run(seed, {})
    finally:
        worker.close()


def outcome(record: Record) -> str:
    match record.status:
        case "right":
            return "right" if "limit" in record.details else "converged, with no reference"
        case "wrong":
            return DECEIVED if record.details["converged"] else "loss: not converged"
    return f"loss: {record.status}"


def cells(record: Record, cap: float) -> list[str]:
    """Return the cells between the seed and the outcome."""
    if not record.figures:
        return ["", f"over {cap:g}" if record.status == "timed out" else "", "no", "", "", ""]
    details, shares = record.details, record.details.get("tail_shares")
    return [
        f"{record.figures['gradients']:,}",
        f"{record.figures['seconds']:.1f}",
        "yes" if details["converged"] else "no",
        f"{details['error']:.1f} / {details['limit']:.1f}" if "limit" in details else "no reference",
        details.get("worst", ""),
        f"{min(shares):.1%} to {max(shares):.1%}" if shares else "",
    ]


def print_row(*row: object) -> None:
    print("|", " | ".join(map(str, row)), "|", flush=True)


def main() -> None:
    given = parse_arguments()
    posteriordb = str(given.posteriordb.resolve()) if given.posteriordb else None
    print_row(*HEADER)
    print_row(*["---"] * len(HEADER))
    by_outcome, charged = defaultdict(list), []
    for name in given.targets:
        for seed in range(given.seeds):
            record = run(Job(name, TORCHMC_COLD, posteriordb, given.cap), seed)
            print_row(name, seed, *cells(record, given.cap), outcome(record))
            if record.status == "failed":
                print(record.details["error"], file=sys.stderr)
            by_outcome[outcome(record)].append(name)
            charged.append(record.figures["seconds"] if record.status == "right" else given.cap)

    print(f"\nGeometric mean, with a loss charged the cap: {geometric_mean(charged):.1f} s\n")
    for label, names in by_outcome.items():
        print(f"- {label}, {len(names)} of {len(charged)} runs: {', '.join(dict.fromkeys(names))}")
    sys.exit(DECEIVED in by_outcome)


if __name__ == "__main__":
    main()
