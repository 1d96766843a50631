"""One posterior for each of 200 decay curves, whose sizes span four decades. Writes posteriors.png."""

import matplotlib.pyplot as plt
import torch
from torch.distributions import LogNormal, Normal, constraints

import torchmc

torch.manual_seed(0)
times, sizes, rates = torch.linspace(0, 3, 20), torch.logspace(-2, 2, 200), LogNormal(0, 0.3).sample((200,))
noise = 0.05 * sizes
curves = Normal(sizes[:, None] * torch.exp(-rates[:, None] * times), noise[:, None]).sample()


def log_prob(p, row):
    prior = LogNormal(0, 3).log_prob(p["size"]) + LogNormal(0, 0.3).log_prob(p["rate"])
    return (
        prior + Normal(p["size"] * torch.exp(-p["rate"] * times), row["noise"]).log_prob(row["curve"]).sum()
    )


result = torchmc.sample(
    log_prob,
    {"size": 1.0, "rate": 1.0},
    constraints=constraints.positive,
    observations={"curve": curves, "noise": noise},
    seed=0,
)
low, high = result.draws["rate"].flatten(0, 1).quantile(torch.tensor([0.05, 0.95]), dim=0)
print(f"{((low < rates) & (rates < high)).float().mean():.0%} of the 90% intervals hold the true rate.")
figure, axes = plt.subplots(layout="constrained")
axes.vlines(sizes, low / rates, high / rates)
axes.axhline(1, color="black")
axes.set(xscale="log", xlabel="size of the curve", ylabel="90% interval of the rate, over the truth")
figure.savefig("posteriors.png")
