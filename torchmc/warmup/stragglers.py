"""Finds chains that are stuck where the posterior has no mass to speak of."""

import torch
from torch import Tensor

from torchmc.adaptation.fisher import donors
from torchmc.trees import each
from torchmc_flows import Point

_NEGLIGIBLE = 20.0


def stragglers(points: Point) -> Tensor:
    """Marks the chains to restart, from latent points `[time, chain, d]`.

    Low density alone is no reason, as a wide mode can hold most of the mass. The mass around a chain
    is its density times the volume that its own positions and scores imply, and both must fall short
    of the best chain's by a margin that grows with the dimension, as the volume's error does.
    """
    position, log_density, gradient = points
    margin = _NEGLIGIBLE + position.shape[-1]
    early, late = (half.mean(0) for half in log_density.tensor_split(2))
    low = late < late.max() - margin
    if len(position) < 4 or not low.any():
        return torch.zeros_like(low)
    log_volume = ((position.var(0) / gradient.var(0)).log() / 4).sum(-1)
    # A chain that never moved is stuck; one whose scores never vary may be on a vast plateau.
    log_mass = late + log_volume.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    best = torch.where(low, log_mass, log_mass.nan_to_num(posinf=-torch.inf))[~low].max()
    # One that is still climbing may be on its way to a mode that no other chain has found.
    arrived = late - early < (late.max() - late) / 100
    return low & arrived & (log_mass < best - margin)


def restarted(point: Point, stuck: Tensor) -> Point:
    """`point` `[chain, ...]`, with each stuck chain moved to where a sound one is."""
    source = donors(stuck)
    return each(lambda t: t[source], point)
