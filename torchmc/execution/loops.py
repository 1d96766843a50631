"""Finds the Python loops in a recording again, as stretches of steps that repeat."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchmc.model.recording import Recording, Slot, slots_in

_FEWEST_TURNS = 8
_LONGEST_LAG = 8
_MOST_INNER_TURNS = 12
_WORD = 4  # Steps that must match for a distance to be tried as a period.
_TRIED_PERIODS = 64
# The argument that may be another Python number in each turn.
_VARYING = {"select": 2, "select_backward": 3, "select_scatter": 3} | dict.fromkeys(
    ["add", "sub", "rsub", "mul", "div"], 1
)


class Local(NamedTuple):
    """A result of the body's step `place` in this turn."""

    place: int
    part: int


class Carried(NamedTuple):
    """The result `source` of an earlier turn. The first turns take these `initial` values in its place."""

    source: Local
    initial: tuple[Slot, ...]


class Varying(NamedTuple):
    """A value from before the loop, or a number, for each turn."""

    values: tuple[Any, ...]


class Loop(NamedTuple):
    """The steps from `start` on, as `turns` turns of `body`.

    Among a step's arguments, a `Slot` is the same value from before the loop in every turn.
    """

    start: int
    turns: int
    body: tuple[tuple[Any, tuple, tuple], ...]

    @property
    def stop(self) -> int:
        return self.start + self.turns * len(self.body)


def _letters(recording: Recording) -> np.ndarray:
    """A number for each step, equal for those that may be one step of a loop's body."""
    alphabet: dict[Any, int] = {}

    def form(argument: Any) -> Hashable:
        if type(argument) is Slot:
            return recording.kind(argument)
        return tuple(map(form, argument)) if type(argument) is tuple else argument

    def letter(operator: Any, args: tuple, kwargs: tuple, *_: Any) -> int:
        free = _VARYING.get(operator.overloadpacket.__name__)
        forms = (
            type(part) if n == free and type(part) is not Slot else form(part) for n, part in enumerate(args)
        )
        return alphabet.setdefault((operator, *forms, form(kwargs)), len(alphabet))

    return np.array([letter(*step) for step in recording.steps])


def _repeats(letters: np.ndarray, start: int, periods: list[int]) -> tuple[int, int]:
    """The period that covers most from `start` on, and its number of turns."""
    best = 1, 0
    for period in periods:
        end = start + _FEWEST_TURNS * period
        if end > len(letters) or (best[1] and period % best[0] == 0 and end <= start + best[0] * best[1]):
            continue
        if np.array_equal(letters[start : end - period], letters[start + period : end]):
            differing = np.append(letters[start:-period] != letters[start + period :], True)
            turns = 1 + int(differing.argmax()) // period
            best = (period, turns) if (turns - 1) * period > best[0] * best[1] else best
    return best


def _steady_turns(recording: Recording, start: int, period: int, turns: int) -> range:
    """The turns around the middle one whose steps take their operands from where its steps do."""
    steady, middle, first = np.ones(turns, bool), turns // 2, 0
    for place in range(period):
        steps = recording.steps[start + place : start + turns * period : period]
        slots = [list(slots_in(step[1:3])) for step in steps]
        for source, part in np.array(slots, int).reshape(turns, -1, 2).transpose(1, 2, 0):
            if source[middle] >= start and source[middle + 1] == source[middle] + period:
                expected = source[middle] + (np.arange(turns) - middle) * period
                steady &= ((source == expected) & (part == part[middle])) | (
                    np.maximum(source, expected) < start
                )
                if middle - (source[middle] - start) // period > _LONGEST_LAG:
                    return range(0)
            else:
                first = max(first, (source[middle] - start) // period + 1)
                steady &= source < start + max(first, 0) * period
    steady[:first] = False
    broken = np.flatnonzero(~steady)
    low, high = broken[broken <= middle].max(initial=-1), broken[broken > middle].min(initial=turns)
    return range(low + 1, high) if steady[middle] else range(0)


def _loop(recording: Recording, start: int, period: int, turns: int) -> Loop:
    def merged(column: tuple[Any, ...]) -> Any:
        """One argument, from its values in each turn."""
        last = column[-1]
        if type(last) is tuple:
            return tuple(merged(parts) for parts in zip(*column, strict=True))
        if type(last) is Slot and last.source >= start:
            turn, source = divmod(last.source - start, period)
            lag = turns - 1 - turn
            return Carried(Local(source, last.part), column[:lag]) if lag else Local(source, last.part)
        return last if all(value is last or value == last for value in column) else Varying(column)

    body = []
    for place in range(period):
        operators, args, kwargs, *_ = zip(
            *recording.steps[start + place : start + turns * period : period], strict=True
        )
        body.append((operators[0], merged(args), merged(kwargs)))
    return Loop(start, turns, tuple(body))


def find_loops(recording: Recording) -> list[Loop]:
    letters, places = _letters(recording), defaultdict(list)
    words = [letters[index : index + _WORD].tobytes() for index in range(len(letters))]
    ranks = []
    for index, word in enumerate(words):
        places[word].append(index)
        ranks.append(len(places[word]))
    loops, start = [], 0
    while start < len(letters):
        later = places[words[start]][ranks[start] : ranks[start] + _TRIED_PERIODS]
        period, turns = _repeats(letters, start, [index - start for index in later])
        # An inner loop's turns may do the same operations on operands that repeat only with the outer one.
        for multiple in range(1, min(_MOST_INNER_TURNS, turns // _FEWEST_TURNS) + 1):
            length = multiple * period
            if len(steady := _steady_turns(recording, start, length, turns // multiple)) > _LONGEST_LAG:
                loops.append(_loop(recording, start + steady.start * length, length, len(steady)))
                start = loops[-1].stop
                break
        else:
            start += max(1, period * (turns // 2))
    return loops
