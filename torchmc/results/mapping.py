"""Applies a function of one draw to all draws."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc import options
from torchmc.model.layout import Parameters
from torchmc.model.randomness import watching_generators
from torchmc.torch_private import quiet_vmap, tree_leaves, tree_map


@torch.no_grad()
def map_draws(function: Callable[[Any], Any], draws: Parameters, chunk_size: int) -> Parameters:
    size, shape = options.count("chunk_size", chunk_size) or 1, tree_leaves(draws)[0].shape[:2]
    if not shape.numel():
        raise ValueError("This result has no draws.")
    flat = tree_map(lambda t: t.flatten(0, 1), draws)

    def at(index: int | slice) -> Parameters:
        return tree_map(lambda t: t[index].clone(), flat)  # The function may write into what it is given.

    def stored(index: int | slice, whole: Tensor, part: Any) -> Tensor:
        if (part := torch.as_tensor(part)).shape != whole[index].shape:
            raise ValueError(f"The function gave the shape {tuple(whole.shape[1:])}, and then another.")
        # A Python branch may give a whole number for one draw and a fraction for the next.
        whole = whole.to(torch.promote_types(whole.dtype, part.dtype))
        whole[index] = part
        return whole

    # The first draw goes unbatched, so that an error in the function shows as itself.
    first, random = watching_generators(lambda: tree_map(torch.as_tensor, function(at(0))))
    values = tree_map(lambda t: t.new_zeros(shape.numel(), *t.shape), first)
    done, batched = 0, quiet_vmap(function, randomness="different")
    # Under `vmap`, a whole chunk would share each number that NumPy or Python draws.
    with contextlib.suppress(RuntimeError, ValueError):
        while done < shape.numel() and not random:
            rows = slice(done, done + size)
            values, done = tree_map(partial(stored, rows), values, batched(at(rows))), done + size
    for index in range(done, shape.numel()):
        values = tree_map(partial(stored, index), values, function(at(index)))
    return tree_map(lambda t: t.unflatten(0, shape), values)
