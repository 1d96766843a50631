"""Compiles a Stan program, and keeps the executable with the seconds that it took."""

import hashlib
import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

BUILDS = Path(__file__).parents[1] / "out" / "stan"


@dataclass(frozen=True)
class Build:
    executable: Path
    seconds: float
    reused: bool


def cmdstan() -> Path:
    folder = os.environ.get("CMDSTAN")
    if not folder or not Path(folder, "makefile").is_file():
        raise FileNotFoundError(
            "Set CMDSTAN to the folder that holds CmdStan's makefile; conda-forge's cmdstan has it in "
            "bin/cmdstan."
        )
    return Path(folder).resolve()


def build(source: Path) -> Build:
    """Compile with CmdStan's default flags, unless this installation has compiled the same text before."""
    home = cmdstan()
    digest = hashlib.sha256(source.read_bytes() + bytes(home) + (home / "makefile").read_bytes())
    folder = BUILDS / f"{source.stem}-{digest.hexdigest()[:8]}"
    executable, receipt = folder / "program", folder / "build.json"
    reused = receipt.exists() and executable.exists()
    if not reused:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        shutil.copyfile(source, executable.with_suffix(".stan"))
        start = time.perf_counter()
        made = subprocess.run(
            ["make", *_compiler(home), executable], cwd=home, capture_output=True, text=True
        )
        if made.returncode:
            raise RuntimeError(f"CmdStan could not build {source}:\n{made.stderr[-2000:]}")
        receipt.write_text(json.dumps({"seconds": time.perf_counter() - start}))
    return Build(executable, json.loads(receipt.read_text())["seconds"], reused)


def _compiler(home: Path) -> list[str]:
    """conda-forge's CmdStan links only with the compiler installed beside it."""
    return [f"CXX={path}" for path in home.parent.glob("*-conda-*-g++")]
