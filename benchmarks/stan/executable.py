"""Runs a built program on its data, through CmdStan's command line."""

import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.stan.build import build
from benchmarks.targets.program import Draws, Program, assemble

EXACT_FIGURES = "sig_figs=18"


class Executable:
    def __init__(self, program: Program) -> None:
        self.build = build(program.source)
        self._program = program
        self._scratch = tempfile.TemporaryDirectory(prefix="torchmc-stan-")
        self._folder = Path(self._scratch.name)
        self._data = self._folder / "data.json"
        self._data.write_text(program.read_data())

    def log_prob(self, point: Draws) -> float:
        """Return Stan's unconstrained log density, at a point given by our constrained variables."""
        values = self.write("point", self._program.to_stan(point))
        output = self._run("log_prob", ["log_prob", f"constrained_params={values}"], [EXACT_FIGURES])
        return float(read_columns(output, {"lp__"})["lp__"][0])

    def sample(
        self,
        arguments: list[list[str]],
        seed: int,
        cores: int,
        output: tuple[str, ...] = (),
        seconds: float | None = None,
    ) -> list[Path]:
        """Run a chain for each list of arguments to `sample`; the next call overwrites their files.

        Raises `subprocess.TimeoutExpired` as soon as a chain overruns its share of `seconds`.
        """
        start = time.monotonic()

        def run(chain: int) -> Path:
            command = [f"id={chain + 1}", "random", f"seed={seed}", "sample", *arguments[chain]]
            share = min(1, (chain // cores + 1) * cores / len(arguments))
            limit = seconds and start + share * seconds - time.monotonic()
            return self._run(f"chain{chain}", command, list(output), limit)

        if cores == 1:  # A pool would start the next chain after a failure.
            return [run(chain) for chain in range(len(arguments))]
        with ThreadPoolExecutor(cores) as pool:
            return list(pool.map(run, range(len(arguments))))

    def draws(self, files: list[Path], example: Draws) -> Draws:
        """Return our variables [chain, draw, ...], of which `example` is one value, and Stan's statistics."""
        names = {*self._program.to_stan(example), "divergent__", "n_leapfrog__"}
        chains = [read_columns(file, names) for file in files]
        return self._program.from_stan(
            assemble({key: np.stack([chain[key] for chain in chains]) for key in chains[0]})
        )

    def write(self, name: str, variables: Draws) -> Path:
        path = self._folder / f"{name}.json"
        path.write_text(json.dumps({key: np.asarray(values).tolist() for key, values in variables.items()}))
        return path

    def _run(self, name: str, method: list[str], output: list[str], seconds: float | None = None) -> Path:
        path = self._folder / f"{name}.csv"
        command = [self.build.executable, *method, "data", f"file={self._data}"]
        command += ["output", f"file={path}", "refresh=0", *output]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        if done.returncode:
            raise RuntimeError(f"{self._program.source.name} failed:\n{(done.stdout + done.stderr)[-2000:]}")
        return path


def read_columns(path: Path, variables: set[str]) -> Draws:
    """Return the columns of these variables, leaving unparsed the generated quantities that follow."""
    with path.open() as file:
        lines = (line.rstrip() for line in file if not line.startswith("#"))
        header = next(lines).split(",")
        wanted = [index for index, key in enumerate(header) if key.partition(".")[0] in variables]
        end = wanted[-1] + 1
        table = np.array([np.array(line.split(",", end)[:end], dtype=np.float64) for line in lines if line])
    return {header[index]: table[:, index] for index in wanted}


def read_adaptation(path: Path) -> tuple[float, np.ndarray]:
    """Return the step size and the inverse metric's diagonal, which Stan writes as comments."""
    step_size, diagonal = re.search(r"# Step size = (.+)\n#.*\n# (.+)", path.read_text()).groups()
    return float(step_size), np.array(diagonal.split(","), dtype=np.float64)
