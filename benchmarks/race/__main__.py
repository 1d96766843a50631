"""Race torchmc against other samplers, and write a table and a plot.

Results already in the output folder are kept, so the same command continues an interrupted race.
"""

import argparse
from pathlib import Path

from benchmarks.race.entrants import PEERS, TORCHMC
from benchmarks.race.plot import save_plot
from benchmarks.race.records import Record, Results
from benchmarks.race.schedule import Plan, race_target
from benchmarks.race.table import markdown
from benchmarks.stan.build import cmdstan
from benchmarks.targets import NAMES, NEED_POSTERIORDB


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)

    def add_subset(flag: str, names: list[str]) -> None:
        description = f"any of {', '.join(names)} (default: all; the bare flag means none)"
        parser.add_argument(flag, nargs="*", choices=names, default=names, metavar="NAME", help=description)

    parser.add_argument("--posteriordb", type=Path, help="the folder that holds posterior_database/")
    add_subset("--targets", list(NAMES))
    add_subset("--peers", list(PEERS))
    add_subset("--ours", list(TORCHMC))
    parser.add_argument(
        "--peers-python",
        type=Path,
        default=Path(".venv-peers/bin/python"),
        help="the interpreter that has the peers",
    )
    parser.add_argument("--seeds", type=int, default=3, help="for torchmc and the peers near the best")
    parser.add_argument(
        "--cap", type=float, default=30, help="seconds for a peer's warmup, and for its sampling"
    )
    parser.add_argument("--again", action="store_true", help="replace earlier results of the chosen runs")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    arguments = parser.parse_args()

    if arguments.seeds < 1 or not arguments.cap > 0:
        parser.error("--seeds and --cap must be positive")
    if arguments.peers and not arguments.peers_python.is_file():
        parser.error(
            f"--peers-python names no file, {arguments.peers_python}. Set the peers up with: "
            "python3.14 -m venv .venv-peers && .venv-peers/bin/pip install --group peers"
        )
    if "stan" in arguments.peers:
        try:
            cmdstan()
        except FileNotFoundError as error:
            parser.error(f"{error} Or leave stan out of --peers.")
    needing_data = [name for name in arguments.targets if name in NEED_POSTERIORDB]
    if needing_data and not (
        arguments.posteriordb and (arguments.posteriordb / "posterior_database").is_dir()
    ):
        parser.error(f"--posteriordb must name a clone of stan-dev/posteriordb for {', '.join(needing_data)}")
    return arguments


def describe(record: Record) -> str:
    figures = "".join(f", {measure} {value:.3g}" for measure, value in record.figures.items())
    line = f"{record.target}, {record.sampler}, seed {record.seed}: {record.status}{figures}"
    return f"{line}\n{record.details['error']}" if record.status == "failed" else line


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.out / "race.jsonl")
    plan = Plan(
        arguments.peers + arguments.ours,
        arguments.seeds,
        arguments.cap,
        arguments.posteriordb,
        arguments.peers_python.absolute(),
    )
    if arguments.again:
        results.discard(arguments.targets, plan.samplers)
    for target in arguments.targets:
        for record in race_target(target, plan, results):
            print(describe(record), flush=True)

    table, plot = arguments.out / "race.md", arguments.out / "race.png"
    table.write_text(markdown(results))
    save_plot(results, plot)
    print(f"Wrote {table} and {plot}")


if __name__ == "__main__":
    main()
