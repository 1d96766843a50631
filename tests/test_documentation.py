"""Every example, and the Python blocks of every page, run as written."""

import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

import torchmc

ROOT = Path(__file__).parents[1]


def source(path):
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".py" else "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.py"))]
ARGUMENTS = {"vae.py": ["--seeds=1", "--epochs=2", "--stages=5"]}
# What a page that ends with no `result` must achieve.
CHECKS = {
    "vae.py": lambda names: -200 < names["likelihood"] < 0,
    "vaes.md": lambda names: names["log_likelihood"].isfinite().all(),
    "monte_carlo_em.py": lambda names: all(
        abs(path[-100:].mean() - names["TRUTH"][name]) < 0.2 for name, path in names["paths"].items()
    ),
}


@pytest.mark.parametrize("path", [path for path in PAGES if source(path)], ids=lambda path: path.name)
def test_it_runs_and_succeeds(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", [path.name, *ARGUMENTS.get(path.name, [])])
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (
        one_rank | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ).items():
        monkeypatch.setenv(name, value)
    names = {"__name__": "__main__"}
    with torch.random.fork_rng():
        exec(source(path), names)
    assert CHECKS.get(path.name, lambda names: names["result"].converged)(names)


def test_the_reference_names_every_public_object_and_option():
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("api.md", "options.md"))
    calls = torchmc.sample, torchmc.Sampler, torchmc.sample_smc
    names = {*torchmc.__all__, *(name for call in calls for name in inspect.signature(call).parameters)}
    assert not {name for name in names if not re.search(rf"[`( ]{name}[`(=,]", text)}


def test_links_lead_somewhere():
    pages = [page for page in PAGES if page.suffix == ".md"]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links and not [link for link in links if not link.exists()]
