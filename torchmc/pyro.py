"""Samples Pyro models as they are written. It needs the `pyro` extra."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from torchmc import options, sampler
from torchmc.model.constraints import centre_of, elementwise, moves, transform_onto
from torchmc.results.result import Result
from torchmc.torch_private import tree_leaves

_FREE = "_unconstrained"


def _is_latent(site: dict[str, Any]) -> bool:
    return site["value"] is None and not site["is_observed"] and not site_is_subsample(site)


def _is_deterministic(site: dict[str, Any]) -> bool:
    return bool(site.get("infer", {}).get("_deterministic"))


def _same_bounds(first: Any, second: Any) -> bool:
    pairs = zip(vars(first).values(), vars(second).values(), strict=False)
    return type(first) is type(second) and all(bool(torch.as_tensor(a == b).all()) for a, b in pairs)


def _unfollowable(name: str) -> ValueError:
    return ValueError(
        f"The bounds of {name!r} change with a discrete site, a branch or the arguments, which a constraint "
        "cannot follow. Sample a site with fixed bounds, such as Uniform(0, 1), and scale it."
    )


class _Discovery(Messenger):
    """Finds the latent sites, giving each a value in its support without drawing a random number.

    A site whose bounds depend on other sites is sampled in unconstrained form, under a longer name.
    """

    def __init__(self, given: Mapping[str, Any], like: Tensor) -> None:
        super().__init__()
        self._given, self._like = given, like
        self.init: dict[str, Tensor] = {}
        self.constraints: dict[str, Any] = {}
        self.moving: list[str] = []
        self.deterministic = False
        self.enumerates, self.plate_depth = False, 0

    def _pyro_sample(self, site: Any) -> None:
        name, distribution = site["name"], site["fn"]
        depths = (-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized)
        self.plate_depth = max([self.plate_depth, *depths])
        if site_is_subsample(site):
            part = (
                site["value"]
                if site["value"] is not None
                else range(distribution.subsample_size or distribution.size)
            )
            if len(part) < distribution.size:
                raise ValueError(f"The plate {name!r} subsamples, but MCMC needs all of the data.")
        self.deterministic |= _is_deterministic(site)
        if not _is_latent(site):
            return
        if distribution.has_enumerate_support:
            self.enumerates, site["value"] = True, distribution.enumerate_support()[0]
            return
        support, shape = elementwise(distribution.support), distribution.shape()
        value = centre_of(support, shape, self._like, name)
        if name in self._given:
            value = torch.as_tensor(self._given[name]).to(value).expand(shape)
        if moves(support):
            self.moving.append(name)
            self.init[name + _FREE] = transform_onto(support, name).inv(value).detach()
        else:
            self.init[name] = value.detach()
            if support is not constraints.real:
                self.constraints[name] = support
        site["value"] = value.detach().clone().requires_grad_()


class _Substitution(Messenger):
    """Gives the continuous latent sites their values. `log_det` is what moving supports add."""

    def __init__(self, params: Mapping[str, Tensor], supports: Mapping[str, Any]) -> None:
        super().__init__()
        self._params, self._supports = params, supports
        self.log_det: Any = 0.0

    def _pyro_sample(self, site: Any) -> None:
        name = site["name"]
        if not _is_latent(site) or site["fn"].has_enumerate_support:
            return
        if name + _FREE in self._params:
            free, transform = (
                self._params[name + _FREE],
                transform_onto(elementwise(site["fn"].support), name),
            )
            site["value"] = transform(free)
            if site["value"].shape != free.shape:
                raise _unfollowable(name)
            self.log_det = self.log_det + transform.log_abs_det_jacobian(free, site["value"]).sum()
        elif name in self._params:
            if not _same_bounds(elementwise(site["fn"].support), self._supports.get(name, constraints.real)):
                raise _unfollowable(name)
            site["value"] = self._params[name]
        else:
            raise ValueError(f"The model samples {name!r} only at times. MCMC needs the same sites always.")
        site["is_observed"] = True


class PyroModel:
    """A Pyro model as a log density `density(params, *args)`, with its `init` and `constraints`.

    Discrete latent sites with finite support are summed out.

    Args:
        model: The Pyro model.
        args: Its arguments.
        kwargs: Its keyword arguments.
        init: Starting values for any of its sites.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        init: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._args, self._kwargs = model, options.arguments(args), dict(kwargs or {})
        data = [t for t in tree_leaves((self._args, self._kwargs)) if isinstance(t, Tensor)]
        like = torch.zeros((), device=data[0].device if data else None)
        like = like.double() if any(t.dtype == torch.float64 for t in data) else like
        with torch.inference_mode(False), torch.enable_grad(), _Discovery(init or {}, like) as found:
            model(*self._args, **self._kwargs)
        if unknown := [name for name in init or () if name not in [*found.init, *found.moving]]:
            raise ValueError(f"init names {unknown}, but the continuous sites are {list(found.init)}.")
        if not found.init:
            raise ValueError("The model has no continuous latent site to sample.")
        self.init, self.constraints, self._moving = found.init, found.constraints, found.moving
        self._enumerates, self._plate_depth = found.enumerates, found.plate_depth
        self.derives = bool(found.moving) or (found.deterministic and not found.enumerates)
        if self._enumerates:
            self._model = poutine.enum(config_enumerate(model), first_available_dim=-1 - self._plate_depth)

    def __call__(self, params: Mapping[str, Tensor], *args: Any) -> Tensor:
        # Pyro's checks for NaN branch on values. A NaN proposal is rejected in any case.
        with pyro.settings.context(validate_poutine=False, validate_infer=False):
            trace, log_det = self._trace(params, args)
            return TraceEinsumEvaluator(trace, self._enumerates, self._plate_depth).log_prob(trace) + log_det

    def sites(self, params: Mapping[str, Tensor], *args: Any) -> dict[str, Tensor]:
        """The continuous latent sites' values, and the deterministic ones' if none is summed out."""
        trace, _ = self._trace(params, args)
        return {
            name: site["value"]
            for name, site in trace.nodes.items()
            if name in params or name in self._moving or (_is_deterministic(site) and not self._enumerates)
        }

    def _trace(self, params: Mapping[str, Tensor], args: tuple[Any, ...]) -> tuple[Any, Any]:
        substitution = _Substitution(params, self.constraints)
        trace = poutine.trace(substitution(self._model)).get_trace(*(args or self._args), **self._kwargs)
        return prune_subsample_sites(trace), substitution.log_det


def sample(
    model: Callable[..., Any],
    *,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    init: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Draw the latent sites of `model(*args, **kwargs)`. Other options are those of `torchmc.sample`."""
    if options.get("observations") is not None:
        raise ValueError("observations does not work with a Pyro model. Put the observations in a plate.")
    density = PyroModel(model, args, kwargs, init)
    result = sampler.sample(density, density.init, constraints=density.constraints, **options)
    if not density.derives or set(result.draws) != set(density.init) or not result.stats["lp"].numel():
        return result
    sites = dict(result.map(density.sites))
    latent = {name: sites.pop(name) for name in list(sites) if {name, name + _FREE} & density.init.keys()}
    # Among the draws, a deterministic site would keep Pyro's `Predictive` from computing it for new inputs.
    return dataclasses.replace(result, draws=latent, derived=sites)
