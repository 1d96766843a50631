"""Monte Carlo EM for a logistic regression with random intercepts. Writes em.png."""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal

import torchmc

GROUPS, MEMBERS = 200, 20
TRUTH = {"slope": 1.5, "mean": -0.5, "spread": 0.8}


class RandomIntercepts(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.mean, self.log_spread = (nn.Parameter(torch.tensor(0.0)) for _ in range(3))

    def forward(self, intercepts, x, y):
        prior = Normal(self.mean, self.log_spread.exp()).log_prob(intercepts).sum()
        return prior + Bernoulli(logits=intercepts[..., None] + self.slope * x).log_prob(y).sum()


torch.manual_seed(0)
x = torch.randn(GROUPS, MEMBERS)
y = Bernoulli(logits=Normal(TRUTH["mean"], TRUTH["spread"]).sample((GROUPS, 1)) + TRUTH["slope"] * x).sample()

model = RandomIntercepts()
optimiser = torch.optim.Adam(model.parameters(), 0.03)
sampler = torchmc.Sampler(model, torch.zeros(GROUPS), args=(x, y), seed=0)
history = []
for _ in range(300):
    intercepts = sampler.step()
    optimiser.zero_grad()
    (-model(intercepts, x, y) / len(intercepts)).backward()
    optimiser.step()
    history.append(torch.stack([model.slope, model.mean, model.log_spread.exp()]).detach())

paths = dict(zip(TRUTH, torch.stack(history).T, strict=True))
figure, axes = plt.subplots(layout="constrained")
for name, path in paths.items():
    print(f"{name}: {path[-100:].mean():.2f}, where the truth is {TRUTH[name]}")
    (line,) = axes.plot(path, label=name)
    axes.axhline(TRUTH[name], color=line.get_color(), linestyle=":")
axes.set(xlabel="step", ylabel="estimate (dotted: truth)")
axes.legend()
figure.savefig("em.png")
