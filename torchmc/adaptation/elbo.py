"""Trains a user's zuko flow by the evidence lower bound."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchmc.execution import capture
from torchmc.execution.engine import Engine
from torchmc.model.density import warn_of_failure
from torchmc.trees import leaves
from torchmc_flows import Bijection, Composed, ModuleFlow

_ELBO_STEPS = 1000
_ELBO_DRAWS = 32
_ELBO_RATE = 0.01
_REPLAY_TOLERANCE = 0.01  # Of a step's length.


def _captured_step(
    train: Callable[[], None], optimiser: torch.optim.Adam, device: torch.device
) -> Callable[[], None]:
    """A replay of `train`. Raises unless it moves the weights as `train` does from the same state."""
    replay, weights = capture.replayable(train, device), optimiser.param_groups[0]["params"]
    state = [*weights, *(t for moments in optimiser.state.values() for t in moments.values())]
    start = [t.clone() for t in state]

    def move(step: Callable[[], None]) -> Tensor:
        step()
        moved = nn.utils.parameters_to_vector(weights) - nn.utils.parameters_to_vector(start[: len(weights)])
        torch.foreach.copy_(state, start)
        return moved

    replayed, plain = move(replay), move(train)
    if not (replayed - plain).norm() <= _REPLAY_TOLERANCE * plain.norm():
        raise RuntimeError("the replayed step gives other weights than the plain one")
    return replay


def own_transform(flow: nn.Module, like: Tensor) -> nn.Module:
    """A copy of a zuko flow's transform, so that the user's flow stays as it is."""
    return copy.deepcopy(getattr(flow, "transform", flow)).to(like)


def fit_module(engine: Engine, flow: nn.Module, outer: Bijection) -> Composed:
    """Train a copy of a zuko flow, on top of `outer`, by the evidence lower bound."""
    like, ranks = leaves(outer)[0], engine.ranks
    transform = own_transform(flow, like).requires_grad_()
    transform.load_state_dict(ranks.agreed(transform.state_dict()))
    geometry = Composed(ModuleFlow(transform), outer)
    # A minibatch is recorded anew for each step, and ranks must talk within one.
    fixed = engine.density.key is not None and engine.minibatch is None and ranks.size == 1
    captured = fixed and engine.captures and capture.available(like.device)
    # The fused CUDA kernel reads its rate as float32, whatever the weights are.
    rate = like.new_tensor(_ELBO_RATE, dtype=torch.float32) if captured else _ELBO_RATE
    optimiser = torch.optim.Adam(transform.parameters(), rate, fused=captured or None, capturable=captured)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _ELBO_STEPS)
    noise = engine.normal(math.ceil(_ELBO_DRAWS / ranks.size), len(like), like=like)

    def train() -> None:
        with torch.enable_grad():
            position, log_det = geometry.forward(noise)
            density = engine.minibatch() if engine.minibatch else engine.density
            score = density(position.detach()).gradient.nan_to_num(0, 0, 0)
            optimiser.zero_grad()
            (-(score * position).sum(-1) - log_det).mean().backward()
        gradients = [parameter.grad for parameter in transform.parameters() if parameter.grad is not None]
        if ranks.size > 1:
            mean = ranks.reduced(nn.utils.parameters_to_vector(gradients)) / ranks.size
            nn.utils.vector_to_parameters(mean, gradients)
        nn.utils.clip_grad_norm_(transform.parameters(), 10.0)
        optimiser.step()

    step = train
    if captured:
        try:
            step = _captured_step(train, optimiser, like.device)
        except RuntimeError as cause:
            warn_of_failure("the flow's training without a CUDA graph, as capture", cause)
    for _ in range(_ELBO_STEPS):
        step()
        schedule.step()
        noise.copy_(engine.normal(*noise.shape, like=like))
    engine.evaluations += _ELBO_STEPS * len(noise) * ranks.size
    transform.requires_grad_(False)
    return geometry
