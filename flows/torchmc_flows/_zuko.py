"""zuko, imported without its side effect of switching distribution validation off."""

import torch
from torch.distributions import Distribution, Exponential

try:
    Exponential(torch.tensor(-1.0, device="cpu"))
    _validating = False
except ValueError:
    _validating = True

from zuko.flows import MAF
from zuko.transforms import AutoregressiveTransform, ComposedTransform

Distribution.set_default_validate_args(_validating)

__all__ = ["MAF", "AutoregressiveTransform", "ComposedTransform"]
