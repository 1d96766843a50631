"""Every example, and the Python blocks of every page, run as written."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def source(path):
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".py" else "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.py"))]


@pytest.mark.parametrize("path", [path for path in PAGES if source(path)], ids=lambda path: path.name)
def test_it_runs_and_converges(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with torch.random.fork_rng():
        exec(source(path), names)
    assert names["result"].converged
