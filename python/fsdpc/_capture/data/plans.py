"""Plans how a branch's sides are merged, from two runs that differ in it, and checks the plans against further runs."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import CaptureError
from ..graph import Origin, RefusedAt
from .tape import OPERAND, Event, Named, Opaque, Operand, Ref, Site, Sized, leaves_of, mapped

COND_REMEDY = "write it with torch.cond or torch.where"
FLAG_REMEDY = "keep such values as tensors, and combine those in one condition, as in `if a & b:`"


class BranchRefused(RefusedAt):
    def __init__(self, origin: Origin, cause: str, remedy: str = COND_REMEDY) -> None:
        super().__init__(origin, f"the code branches on a tensor's value, and {cause}; {remedy}")


@dataclass(frozen=True)
class Else:
    """A result of the event of this number on the side that the trace does not follow."""

    event: int
    place: int


@dataclass
class Plan:
    """One occurrence of a branch. Refs count from its own event, so that the followed side begins with 1."""

    length: int
    others: list[Event]
    # What later code uses, where the other side has run, in place of the followed side's results.
    merges: dict[Ref, Operand | Else] = field(default_factory=dict)
    # Where the followed side passes each older tensor, as an event and an operand's place. A recomputation has those.
    sightings: dict[Operand, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    events: list[Event]
    error: CaptureError | None
    # The conditions that it has placed on the batch's dimensions.
    guards: Sequence[Any]

    def occurrences(self, site: Site | None) -> list[int]:
        return [n for n, event in enumerate(self.events) if event.func is None and event.site == site]


# Says, from its site and the number of its occurrence, whether a branch goes the other way.
Flips = Callable[[Site, int], bool]


class Leftovers:
    """What a branch leaves in variables that the followed sides do not read afterwards, so that no merge covers it.

    A later branch's other side may read it, and no trial need have taken both other sides.
    """

    def __init__(self) -> None:
        # By the event of a later branch: the tensors that stand for others there, each with the branch that decides.
        self._unmerged: dict[int, dict[Operand, Origin]] = defaultdict(dict)

    def note(
        self,
        flipped: Event,
        number: int,
        later: Event,
        after_flip: Event,
        is_merged: Callable[[Operand, Operand], bool] = operator.eq,
    ) -> None:
        """`later` is the event of this number, and `after_flip` the same once `flipped` has gone the other way."""
        for name in (key.name for key, own in later.flags.items() if after_flip.flags.get(key, own) != own):
            cause = f"the Python value `{name}` remembers its side until another such branch, at {later.origin}"
            raise BranchRefused(flipped.origin, cause, FLAG_REMEDY)
        for key, mine in later.held.items():
            if key not in after_flip.held or not is_merged(mine, after_flip.held[key]):
                self._unmerged[number].setdefault(mine, flipped.origin)

    def check(self, events: Sequence[Event], plans: Mapping[int, Plan]) -> None:
        for start, plan in plans.items():
            for each in (*plan.merges.values(), *(each for event in plan.others for each in event.operands)):
                if isinstance(each, Else):
                    continue
                older = Ref(each.event + start, each.place) if isinstance(each, Ref) else each
                # An object may hold the tensor, where no variable shows it.
                makers = (events[n].origin for n in plans if n + plans[n].length < start and _drops(n, plans[n], older))
                if origin := self._unmerged[start].get(older) or next(makers, None):
                    cause = f"only one side of the branch at {events[start].origin} uses its result"
                    raise BranchRefused(origin, cause)


def _drops(start: int, plan: Plan, operand: Operand) -> bool:
    """Whether the followed side of the branch at `start` computes this, and nothing is merged with it."""
    if not (isinstance(operand, Ref) and start < operand.event <= start + plan.length):
        return False
    return Ref(operand.event - start, operand.place) not in plan.merges


def _end_of_whole_branches(plans: Mapping[int, Plan], start: int, last: int) -> int:
    """The last event of the branches that begin after `start` and up to `last`, or of those inside them."""
    number = start
    while (number := number + 1) <= last:
        last = max(last, number + plans[number].length) if number in plans else last
    return last


def plans_from(
    base: Run, other: Run, flipped: Sequence[int], inner: Mapping[int, Plan], leftovers: Leftovers
) -> dict[int, Plan]:
    """By the numbers of their events in `base`. In `other`, those branches of one site have gone the other way."""
    first = base.events[flipped[0]]
    own, theirs = base.occurrences(first.site), other.occurrences(first.site)
    if len(own) != len(theirs):
        raise BranchRefused(first.origin, "that decides how often a loop runs")
    # For each of the other run's events: its number in `base`, or the branch on whose other side it is.
    same = {number: number for number in range(own[0])}
    sides: dict[int, tuple[int, int]] = {}
    plans: dict[int, Plan] = {}
    ends = zip([*own[1:], len(base.events)], [*theirs[1:], len(other.events)], strict=True)
    for start, their_start, (end, their_end) in zip(own, theirs, ends, strict=True):
        common = 0
        while common < min(end - start, their_end - their_start) - 1 and (
            base.events[end - 1 - common] == other.events[their_end - 1 - common]
        ):
            common += 1
        # The `else` of `if a and b` is on both sides of `a`, but is no common end: `b` may skip it.
        common = max(0, end - 1 - _end_of_whole_branches(inner, start, end - 1 - common))
        same |= {their_start: start} | {their_end - back: end - back for back in range(1, common + 1)}
        if start in flipped:
            plans[start] = Plan(end - start - 1 - common, other.events[their_start + 1 : their_end - common])
            sides |= {n: (start, n - their_start - 1) for n in range(their_start + 1, their_end - common)}

    def translated(operand: Operand, start: int) -> Any:
        """For the plan of the branch at `start`."""
        if isinstance(operand, Named):
            return operand
        if operand.event in same:
            return Ref(same[operand.event] - start, operand.place)
        owner, number = sides.get(operand.event, (None, 0))
        if owner == start:
            return Else(number, operand.place)
        merges = plans[owner].merges if owner is not None else {}
        for ref in (ref for ref, each in merges.items() if each == Else(number, operand.place)):
            return Ref(ref.event + owner - start, ref.place)  # type: ignore[operator]
        raise BranchRefused(first.origin, "what one side computes outlives it")

    owners = {number: start for start, plan in plans.items() for number in range(start + 1, start + plan.length + 1)}
    for number, own_number in sorted(same.items()):
        for mine, their in zip(base.events[own_number].operands, other.events[number].operands, strict=False):
            if isinstance(mine, Ref) and (start := owners.get(mine.event, -1)) >= 0:
                plans[start].merges.setdefault(Ref(mine.event - start, mine.place), translated(their, start))

    def is_merged(mine: Operand, their: Operand) -> bool:
        start = 0
        planned: Operand | Else | None = mine
        if isinstance(mine, Ref) and mine.event in owners:
            start = owners[mine.event]
            planned = plans[start].merges.get(Ref(mine.event - start, mine.place))
        with contextlib.suppress(BranchRefused):
            return bool(translated(their, start) == planned)
        return False

    for number, own_number in sorted(same.items()):
        leftovers.note(first, own_number, base.events[own_number], other.events[number], is_merged)
    for start, plan in plans.items():
        plan.others = [replace(e, operands=tuple(translated(each, start) for each in e.operands)) for e in plan.others]
    return plans


def check_plans(events: Sequence[Event], plans: Mapping[int, Plan]) -> None:
    for start, plan in plans.items():
        _check_plan(events, start, plan)
        if _end_of_whole_branches(plans, start, start + plan.length) != start + plan.length:
            raise BranchRefused(events[start].origin, "a branch inside it ends after it")


def _check_plan(events: Sequence[Event], start: int, plan: Plan) -> None:
    """Refuses what a program cannot do, and notes the plan's sightings."""
    origin, end = events[start].origin, start + plan.length + 1
    if end >= len(events):
        raise BranchRefused(origin, "its sides return other things, or change other Python objects")
    if events[start].is_of_piece and (plan.length or plan.others):
        raise BranchRefused(origin, "that value is the length of one of a varying number of pieces")
    for event in plan.others:
        has_size = any(isinstance(each, Ref | Else) and each.place < 0 for each in event.operands)
        has_object = any(isinstance(leaf, Opaque) for leaf in leaves_of(event.arguments))
        if event.func is None or event.is_in_custom_function or has_size or has_object:
            raise BranchRefused(origin, f"both sides do work, of which {event.origin} cannot be repeated")
    for event in events[end:]:
        for ref in (each for each in event.operands if isinstance(each, Ref) and start < each.event < end):
            if ref.place < 0 or Ref(ref.event - start, ref.place) not in plan.merges:
                raise BranchRefused(origin, f"{event.origin} uses what only one side computes")
    for number in range(start, end):
        for place, each in enumerate(events[number].operands):
            relative = Ref(each.event - start, each.place) if isinstance(each, Ref) else each
            plan.sightings.setdefault(relative, (number - start, place))


