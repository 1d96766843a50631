"""Eight schools in its centred form, whose funnel defeats NUTS. Data from Rubin (1981)."""

import torch
from torch.distributions import HalfCauchy, Normal, constraints

import torchmc

effects = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def log_prob(p):
    priors = Normal(0, 5).log_prob(p["mu"]) + HalfCauchy(5).log_prob(p["tau"])
    schools = Normal(p["mu"], p["tau"]).log_prob(p["theta"]) + Normal(p["theta"], errors).log_prob(effects)
    return priors + schools.sum()


init = {"mu": torch.tensor(0.0), "tau": torch.tensor(1.0), "theta": torch.zeros(8)}
result = torchmc.sample(log_prob, init, constraints={"tau": constraints.positive}, ess=4000, seed=0)
print(result.summary())
in_the_neck = (result.draws["tau"] < 0.246).float().mean()
print(f"{in_the_neck:.1%} of the draws are in the funnel's neck, where 5% belong.")
