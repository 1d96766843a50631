"""Applies a function of one draw to all draws."""

from collections.abc import Callable
from typing import Any

import torch

from torchmc import options
from torchmc.model.layout import Parameters
from torchmc.torch_private import quiet_vmap, tree_leaves, tree_map


@torch.no_grad()
def map_draws(function: Callable[[Any], Any], draws: Parameters, chunk_size: int) -> Parameters:
    size, shape = options.count("chunk_size", chunk_size) or 1, tree_leaves(draws)[0].shape[:2]
    if not shape.numel():
        raise ValueError("This result has no draws.")
    flat = tree_map(lambda t: t.flatten(0, 1), draws)

    def at(index: int | slice) -> Parameters:
        return tree_map(lambda t: t[index], flat)

    # The first draw goes unbatched, so that an error in the function shows as itself.
    first = tree_map(torch.as_tensor, function(at(0)))
    values = tree_map(lambda t: t.new_empty(shape.numel(), *t.shape), first)

    def store(index: int | slice, found: Any) -> None:
        tree_map(lambda whole, part: whole[index].copy_(torch.as_tensor(part)), values, found)

    done, batched = 0, quiet_vmap(function, randomness="different")
    try:
        for done in range(0, shape.numel(), size):
            store(slice(done, done + size), batched(at(slice(done, done + size))))
    except RuntimeError, ValueError:
        for index in range(done, shape.numel()):
            store(index, function(at(index)))
    return tree_map(lambda t: t.unflatten(0, shape), values)
