"""Refuses a request that cannot fit in memory, before any of it is allocated."""

import math
import os

import torch

from torchmc.options import Request
from torchmc.sampling.selection import Selection
from torchmc.warmup.plan import WATCHED

# Copies of the chains that warmup holds at its peak, and numbers stored beside each draw's columns.
_WORKING_COPIES = 100
_STATISTICS = 16


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf


def _require(size: float, device: torch.device, what: str, way_out: str) -> None:
    if size > (capacity := _capacity(device)):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, but {device} has {capacity / 1e9:,.1f} GB. "
            f"{way_out}"
        )


def require_room_for_chains(origin: torch.Tensor, chains: int) -> None:
    what = f"chains={chains:,} of {len(origin):,} coordinates"
    _require(_WORKING_COPIES * chains * origin.nbytes, origin.device, what, "Use fewer chains, or float32.")


def require_room_for_draws(
    selection: Selection, request: Request, chains: int, observations: int = 1
) -> None:
    origin = selection.layout.origin
    count = request.draws * chains if request.draws else request.ess
    width = selection.width + 2 * min(WATCHED, len(origin)) + _STATISTICS
    what = f"draws={request.draws:,} from {chains} chains" if request.draws else f"ess={request.ess:,}"
    what += f" for {observations:,} observations" if observations > 1 else ""
    way_out = "Ask for fewer (thin= makes each draw count for more), or name the variables to keep=."
    if (device := request.device or origin.device).type != "cpu":
        way_out += " Or pass store_on='cpu'."
    _require(observations * count * width * origin.element_size(), device, what, way_out)
