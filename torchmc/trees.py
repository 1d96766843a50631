"""Nested tuples of tensors. These run between ticks, where torch's general pytrees cost too much."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor


def leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple):
        return [leaf for part in tree for leaf in leaves(part)]
    return [tree] if isinstance(tree, Tensor) else []


def structure(tree: Any) -> Hashable:
    if isinstance(tree, tuple):
        return (type(tree), *map(structure, tree))
    return Tensor if isinstance(tree, Tensor) else tree


def each[Tree](function: Callable[..., Tensor], tree: Tree, *others: Any) -> Tree:
    """Apply `function` to the tensors that stand in the same place in each tree."""
    if isinstance(tree, tuple):
        parts = [each(function, *group) for group in zip(tree, *others, strict=True)]
        return tuple.__new__(type(tree), parts)
    return function(tree, *others) if isinstance(tree, Tensor) else tree  # type: ignore[return-value]


def joined[Tree](*parts: Tree) -> Tree:
    """Concatenate trees along the first axis of their tensors."""
    return each(lambda *tensors: torch.cat(tensors), *parts)


def on_host[Tree](tree: Tree) -> Tree:
    """Factorisations need float64, which not every device has."""
    return each(lambda t: t.cpu().double(), tree)


def placed[Tree](tree: Tree, like: Tensor) -> Tree:
    """On the device of `like`, with its floating dtype. The cast comes first, as the device may lack ours."""
    return each(lambda t: (t.to(like.dtype) if t.is_floating_point() else t).to(like.device), tree)


def refill[Tree](tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """A tree of the same structure, holding the next of `tensors`."""
    source = iter(tensors)
    return each(lambda _: next(source), tree)
