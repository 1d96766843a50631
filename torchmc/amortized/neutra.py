"""An encoder with a conditional flow, and MCMC in that flow's latent space."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmc import options
from torchmc.adaptation.step_size import nudged
from torchmc.amortized.annealing import PILOTS, anneal
from torchmc.execution.mover import KERNEL, Mover, standard_log_density
from torchmc.model.guard import trains_batch_norm
from torchmc.model.precision import full_precision
from torchmc.torch_private import tree_map_only
from torchmc_flows import Point, Target, pull_back, smooth_iaf

LogJoint = Callable[[Tensor, Any], Tensor]
Transport = Callable[[Tensor], tuple[Tensor, Tensor]]

_FIRST_STEP = 0.3
_STEP_RATE = 0.1
_NOT_FIXED = (
    "log_joint is random or changes its own state, so MCMC cannot refine under it. Put the decoder's "
    "dropout and batch norm in eval() mode, use LayerNorm or GroupNorm, or pass steps=0."
)


def _checked(log_joint: LogJoint, latent: Tensor, x: Any) -> Tensor:
    values = log_joint(latent, x)
    if not isinstance(values, Tensor) or values.shape != latent.shape[:2]:
        raise ValueError(
            f"For z of shape {tuple(latent.shape)}, log_joint(z, x) must return one value for each chain and "
            f"observation, {tuple(latent.shape[:2])}; got {tuple(getattr(values, 'shape', ()))}."
        )
    return values


class _RefusingBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mixes_rows = func is nn.functional.batch_norm and kwargs["training"]
        if mixes_rows or trains_batch_norm(func, args, kwargs or {}, sys._getframe(1)):
            raise ValueError(_NOT_FIXED)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _require_fixed(log_joint: LogJoint, x: Any, transport: Transport, noise: Tensor) -> None:
    """An adjusted step compares two evaluations, which must be of one function of each row alone."""
    with _RefusingBatchNorm(), full_precision(noise.device):
        first, second = (_checked(log_joint, transport(noise[:1])[0], x) for _ in range(2))
    rounding = 16 * torch.finfo(first.dtype).eps
    if not torch.allclose(first, second, rounding, rounding, equal_nan=True):
        raise ValueError(_NOT_FIXED)


def _joint(log_joint: LogJoint, x: Any) -> Target:
    x = tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, x)

    def evaluate(position: Tensor) -> Point:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = position.detach().clone().requires_grad_()
            values = _checked(log_joint, leaf, x)
            return Point(position, values.detach(), torch.autograd.grad(values.sum(), leaf)[0])

    return evaluate


class NeuTra(nn.Module):
    """An amortized posterior `q(z | x)`, whose draws MCMC can refine.

    Every method takes `log_joint(z, x)`: for `z` `[chain, batch, latent]` and a minibatch `x`, it returns
    `log p(z) + log p(x | z)` as `[chain, batch]`. Noise comes from `generator`, or as for any module from
    the global one.

    Args:
        encoder: Any module from a minibatch to `[batch, features]`.
        features: The width of its output.
        latent: The width of `z`.
        flow: True for a conditional IAF, False for a diagonal normal, or a zuko flow with `latent`
            features and a context of `features`, whose forward direction is taken as noise to `z`.
        steps: Adjusted steps in a refinement, each one gradient. With 0, `loss` is the plain ELBO's.
    """

    step_size: Tensor

    def __init__(
        self, encoder: nn.Module, features: int, latent: int, *, flow: bool | nn.Module = True, steps: int = 8
    ) -> None:
        super().__init__()
        features, latent = options.count("features", features) or 0, options.count("latent", latent) or 0
        self.steps = options.count("steps", steps, least=0) or 0
        if not isinstance(flow, nn.Module) and options.switch("flow", flow):
            flow = smooth_iaf(latent, features)
        self.encoder, self.head = encoder, nn.Linear(features, 2 * latent)
        self.flow: Any = getattr(flow, "transform", flow) if isinstance(flow, nn.Module) else None
        self.register_buffer("step_size", torch.tensor(_FIRST_STEP))
        if (weight := next(encoder.parameters(), None)) is not None:
            self.to(weight)

    def forward(
        self, x: Any, chains: int = 1, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Reparameterised draws `[chain, batch, latent]` from `q`, and their log density under it."""
        context = self._encode(x)
        noise = self._noise(context, chains, generator)
        position, log_det = self._transport(context)(noise)
        return position, standard_log_density(noise) - log_det

    def elbo(
        self, log_joint: LogJoint, x: Any, chains: int = 1, generator: torch.Generator | None = None
    ) -> Tensor:
        """The evidence lower bound of each observation, `[batch]`."""
        position, log_q = self(x, chains, generator)
        return (_checked(log_joint, position, x) - log_q).mean(0)

    def refine(
        self, log_joint: LogJoint, x: Any, chains: int = 1, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws from `q` after `steps` adjusted steps towards the posterior; detached."""
        with torch.inference_mode(False), torch.no_grad():
            context = self._encode(x)
            return self._refined(log_joint, x, context, self._noise(context, chains, generator), generator)

    def loss(
        self, log_joint: LogJoint, x: Any, chains: int = 1, generator: torch.Generator | None = None
    ) -> Tensor:
        """Minus the mean ELBO. Its gradient trains `q` by the ELBO, and the model on the refined draws."""
        if not self.steps or not torch.is_grad_enabled():  # Refinement changes only the gradient.
            return -self.elbo(log_joint, x, chains, generator).mean()
        context = self._encode(x)
        noise = self._noise(context, chains, generator)
        position, log_det = self._transport(context)(noise)
        refined = self._refined(log_joint, x, context.detach(), noise, generator)
        _, values, score = _joint(log_joint, x)(position)
        surrogate = ((score * position).sum(-1) + log_det + _checked(log_joint, refined, x)).mean()
        elbo = (values + log_det.detach() - standard_log_density(noise)).mean()
        return -(elbo + (surrogate - surrogate.detach()))

    def log_likelihood(
        self,
        log_joint: LogJoint,
        x: Any,
        *,
        chains: int = 8,
        stages: int = 200,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`log p(x)` of each observation, `[batch]`, by annealed importance sampling from `q`.

        Its exponential is unbiased, so it errs low, by less as `stages` and `chains` grow.
        """
        stages, chains = options.count("stages", stages) or 1, options.count("chains", chains) or 1
        with torch.inference_mode(False), torch.no_grad():
            context = self._encode(x)
            noise = self._noise(context, PILOTS + chains, generator)
            log_weights = anneal(self._latent_target(log_joint, x, context, noise), noise, stages, generator)
            return log_weights.logsumexp(0) - math.log(chains)

    def _encode(self, x: Any) -> Tensor:
        context = self.encoder(x)
        if not isinstance(context, Tensor) or context.shape[1:] != (self.head.in_features,):
            found = tuple(context.shape) if isinstance(context, Tensor) else type(context).__name__
            raise ValueError(
                f"The encoder must return [batch, features={self.head.in_features}]; got {found}."
            )
        return context

    def _noise(self, context: Tensor, chains: int, generator: torch.Generator | None) -> Tensor:
        shape = options.count("chains", chains) or 1, len(context), self.head.out_features // 2
        return torch.randn(shape, generator=generator, dtype=self.step_size.dtype, device=context.device)

    def _transport(self, context: Tensor) -> Transport:
        """From noise `[chain, batch, latent]` to `z`, with the log-determinant."""
        centre, log_scale = self.head(context).chunk(2, -1)
        scale, log_volume = log_scale.exp(), log_scale.sum(-1)

        def transport(noise: Tensor) -> tuple[Tensor, Tensor]:
            bent, log_det = noise, noise.new_zeros(noise.shape[:2])
            if self.flow is not None:
                bent, log_det = self.flow(context).call_and_ladj(noise)
            return centre + scale * bent, log_det + log_volume

        return transport

    def _latent_target(self, log_joint: LogJoint, x: Any, context: Tensor, noise: Tensor) -> Target:
        """The joint density of the noise, over rows `[chain * batch, latent]`."""
        transport, joint = self._transport(context), _joint(log_joint, x)
        _require_fixed(log_joint, x, transport, noise)

        def target(rows: Tensor) -> Point:
            with full_precision(rows.device):
                point = pull_back(transport, joint, rows.view(-1, len(context), rows.shape[-1]))
            point = point._replace(gradient=point.gradient.nan_to_num(0, 0, 0))  # Or it would be a wall.
            return Point(*(t.flatten(0, 1) for t in point))

        return target

    @torch.no_grad()
    def _refined(
        self, log_joint: LogJoint, x: Any, context: Tensor, noise: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        if not self.steps:
            return self._transport(context)(noise)[0]
        target = self._latent_target(log_joint, x, context, noise)
        mover = Mover(target(noise.flatten(0, 1)), generator)
        acceptance = [mover.tick(target, self.step_size).acceptance for _ in range(self.steps)]
        if self.training:
            # The size is set between minibatches, so every step leaves its own posterior invariant.
            mean = torch.stack(acceptance).mean()
            self.step_size.copy_(nudged(self.step_size, mean, _STEP_RATE, KERNEL))
        return self._transport(context)(mover.state.point.position.view_as(noise))[0]
