"""Draws the README's picture: Neal's funnel by NumPyro's NUTS and by torchmc, both with default settings."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks import study
from benchmarks.targets import load
from benchmarks.targets.namespace import jax_namespace

SHOWN = 4000


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    target = load("funnel")
    log_prob, low = target.flat_log_prob(jax_namespace()), target.tails[0][0]
    nuts = NUTS(potential_fn=lambda position: -log_prob(position))
    chains = MCMC(
        nuts, num_warmup=1000, num_samples=1000, num_chains=4, chain_method="sequential", progress_bar=False
    )
    chains.run(
        jax.random.PRNGKey(0), init_params=np.random.default_rng(0).uniform(-2, 2, (4, target.dimension))
    )
    ours = target.unconstrain(study.arrays(study.run(target, ess=SHOWN, seed=0)))
    draws = {"NUTS": np.asarray(chains.get_samples()), "torchmc": ours.reshape(-1, target.dimension)[:SHOWN]}
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for axes, (name, rows) in zip(panels, draws.items(), strict=True):
        axes.scatter(rows[:, 1], rows[:, 0], s=3, alpha=0.4, linewidths=0)
        axes.axhline(low, color="black", linestyle=":", linewidth=1)
        title = f"{name}: {(rows[:, 0] < low).mean():.1%} under the exact 5% point"
        axes.set(title=title, xlim=(-15, 15), ylim=(-11, 9), xlabel="x[0]")
    panels[0].set_ylabel("log variance")
    figure.savefig(Path(__file__).parents[1] / "docs/images/funnel.png", dpi=100)


if __name__ == "__main__":
    main()