def _predicted(base: Run, plans: Mapping[int, Plan], flips: Flips) -> Iterator[tuple[Event, list[Operand]]]:
    """The events of a run with these flips, and their operands, if the plans are right."""
    counts: dict[Site | None, int] = defaultdict(int)
    numbers: dict[int, int] = {}
    merged: dict[Ref, Operand] = {}
    emitted, number = 0, 0

    def resolved(operand: Operand | Else, start: int) -> Operand:
        if isinstance(operand, Else):
            return Ref(numbers[start] + 1 + operand.event, operand.place)
        if isinstance(operand, Named):
            return operand
        ref = Ref(operand.event + start, operand.place)
        return merged.get(ref) or Ref(numbers.get(ref.event, -1), ref.place)

    while number < len(base.events):
        event, numbers[number] = base.events[number], emitted
        yield event, [resolved(each, 0) for each in event.operands]
        emitted += 1
        counts[event.site] += event.func is None
        if number in plans and event.site and flips(event.site, counts[event.site] - 1):
            plan = plans[number]
            for other in plan.others:
                yield other, [resolved(each, number) for each in other.operands]
            emitted += len(plan.others)
            merged |= {Ref(ref.event + number, ref.place): resolved(each, number) for ref, each in plan.merges.items()}
            number += plan.length
        number += 1


def check_prediction(base: Run, plans: Mapping[int, Plan], flips: Flips, actual: Run) -> None:
    last = base.events[min(plans)]
    for expected, event in itertools.zip_longest(_predicted(base, plans, flips), actual.events):
        if expected is None or event is None or expected != (event, list(event.operands)):
            where = f" at {event.origin}" if event is not None and event.origin.file else ""
            raise BranchRefused(last.origin, f"its sides do not meet again: the code differs{where}")
        last = event if event.func is None and event.site in {base.events[n].site for n in plans} else last


def arguments_of(event: Event, operands: Sequence[Any], size_for: Callable[[Any], Any]) -> Any:
    """The arguments with which to repeat an event of the other side."""
    rest = iter(operands)
    return mapped(
        event.arguments,
        lambda leaf: next(rest) if leaf is OPERAND else size_for(leaf.expr) if isinstance(leaf, Sized) else leaf,
    )
