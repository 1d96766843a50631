"""What fits in memory: the default number of chains, and the refusal of a request that is too large."""

import math
import os

import torch

from torchmc.model.density import Density
from torchmc.options import Request
from torchmc.sampling.selection import Selection
from torchmc.warmup.plan import WATCHED

# Copies of the chains that warmup holds at its peak, and numbers stored beside each draw's columns.
_WORKING_COPIES = 100
_STATISTICS = 16
FEW_CHAINS = 16
_FEWEST_ON_A_RANK = 4
_CUDA_CHAINS = 2048
_CUDA_SHARE = 0.1


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf


def default_chains(origin: torch.Tensor, density: Density, ranks: int) -> int:
    """On CUDA, thousands of chains tick about as fast as a few, unless the density loops over them."""
    each = max(_FEWEST_ON_A_RANK, math.ceil(FEW_CHAINS / ranks))
    if origin.device.type == "cuda" and density.key is not None:
        size = (_WORKING_COPIES * len(origin) + density.elements) * origin.element_size()
        fitting = 2 ** math.floor(math.log2(_CUDA_SHARE * _capacity(origin.device) / size))
        each = max(each, min(_CUDA_CHAINS, fitting))
    return each * ranks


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
