"""Tuned chains as plain tensors, numbers, lists and dicts, which load with `weights_only=True`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

import torchmc_flows
from torchmc.adaptation.conditionals import Conditionals
from torchmc.adaptation.elbo import own_transform
from torchmc.adaptation.hierarchy import Hierarchy, Level
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC, WALNUTS, Kernel, Noise
from torchmc.trees import each, leaves, refill
from torchmc.warmup.choices import FlowOption
from torchmc.warmup.plan import Tuned
from torchmc_flows import ModuleFlow, Point

_MAPS = {name: getattr(torchmc_flows, name) for name in torchmc_flows.__all__}
_MAPS |= {kind.__name__: kind for kind in (Hierarchy, Level, Conditionals)}
_KERNELS = {kind.__name__: kind for kind in (GHMC, WALNUTS)}


def _plain(geometry: Any) -> Any:
    if isinstance(geometry, Tensor):
        return geometry.clone()
    if isinstance(geometry, ModuleFlow):
        return {"kind": "ModuleFlow", "weights": dict(geometry.transform.state_dict())}
    if type(geometry) is tuple:
        return list(map(_plain, geometry))
    return {"kind": type(geometry).__name__} | {
        name: _plain(part) for name, part in geometry._asdict().items()
    }


def _placed(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None, copy=True)


def _geometry(plain: Any, like: Tensor, flow: FlowOption) -> Any:
    if isinstance(plain, Tensor):
        return _placed(plain, like)
    if isinstance(plain, list):
        return tuple(_geometry(part, like, flow) for part in plain)
    if plain["kind"] == "ModuleFlow":
        if not isinstance(flow, nn.Module):
            raise ValueError("This state was tuned with a flow object; pass the same kind of flow as flow=.")
        transform = own_transform(flow, like).requires_grad_(False)
        transform.load_state_dict(plain["weights"])
        return ModuleFlow(transform)
    kind: Any = _MAPS[plain["kind"]]
    return kind(*(_geometry(plain[name], like, flow) for name in kind._fields))


def snapshot_chains(chains: Any) -> dict[str, Any]:
    name = type(chains.kernel).__name__
    return {
        "kernel": name,
        "settings": dataclasses.asdict(chains.kernel) if type(chains.kernel) is _KERNELS.get(name) else None,
        "geometry": _plain(chains.geometry),
        "step": each(Tensor.clone, chains.step),
        "coherence": chains.coherence,
        "state": [t.clone() for t in leaves(chains.state)],
    }


def snapshot_tuned(tuned: Tuned) -> dict[str, Any]:
    return snapshot_chains(tuned.chains) | {
        "correlation_time": tuned.correlation_time,
        "cost": tuned.cost,
        "hierarchy": tuned.hierarchy and _plain(tuned.hierarchy),
        "tails": tuned.tails and _plain(tuned.tails),
        "watched": tuned.watched.clone(),
        "choices": dict(tuned.choices),
    }


def restore_chains(
    saved: dict[str, Any], engine: Engine, like: Tensor, kernel: Kernel | None, flow: FlowOption
) -> Chains:
    """`like` is `[chain, d]`. A kernel or flow of the user's own cannot be saved, so it is passed again."""
    state = [_placed(t, like) for t in saved["state"]]
    if state[0].shape != like.shape:
        raise ValueError(
            f"This state holds {len(state[0])} chains of {state[0].shape[1]} coordinates, but the sampler "
            f"has {len(like)} of {like.shape[1]}."
        )
    if saved["settings"] is not None:
        kernel = _KERNELS[saved["kernel"]](**saved["settings"])
    if kernel is None or type(kernel).__name__ != saved["kernel"]:
        raise ValueError(f"This state was tuned for the kernel {saved['kernel']}; pass one as kernel=.")
    step = each(lambda t: _placed(t, like), saved["step"])
    chains = Chains(engine, kernel, _geometry(saved["geometry"], like, flow), step, saved["coherence"])
    point = Point(*state[:3])
    chains.bind(point)
    normals, uniforms = kernel.noise_sizes(like.shape[1])
    noise = Noise(like.new_ones(len(like), normals), like.new_zeros(uniforms, len(like)))
    blank = kernel.start(point, chains.tuning, noise)
    chains.state = refill(blank, state)
    return chains


def restore_tuned(
    saved: dict[str, Any], engine: Engine, like: Tensor, kernel: Kernel | None, flow: FlowOption
) -> Tuned:
    chains = restore_chains(saved, engine, like, kernel, flow)
    hierarchy = saved["hierarchy"] and _geometry(
        saved["hierarchy"], torch.zeros((), dtype=torch.float64, device="cpu"), flow
    )
    tails = saved["tails"] and _geometry(saved["tails"], like, flow)
    watched = _placed(saved["watched"], like)
    return Tuned(
        chains, saved["correlation_time"], saved["cost"], watched, hierarchy, tails, dict(saved["choices"])
    )
