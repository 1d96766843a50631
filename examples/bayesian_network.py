"""A Bayesian neural network whose predictive bands widen where there are no data. Writes network.png."""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.distributions import HalfNormal, Normal

import torchmc

torch.manual_seed(0)
x = torch.cat([torch.linspace(-2, -0.7, 10), torch.linspace(0.7, 2, 10)])[:, None]
y = torch.sin(1.5 * x) + 0.3 * torch.randn_like(x)
network = nn.Sequential(nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 1))

posterior = torchmc.ModulePosterior(
    network,
    likelihood=lambda output, extras: Normal(output, extras["noise"]),
    prior={"0": Normal(0, 1), "2": Normal(0, 0.5)},
    extras={"noise": HalfNormal(0.5)},
)
result = posterior.sample(x, y, seed=0)

grid, levels = torch.linspace(-4, 4, 200)[:, None], torch.tensor([0.05, 0.5, 0.95])
low, middle, high = posterior.outputs(result, grid).flatten(0, 1)[..., 0].quantile(levels, dim=0)
lowest, _, highest = posterior.predict(result, grid, seed=0).flatten(0, 1)[..., 0].quantile(levels, dim=0)
figure, axes = plt.subplots(layout="constrained")
axes.fill_between(grid[:, 0], lowest, highest, alpha=0.2, color="C0", label="90% of new points")
axes.fill_between(grid[:, 0], low, high, alpha=0.4, color="C0", label="90% of the curves")
axes.plot(grid, middle)
axes.plot(x, y, "k.", label="data")
axes.set(xlabel="x", ylabel="y")
axes.legend()
figure.savefig("network.png")
