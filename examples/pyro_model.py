"""The classic pump failures as a Pyro model, sampled unchanged. Writes pumps.png."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import torchmc.pyro

failures = torch.tensor([5.0, 1, 5, 14, 3, 19, 1, 1, 4, 22])
hours = torch.tensor([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])


def model(hours, failures):
    shape = pyro.sample("shape", dist.Exponential(1.0))
    inverse_scale = pyro.sample("inverse_scale", dist.Gamma(0.1, 1.0))
    with pyro.plate("pumps", len(hours)):
        rate = pyro.sample("rate", dist.Gamma(shape, inverse_scale))
        pyro.sample("failures", dist.Poisson(rate * hours), obs=failures)


result = torchmc.pyro.sample(model, args=(hours, failures), seed=0)
print(result.summary())
figure, axes = plt.subplots(layout="constrained")
axes.boxplot(result.draws["rate"].flatten(0, 1).numpy(), whis=(5, 95), showfliers=False)
axes.set(yscale="log", xlabel="pump", ylabel="failures per thousand hours")
figure.savefig("pumps.png")
