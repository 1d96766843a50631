"""Benchmark posteriors, each written once for torch, JAX and PyTensor. Importing them imports none."""

from pathlib import Path

from benchmarks.targets import fields, hierarchies, latent_traits, others, recursions, synthetic
from benchmarks.targets import posteriordb as from_data
from benchmarks.targets.database import Database
from benchmarks.targets.target import Target

__all__ = ["NAMES", "NEED_POSTERIORDB", "NOT_RACED", "STARRED", "WIDE", "Target", "load"]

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
    "glmm": hierarchies.glmm,
    "glmm1": hierarchies.glmm1,
    "pilots": hierarchies.pilots,
    "election": hierarchies.election,
    "rats": hierarchies.rats,
    "radon_all": hierarchies.radon_all,
    "dogs": hierarchies.dogs,
    "loss_curves": hierarchies.loss_curves,
    "bones": latent_traits.bones,
    "latent_irt": latent_traits.latent_irt,
    "recapture": latent_traits.recapture,
    "bym2": fields.bym2,
    "accel_gp": fields.accel_gp,
    "kronecker_gp": fields.kronecker_gp,
    "prophet": fields.prophet,
    "garch": recursions.garch,
    "hmm_example": recursions.hmm_example,
    "hmm_drive": recursions.hmm_drive,
    "one_compartment": recursions.one_compartment,
    "mixture": others.mixture,
    "dugongs": others.dugongs,
    "wells": others.wells,
}
_SYNTHETIC = {
    "gauss100": synthetic.gauss100,
    "banana": synthetic.banana,
    "funnel": synthetic.funnel,
    "network": synthetic.network,
    "volatility": synthetic.volatility,
    "slopes": hierarchies.slopes,
    "funnel100": synthetic.funnel100,
    "two_level": synthetic.two_level,
    "nested": synthetic.nested,
    "logistic": synthetic.logistic,
}

NOT_RACED = ("funnel100", "two_level", "nested", "logistic")
WIDE = tuple(name for name in _FROM_DATA | _SYNTHETIC if name not in NOT_RACED)
NAMES = (*WIDE, "hmm_long")
NEED_POSTERIORDB = tuple(_FROM_DATA)
# The targets that have reference draws.
STARRED = (
    "schools_nc",
    "schools_c",
    "kilpisjarvi",
    "diamonds",
    "arK",
    "earnings",
    "gauss_mix",
    "gp_pois",
    "garch",
    "hmm_example",
    "hmm_drive",
    "one_compartment",
)


def load(name: str, posteriordb: Path | None = None) -> Target:
    """Build a target; `posteriordb` is the folder that holds `posterior_database/`."""
    database = None if posteriordb is None else Database(Path(posteriordb))
    if name == "hmm_long":
        return recursions.hmm_long(database)
    if name in _SYNTHETIC:
        return _SYNTHETIC[name]()
    if name not in _FROM_DATA:
        raise ValueError(f"Unknown target {name!r}; choose from {', '.join(NAMES + NOT_RACED)}.")
    if database is None:
        raise ValueError(f"Target {name!r} needs the path of a clone of stan-dev/posteriordb.")
    return _FROM_DATA[name](database)
