"""Benchmark posteriors, each written once for torch, JAX and PyTensor. Importing them imports none."""

from pathlib import Path

from benchmarks.targets import posteriordb as from_data
from benchmarks.targets import synthetic
from benchmarks.targets.database import Database
from benchmarks.targets.target import Target

__all__ = ["NAMES", "NEED_POSTERIORDB", "NOT_RACED", "STARRED", "Target", "load"]

_FROM_DATA = {
    "schools_nc": from_data.schools_nc,
    "schools_c": from_data.schools_c,
    "kilpisjarvi": from_data.kilpisjarvi,
    "diamonds": from_data.diamonds,
    "radon": from_data.radon,
    "irt_2pl": from_data.irt_2pl,
    "arK": from_data.autoregression,
    "earnings": from_data.earnings,
    "gauss_mix": from_data.gauss_mix,
    "gp_pois": from_data.gp_pois,
    "horseshoe": from_data.horseshoe,
}
_SYNTHETIC = {
    "gauss100": synthetic.gauss100,
    "banana": synthetic.banana,
    "funnel": synthetic.funnel,
    "network": synthetic.network,
    "volatility": synthetic.volatility,
    "funnel100": synthetic.funnel100,
    "two_level": synthetic.two_level,
    "nested": synthetic.nested,
    "logistic": synthetic.logistic,
}

NOT_RACED = ("funnel100", "two_level", "nested", "logistic")
NAMES = tuple(name for name in _FROM_DATA | _SYNTHETIC if name not in NOT_RACED)
NEED_POSTERIORDB = tuple(_FROM_DATA)
# The targets that have reference draws.
STARRED = ("schools_nc", "schools_c", "kilpisjarvi", "diamonds", "arK", "earnings", "gauss_mix", "gp_pois")


def load(name: str, posteriordb: Path | None = None) -> Target:
    """Build a target; `posteriordb` is the folder that holds `posterior_database/`."""
    if name in _SYNTHETIC:
        return _SYNTHETIC[name]()
    if name not in _FROM_DATA:
        raise ValueError(f"Unknown target {name!r}; choose from {', '.join(NAMES + NOT_RACED)}.")
    if posteriordb is None:
        raise ValueError(f"Target {name!r} needs the path of a clone of stan-dev/posteriordb.")
    return _FROM_DATA[name](Database(Path(posteriordb)))
