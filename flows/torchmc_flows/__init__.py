"""Bijections from a latent space, where a posterior is near standard normal, to its own space."""

from torchmc_flows.basis import Basis
from torchmc_flows.bijection import Bijection, Composed, Point, Target, pull_back, to_latent, to_model
from torchmc_flows.iaf import IAF, Layer
from torchmc_flows.linear import Linear
from torchmc_flows.module import ModuleFlow, smooth_iaf
from torchmc_flows.per_observation import PerObservation
from torchmc_flows.tails import Radial, Tails
from torchmc_flows.warp import Warp

__all__ = [
    "IAF",
    "Basis",
    "Bijection",
    "Composed",
    "Layer",
    "Linear",
    "ModuleFlow",
    "PerObservation",
    "Point",
    "Radial",
    "Tails",
    "Target",
    "Warp",
    "pull_back",
    "smooth_iaf",
    "to_latent",
    "to_model",
]
