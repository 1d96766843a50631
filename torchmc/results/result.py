"""What a run returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchmc import options
from torchmc.execution.ranks import Ranks
from torchmc.model.layout import Parameters, as_dict
from torchmc.results.export import inference_data
from torchmc.results.mapping import map_draws
from torchmc.results.storage import read, write
from torchmc.results.summary import Summary, summarise
from torchmc.torch_private import tree_map_only


class ConvergenceWarning(UserWarning):
    """The draws cannot be trusted; the message says why and what to do."""


@dataclass(repr=False, eq=False)
class Result:
    """Draws `[chain, draw, ...]` in constrained space, structured as `init`, with the verdict on them.

    Attributes:
        stats: Tensors `[chain, draw]` under ArviZ's names.
        warnings: Why `converged` is false, a sentence for each cause.
        gradient_evaluations: One per chain per evaluation, for "warmup" and "sampling".
        choices: What warmup chose for the linear map, flow and kernel, and why.
        interrupted: Whether Ctrl-C or an exception ended the run early.
        observation_converged: With `observations`, each one's own verdict.
        log_evidence: From `sample_smc`, the logarithm of the integral of `exp(log_prob)`.
        log_evidence_error: Its standard error.
        group: A weak reference to the process group that holds the other chains, if any. It is not saved.
        derived: Tensors `[chain, draw, ...]` that follow from the draws: a Pyro model's deterministic sites.
    """

    draws: Parameters
    stats: dict[str, Tensor]
    converged: bool
    warnings: list[str]
    gradient_evaluations: dict[str, int]
    choices: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    observation_converged: Tensor | None = None
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    group: Any = None
    derived: dict[str, Tensor] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"group": None}

    def __repr__(self) -> str:
        chains, draws = self.stats["lp"].shape[:2]
        names = ", ".join(as_dict(self.draws))
        return f"Result({chains} chains of {draws} draws of {names}; converged={self.converged})"

    def summary(self) -> Summary:
        """Moments, quantiles and diagnostics of every element, as a table that prints."""
        verdict = "Converged." if self.converged else "NOT CONVERGED."
        chains, draws = self.stats["lp"].shape[:2]
        divergences = int(self.stats["diverging"].sum())
        notes = [f"{verdict} {chains} chains of {draws} draws, {divergences} divergent.", *self.warnings]
        if self.log_evidence is not None:
            notes.append(
                f"Log evidence {self.log_evidence:.3f}, standard error {self.log_evidence_error:.2g}."
            )
        if self.choices.get("tail map", "none").partition(":")[0] != "none":
            notes.append("Some tails are heavy, so a mean or sd may not exist. Quantiles always do.")
        return summarise(as_dict(self.draws) | self.derived, notes)

    def gather(self) -> Result:
        """The chains of all ranks in one result. Every rank must call it, and each gets them all."""
        ranks = Ranks(self.group, self.stats["lp"].device)
        draws, stats, derived = tree_map_only(Tensor, ranks.gathered, (self.draws, self.stats, self.derived))
        return replace(self, draws=draws, stats=stats, derived=derived, group=None)

    def map(self, function: Callable[..., Any], *args: Any, chunk_size: int = 256) -> Parameters:
        """`function(params, *args)`, a tensor or a dict of them, at every draw; `[chain, draw, ...]`.

        Draws are batched `chunk_size` at a time, or one by one if `vmap` cannot follow the function.
        """
        return map_draws(lambda draw: function(draw, *args), self.draws, chunk_size)

    def to_arviz(
        self,
        *,
        derived: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        **groups: Mapping[str, Any],
    ) -> Any:
        """The `xarray.DataTree` that ArviZ's functions take.

        Args:
            derived: More tensors `[chain, draw, ...]` for the posterior group.
            dims: Names for a variable's axes after chain and draw.
            coords: Labels along named axes.
            groups: Dicts of tensors for ArviZ's other groups, such as `log_likelihood`,
                `posterior_predictive` and `observed_data`.
        """
        own = {"posterior": as_dict(self.draws) | self.derived, "sample_stats": self.stats}
        for group, more in [("posterior", derived or {}), *((name, groups.pop(name, {})) for name in own)]:
            if not isinstance(more, Mapping):
                raise TypeError(
                    f"derived, and each group, must be a dict of tensors by name; got {type(more)}."
                )
            if taken := sorted(own[group].keys() & more.keys()):
                raise ValueError(
                    f"The group {group} has {taken[0]!r} already. Give the new one another name."
                )
            own[group] = own[group] | dict(more)
        observed = [*as_dict(self.draws), *self.stats] if self.observation_converged is not None else []
        return inference_data(own | groups, self.stats["lp"].shape[:2], observed, dims or {}, coords or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain tensors that load with `weights_only=True`. The file is replaced atomically."""
        write(path, "result", self.__getstate__())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Result:
        """Read what `save` wrote, onto `device`."""
        target = options.device("device", device)
        return cls(**tree_map_only(Tensor, lambda t: t.to(target), read(path, "result")))
