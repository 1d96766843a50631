"""The posterior over an existing module's parameters."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.overrides import TorchFunctionMode

from torchmc import options
from torchmc.model.constraints import centre_of, elementwise, moves, transform_onto
from torchmc.model.layout import spans
from torchmc.results.result import Result
from torchmc.sampler import sample
from torchmc.torch_private import tree_map_only

Prior = Distribution | Callable[[dict[str, Tensor]], Distribution]

_MODULE_LOCK = threading.RLock()


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Dropout and batch norm must be fixed functions. Each submodule gets its own mode back."""
    with _MODULE_LOCK:
        modes = {part: part.training for part in module.modules()}
        try:
            for part in modes:
                part.training = False
            yield
        finally:
            for part, training in modes.items():
                part.training = training


class _Substituting(TorchFunctionMode):
    """Puts the sampled value in place of a parameter, by whatever reference the user's code reaches it."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, lambda t: self._values.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)


def _leaves_of(value: Tensor) -> set[int]:
    """The ids of the leaves that autograd reaches from `value`."""
    seen, waiting = set(), [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _matching(pattern: str, names: Iterable[str], option: str) -> list[str]:
    """The parameters with this name, within the submodule of this name, or matching it as a glob."""
    found = [name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
    if not found:
        raise ValueError(f"{option} names {pattern!r}, but the module's parameters are {list(names)}.")
    return found


def _shape_of(distribution: Any, source: str) -> torch.Size:
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"{source} must give a torch.distributions object; got {type(distribution).__name__}."
        )
    return distribution.batch_shape + distribution.event_shape


class ModulePosterior:
    """A log density `posterior(params, inputs, targets)`, with the `init` and `constraints` that go with it.

    The module runs in evaluation mode, and its weights, gradients and modes are left as they are.
    `inputs` is its one argument, a tuple of its arguments, or a dict of its keyword arguments.

    Args:
        module: Any `nn.Module`.
        likelihood: From the module's output, and then the dict of `extras` if there are any, to the
            distribution of the targets.
        prior: A distribution for each element of every sampled parameter, or a function from the dict of
            `extras` to one. Or a dict of those by parameter name, submodule name or glob; later keys win.
        parameters: Names, submodule names or globs to sample. By default, all that `prior` covers.
        extras: Priors of further variables by name, such as a noise scale.
    """

    def __init__(
        self,
        module: nn.Module,
        likelihood: Callable[..., Distribution],
        prior: Prior | Mapping[str, Prior],
        *,
        parameters: str | Iterable[str] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self.module, self._likelihood, self._extras = module, likelihood, dict(extras or {})
        weights = dict(module.named_parameters())
        if clashing := [name for name in self._extras if name in weights]:
            raise ValueError(f"extras names {clashing}, which the module has too. Put those in prior.")
        by_pattern = prior if isinstance(prior, Mapping) else {"*": prior}
        priors = {name: p for key, p in by_pattern.items() for name in _matching(key, weights, "prior")}
        patterns = options.names("parameters", parameters)
        chosen = {name for key in patterns or priors for name in _matching(key, weights, "parameters")}
        if missing := sorted(chosen - set(priors)):
            raise ValueError(f"prior has no entry for {missing}.")
        self._priors = {name: priors[name] for name in weights if name in chosen}
        self._like = weights[next(iter(self._priors))].detach()

        self._extra_init = {
            name: centre_of(p.support, _shape_of(p, f"extras[{name!r}]"), self._like, name).to(self._like)
            for name, p in self._extras.items()
        }
        distributions = self._distributions(self._extra_init)
        for name in self._priors:
            if not spans(shape := _shape_of(distributions[name], "prior"), weights[name].shape):
                raise ValueError(
                    f"The prior for {name!r} has shape {tuple(shape)}, but the parameter has "
                    f"{tuple(weights[name].shape)}."
                )
        supports = {name: elementwise(distribution.support) for name, distribution in distributions.items()}
        elsewhere = self._distributions(
            {name: t.clone().requires_grad_() for name, t in self._extra_init.items()}
        )
        if moving := [name for name, distribution in elsewhere.items() if moves(distribution.support)]:
            raise ValueError(
                f"The bounds of the prior for {moving[0]!r} depend on extras; they must be fixed."
            )
        self.constraints = {name: s for name, s in supports.items() if s is not constraints.real}

    @property
    def init(self) -> dict[str, Tensor]:
        """The module's present weights, wherever their priors allow them, and the extras."""
        values = {name: self.module.get_parameter(name).detach().clone() for name in self._priors}
        for name in values.keys() & self.constraints.keys():
            support, value = self.constraints[name], values[name]
            if not (support.check(value).all() and transform_onto(support, name).inv(value).isfinite().all()):
                values[name] = centre_of(support, value.shape, value, name).to(value)
        return values | self._extra_init

    def __call__(self, params: dict[str, Tensor], inputs: Any, targets: Any) -> Tensor:
        pointwise = self._pointwise(params, inputs, targets)
        with self._under(params):
            priors = (p.log_prob(params[name]).sum() for name, p in self._distributions(params).items())
            value = sum(priors, pointwise.sum())
        self._refuse_stale(value, params)
        return value

    def sample(self, inputs: Any, targets: Any, **options: Any) -> Result:
        """Draw the parameters and extras. The options are those of `torchmc.sample`."""
        return sample(self, self.init, constraints=self.constraints, args=(inputs, targets), **options)

    def outputs(self, result: Result, inputs: Any, *, chunk_size: int = 256) -> Any:
        """The module's output under each draw, `[chain, draw, ...]`."""
        return result.map(self._output, inputs, chunk_size=chunk_size)

    def predict(self, result: Result, inputs: Any, *, chunk_size: int = 256, seed: int | None = None) -> Any:
        """One draw of the targets under each draw, `[chain, draw, ...]`, from a private random stream."""
        with torch.random.fork_rng():
            torch.manual_seed(torch.seed() if seed is None else options.seed(seed))
            return result.map(self._predicted, inputs, chunk_size=chunk_size)

    def log_likelihood(self, result: Result, inputs: Any, targets: Any, *, chunk_size: int = 256) -> Any:
        """The log density of each target under each draw, `[chain, draw, ...]`."""
        return result.map(self._pointwise, inputs, targets, chunk_size=chunk_size)

    def to_arviz(
        self,
        result: Result,
        inputs: Any,
        targets: Any,
        *,
        name: str = "y",
        chunk_size: int = 256,
        seed: int | None = None,
        **options: Any,
    ) -> Any:
        """`result.to_arviz(**options)` with the targets, their log likelihood and predictions, as `name`."""
        predictions = self.predict(result, inputs, chunk_size=chunk_size, seed=seed)
        targets = self._tensors(targets)
        return result.to_arviz(
            log_likelihood={name: self.log_likelihood(result, inputs, targets, chunk_size=chunk_size)},
            posterior_predictive={name: predictions},
            observed_data={name: _aligned(targets, predictions.shape[2:])},
            **options,
        )

    @contextmanager
    def _under(self, params: dict[str, Tensor]) -> Iterator[None]:
        """The likelihood and the priors may read the module's parameters, or call its layers."""
        values = {id(self.module.get_parameter(name)): params[name] for name in self._priors}
        with _evaluating(self.module), _Substituting(values):
            yield

    def _refuse_stale(self, value: Tensor, params: dict[str, Tensor]) -> None:
        reached = _leaves_of(value) - set(map(id, params.values()))
        if stale := [name for name in self._priors if id(self.module.get_parameter(name)) in reached]:
            raise ValueError(
                f"The likelihood or a prior uses a tensor that was computed from {stale[0]!r} beforehand, "
                "and so cannot follow its draws. Compute it inside the likelihood, or in a function given as "
                "the prior."
            )

    def _distributions(self, params: dict[str, Tensor]) -> dict[str, Any]:
        extras = {name: params[name] for name in self._extras}
        priors = {
            name: p if isinstance(p, Distribution) or not callable(p) else p(extras)
            for name, p in self._priors.items()
        }
        return priors | self._extras

    def _tensors(self, data: Any) -> Any:
        """Arrays, and floats of another width, as the module's own kind of tensor."""

        def converted(array: Any) -> Tensor:
            tensor = array if isinstance(array, Tensor) else torch.tensor(array, device=self._like.device)
            return tensor.to(self._like.dtype) if tensor.is_floating_point() else tensor

        return tree_map_only((np.ndarray, Tensor), converted, data)

    def _output(self, params: dict[str, Tensor], inputs: Any) -> Any:
        inputs, weights = self._tensors(inputs), {name: params[name] for name in self._priors}
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
        with self._under(params):
            return torch.func.functional_call(self.module, weights, args, kwargs)

    def _predictive(self, params: dict[str, Tensor], inputs: Any) -> Distribution:
        extras = [{name: params[name] for name in self._extras}] if self._extras else []
        output = self._output(params, inputs)
        with self._under(params):
            return self._likelihood(output, *extras)

    def _predicted(self, params: dict[str, Tensor], inputs: Any) -> Tensor:
        distribution = self._predictive(params, inputs)
        with self._under(params):
            return distribution.sample()

    def _pointwise(self, params: dict[str, Tensor], inputs: Any, targets: Any) -> Tensor:
        distribution = self._predictive(params, inputs)
        targets = _aligned(self._tensors(targets), _shape_of(distribution, "likelihood"))
        with self._under(params):
            return distribution.log_prob(targets)


def _aligned(targets: Any, shape: torch.Size) -> Tensor:
    """A column against a row would broadcast to every pair, and give a wrong posterior in silence."""
    targets = torch.as_tensor(targets)
    if [size for size in targets.shape if size != 1] == [size for size in shape if size != 1]:
        return targets.reshape(shape)
    if not spans(shape, targets.shape):
        raise ValueError(
            f"The likelihood has shape {tuple(shape)}, but the targets have {tuple(targets.shape)}."
        )
    return targets
