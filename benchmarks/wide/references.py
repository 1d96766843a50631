"""Build the reference answers: from exact draws, from posteriordb's, or else from a long run of Stan.

Stan's draws count only with no divergence, R-hat under 1.01 and enough effective draws. It gets smaller
steps if it diverges and more draws if it mixes slowly, until the cap. Failing that, its last draws with few
divergences and R-hat under 1.05 serve as a rough reference. Summaries already there are kept.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import effective_draws, largest_rhat
from benchmarks.peers import CHAINS, available_cores
from benchmarks.stan.executable import Executable
from benchmarks.targets import NAMES, Target, load
from benchmarks.targets.program import assemble
from benchmarks.wide.store import Reference
from benchmarks.wide.summary import summarise

EXACT_DRAWS = 25_000
MOST_DRAWS = 40_000
ACCEPTANCES = (0.9, 0.99)
RHAT_LIMIT, LEAST_ESS = 1.01, 1000
ROUGH_RHAT, ROUGH_DIVERGENT_SHARE = 1.05, 0.01


def without_stan(target: Target) -> Reference | None:
    """Return the reference if it needs no sampling."""
    if target.draw_exactly is not None:
        draws = target.draw_exactly(np.random.default_rng(0), (CHAINS, EXACT_DRAWS))
        return Reference("exact draws", summarise(target.comparable(draws)))
    if target.read_reference is not None:
        draws = target.program.from_stan(assemble(target.reference()))
        return Reference("posteriordb's draws", summarise(target.comparable(draws)))
    # Quadrature serves where Stan misses the neck of a funnel, which it can do without a warning.
    return Reference("exact tails only") if target.tails else None


def from_stan(target: Target, draws: int, cap: float, cores: int) -> Reference:
    if absence := target.program_absence():
        return Reference(absence)
    executable = Executable(target.program)
    deadline, acceptances = time.monotonic() + cap, list(ACCEPTANCES)
    attempts, rough, last_seconds = [], None, 0.0
    while acceptances and draws <= MOST_DRAWS and (start := time.monotonic()) + 2 * last_seconds < deadline:
        arguments = [[f"num_samples={draws}", "adapt", f"delta={acceptances[0]}"]] * CHAINS
        try:
            files = executable.sample(arguments, len(attempts), cores, seconds=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            attempts.append(f"over the cap of {cap:g} s")
            break
        last_seconds = time.monotonic() - start
        found = executable.draws(files, target.placeholders())
        free = target.comparable(found)
        divergences, rhat, ess = int(found["divergent__"].sum()), largest_rhat(free), effective_draws(free)
        attempts.append(
            f"{CHAINS * draws:,} draws at acceptance {acceptances[0]}, {divergences} divergent, "
            f"R-hat {rhat:.3f}, ESS {ess:,.0f}"
        )
        if rhat < ROUGH_RHAT and divergences < ROUGH_DIVERGENT_SHARE * CHAINS * draws:
            rough = Reference(f"Stan, rough: {attempts[-1]}", summarise(free))
        if divergences:
            del acceptances[0]
        elif rhat < RHAT_LIMIT and ess >= LEAST_ESS:
            return Reference(f"Stan: {attempts[-1]}", summarise(free))
        else:
            draws *= 2
    return rough or Reference(f"Stan gave none: {'; then '.join(attempts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--posteriordb", type=Path, required=True, help="the folder that holds posterior_database/"
    )
    parser.add_argument("--targets", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--cap", type=float, default=600, help="seconds of Stan's sampling for a target")
    parser.add_argument("--draws", type=int, default=2500, help="of each chain, in the first attempt")
    parser.add_argument("--cores", type=int, default=available_cores())
    parser.add_argument("--again", action="store_true", help="replace the summaries that are there")
    given = parser.parse_args()
    if given.cores < 1 or not given.cap > 0 or not 100 <= given.draws <= MOST_DRAWS:
        parser.error(f"--cores and --cap must be positive, and --draws from 100 to {MOST_DRAWS}")
    for name in given.targets:
        target = load(name, given.posteriordb)
        reference = without_stan(target) or (not given.again and Reference.load(name))
        if not reference:
            reference = from_stan(target, given.draws, given.cap, given.cores)
            reference.save(name)
        print(f"{name:16} {reference.note}", flush=True)


if __name__ == "__main__":
    main()
