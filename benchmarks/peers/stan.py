"""CmdStan's NUTS with its defaults, on posteriordb's program, a process for each chain."""

import time

import numpy as np

from benchmarks.peers import CHAINS, Cost, Peer, available_cores
from benchmarks.stan.executable import EXACT_FIGURES, Executable, read_adaptation, read_columns
from benchmarks.targets import Target
from benchmarks.targets.program import assemble

# Stan's last window of warmup, in which the metric is final.
FINAL_WINDOW = 50


class Stan(Peer):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._executable = Executable(target.program)
        build = self._executable.build
        self.saved_seconds = build.seconds if build.reused else 0.0

    def warm_up(self, seed: int) -> Cost:
        """Time the warmup; `complete` supplies its gradients."""
        self._seed = seed
        start = time.perf_counter()
        files = self._executable.sample(
            [["num_samples=1"]] * CHAINS, seed, available_cores(), (EXACT_FIGURES,)
        )
        elapsed = time.perf_counter() - start
        variables = set(self._target.program.to_stan(self._target.placeholders()))
        self._continuations = []
        for chain, file in enumerate(files):
            step_size, diagonal = read_adaptation(file)
            metric = self._executable.write(f"metric{chain}", {"inv_metric": diagonal})
            last = assemble({key: values[-1] for key, values in read_columns(file, variables).items()})
            init = self._executable.write(f"init{chain}", last)
            tuning = ["algorithm=hmc", f"stepsize={step_size!r}", f"metric_file={metric}"]
            self._continuations.append(["num_warmup=0", "adapt", "engaged=false", *tuning, f"init={init}"])
        return Cost(elapsed, 0)

    def complete(self, warmup: Cost) -> Cost:
        """Repeat the warmup off the clock, as Stan reports its gradients only by writing every draw."""
        arguments = [["num_samples=1", "save_warmup=true"]] * CHAINS
        files = self._executable.sample(arguments, self._seed, available_cores())
        steps = sum(read_columns(file, {"n_leapfrog__"})["n_leapfrog__"] for file in files)
        self._seconds_per_draw = warmup.seconds * steps[-FINAL_WINDOW:].mean() / steps.sum()
        return Cost(warmup.seconds, int(steps.sum()))

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        draws = max(100, min(draws, int(seconds / self._seconds_per_draw)))
        arguments = [[f"num_samples={draws}", *continuation] for continuation in self._continuations]
        start = time.perf_counter()
        files = self._executable.sample(arguments, self._seed, available_cores())
        elapsed = time.perf_counter() - start
        self._seconds_per_draw = elapsed / draws
        found = self._executable.draws(files, self._target.placeholders())
        return self._target.unconstrain(found), Cost(elapsed, int(found["n_leapfrog__"].sum()))
