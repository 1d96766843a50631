"""`sample_smc`: the search for modes, tempering, and the verdict."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from torchmc import options
from torchmc.diagnostics import verdict
from torchmc.diagnostics.mixing import mixing
from torchmc.execution.engine import Engine
from torchmc.execution.ranks import Ranks
from torchmc.model.density import Model
from torchmc.model.examination import examine
from torchmc.model.precision import full_precision, too_coarse
from torchmc.model.route import Route
from torchmc.model.starts import first_finite
from torchmc.progress import Progress
from torchmc.results.result import Result
from torchmc.sampling.conclusion import announced, unsound
from torchmc.sampling.memory import require_room_for_chains
from torchmc.sampling.selection import Selection
from torchmc.smc.branches import branches
from torchmc.smc.search import MOST_MODES, Found, Search
from torchmc.smc.start import Start
from torchmc.smc.tempering import Population

_CLOUD, _REVIEWED = 2048, 32
_ISLANDS = 16, 20, 15, 18, 14, 12, 10, 17, 19, 13, 11, 9, 8
_KEPT = 0.75
_MOST_STAGES, _MOST_MOVES, _MOST_SWEEPS = 200, 24, 12
_EFFECTIVE_SHARE = 0.25
_LARGEST_ERROR = 0.08


def _islands(particles: int, ranks: int) -> int:
    """A count that the ranks can share, and if possible one that divides the particles."""
    counts = [math.ceil(count / ranks) * ranks for count in _ISLANDS]
    return next((count for count in counts if particles % count == 0), counts[0])


def _as_page(rows: Tensor, population: Population) -> Tensor:
    return rows.unflatten(0, (len(population.log_evidence), -1)).transpose(0, 1)


def _settle(population: Population, selection: Selection, ranks: Ranks, particles: int) -> list[str]:
    """Move the particles until copies have parted ways; if they do not, say which variable lags."""
    for sweep in range(_MOST_SWEEPS + 1):
        page = _as_page(population.point.position[:, : selection.free], population)
        measured = ranks.by_coordinate(mixing, page)
        effective = torch.minimum(measured.bulk, measured.spread).nan_to_num(0)
        if effective.min() >= _EFFECTIVE_SHARE * particles:
            return []
        if sweep < _MOST_SWEEPS:
            population.sweep()
    return [
        f"The particles have not mixed in {selection.name(int(effective.argmin()))}: {particles:,} are worth "
        f"{effective.min():.0f} draws. Use more particles, or reparameterise."
    ]


def _problems(
    found: Found, population: Population, selection: Selection, ranks: Ranks, error: float
) -> list[str]:
    position, log_density, _ = population.point
    count, page = len(position) * ranks.size, torch.cat(selection.columns(position), 1)[None]
    if beyond := selection.out_of_range(ranks.reduced(selection.crowding(page)), count, count):
        return [verdict.overflow(name, position.dtype) for name in beyond]
    if population.power < 1:
        return [
            f"Tempering reached only the power {population.power:.2g} in {_MOST_STAGES} stages. The "
            "posterior may be improper: give every variable a proper prior."
        ]
    sentences = _settle(population, selection, ranks, count)
    sentences += too_coarse(ranks.reduced(log_density.abs().min(), "MIN"))
    if not found.complete:
        sentences.append(
            f"The search was still finding modes when it stopped; it fits at most {MOST_MODES}. Remove any "
            "symmetry with a constraint such as torchmc.ordered, or use more particles."
        )
    if not error <= _LARGEST_ERROR:
        sentences.append(
            f"The islands of particles disagree: the log evidence has a standard error of {error:.2g}, and "
            "the weights of the modes are as doubtful. Use more particles, or reparameterise."
        )
    if not sentences and not population.walled:
        latent, page = population.labelled()[1], _as_page(population.point.position, population)
        coordinates = verdict.Coordinates([page[..., : selection.free]], selection.name, ranks.by_coordinate)
        pages = (_as_page(t, population) for t in (latent.position, latent.gradient))
        sentences += verdict.unexplored_tails(next(pages), next(pages), coordinates)
    return sentences


def _result(found: Found, population: Population, model: Model, engine: Engine, searching: int) -> Result:
    selection = Selection(model.layout, None)
    islands = engine.ranks.gathered(population.log_evidence).cpu().double()
    log_evidence = islands.logsumexp(0) - math.log(len(islands))
    error = float((islands - log_evidence).exp().std() / len(islands) ** 0.5)
    sentences = engine.led(lambda: unsound(engine, model, population.point))
    sentences += _problems(found, population, selection, engine.ranks, error)
    position, log_density, _ = population.point
    page = _as_page(torch.cat(selection.columns(position), 1), population)
    log_density = log_density.view(page.shape[1], -1).clone()
    # A lone coordinate's standard normal companion is not normalised.
    companions = position.shape[1] - selection.layout.size
    return Result(
        draws=selection.parameters([page], page.shape[1], len(page), page),
        stats={"lp": log_density, "diverging": torch.zeros_like(log_density, dtype=torch.bool)},
        converged=not sentences,
        warnings=sentences,
        gradient_evaluations={"warmup": searching, "sampling": engine.evaluations - searching},
        choices={"modes": found.description, "tempering": f"stages: {population.stages}"},
        log_evidence=float(log_evidence) - companions * math.log(2 * math.pi) / 2,
        log_evidence_error=error,
        group=engine.ranks.group,
    )


def sample_smc(
    log_prob: Callable[..., Any],
    start: Any,
    *,
    particles: int = 4096,
    constraints: Any = None,
    args: Any = (),
    batched: bool = False,
    with_gradient: bool = False,
    group: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Draw from a density with separate modes, each in its right share, and estimate its integral.

    The draws have equal weights, and are shaped `[island, particle, ...]`. Options follow `sample`.

    Args:
        log_prob: A function or module giving the log density of one point in constrained space.
        start: A `torch.distributions.Distribution` that covers the modes, or a dict of them by variable. It
            sets the structure, device and dtype, and has no other part in the answer.
        particles: The number of draws. The effort of the search for modes grows with it.
        constraints: By default the supports of `start`, except a `Uniform`'s.
    """
    forms = options.switch("batched", batched), options.switch("with_gradient", with_gradient)
    log_prob, shown = options.log_prob(log_prob), options.switch("progress", progress)
    particles = options.count("particles", particles, 128) or 4096
    source = Start(start, constraints)
    ranks = Ranks(options.group(group), source.device)
    generator, islands = ranks.generator(options.seed(seed)), _islands(particles, ranks.size)
    with full_precision(source.device), closing(Progress(shown and not ranks.rank)) as bar, ranks.together():
        layout, cloud = source.layout_and_draws(_CLOUD, generator.initial_seed() ^ 1)
        require_room_for_chains(layout.origin, particles // ranks.size)
        model = Model(log_prob, layout, options.arguments(args), *forms)
        check, evaluations = examine(model, first_finite(model, cloud), generator)
        route = Route(model).chosen(check).reviewed(cloud[:_REVIEWED])
        engine = Engine(route.density, generator, False, ranks)
        engine.require_one_model(check, evaluations, particles)
        apart = branches(route, check.position[0]) if engine.density.key else None
        found = engine.led(lambda: Search(engine, apart, cloud, particles, bar).run())
        searching, size = engine.evaluations, math.ceil(particles / islands)
        population = Population(engine, found.atlas, islands // ranks.size, size, _MOST_MOVES)
        population.begin(cloud.shape[1])
        while population.power < 1 and population.stages < _MOST_STAGES:
            population.advance(_KEPT)
            bar.count(f"tempering at {population.power:.2g}", engine.evaluations)
        result = _result(found, population, model, engine, searching)
    return announced(result)
