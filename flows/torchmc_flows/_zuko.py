"""zuko, imported without its side effect of switching distribution validation off."""

from torch.distributions import Distribution

_validating = Distribution._validate_args

from zuko.flows import MAF  # noqa: E402
from zuko.transforms import AutoregressiveTransform, ComposedTransform  # noqa: E402

Distribution.set_default_validate_args(_validating)

__all__ = ["MAF", "AutoregressiveTransform", "ComposedTransform"]
