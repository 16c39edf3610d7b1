"""Finds out what a Python `if` on data does, by running the model's code with the branch going each way.

A branch of which one side raises is a check. Of any other, the trace follows the side with more work. The calls of the
other side are taken from the run that went there, and so are the tensors that later code uses in place of each other.
"""

from __future__ import annotations

import dis
import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import CaptureError
from ..graph import Origin, RefusedAt
from ..origins import is_framework
from .flags import differing
from .tape import OPERAND, Event, Named, Opaque, Operand, Ref, Site, Sized, leaves_of, mapped

COND_REMEDY = "write it with torch.cond or torch.where"
_FLAG_REMEDY = "keep such values as tensors, and combine those in one condition, as in `if a & b:`"
# Each combination of this many branches without an effect of their own is traced.
_MAX_IDLE_BRANCHES = 4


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


@dataclass
class Branch:
    # The side that traces follow.
    outcome: bool = False
    is_settled: bool = False
    # For a check: what the other side raises.
    message: str | None = None
    # Whether both sides make the same calls.
    is_inert: bool = False
    # By the module in which it runs, a plan for each time that it does.
    plans: dict[str, list[Plan]] = field(default_factory=dict)

    def needs_plans(self) -> bool:
        return self.message is None and not self.is_inert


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


def _raised_message(error: CaptureError | None) -> str | None:
    """If the run has ended at a `raise` or an `assert` of the model's own, or of `torch.distributions`."""
    cause = None if error is None else error.__cause__
    if cause is None or isinstance(cause, CaptureError):
        return None
    frame = list(traceback.walk_tb(cause.__traceback__))[-1][0]
    is_raise = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    is_own = not is_framework(frame.f_code.co_filename) or frame.f_globals["__name__"].startswith("torch.distributions")
    return f"{type(cause).__name__}: {cause}".removesuffix(": ") if is_raise and is_own else None


class Explorer:
    """`run` traces forward once, with no merging. `branches` gets what is found."""

    def __init__(self, branches: dict[Site, Branch], run: Callable[[Flips], Run]) -> None:
        self._branches, self._run = branches, run
        # The conditions on the batch's dimensions of all the sides that have run.
        self.guards: list[Any] = []

    def explore(self) -> Run:
        """Returns the run that follows all branches' chosen sides."""
        base = self._settle()
        sites = [site for site, branch in self._branches.items() if branch.needs_plans() and base.occurrences(site)]
        plans: dict[int, Plan] = {}
        trials: list[tuple[Flips, Run]] = []
        # Inner branches come first, since an outer one must hold them whole.
        sites.sort(key=lambda site: -base.occurrences(site)[0])
        for site, parity in itertools.product(sites, (0, 1)):
            if flipped := base.occurrences(site)[parity::2]:
                flips = _every_second(site, parity)
                trials.append((flips, self._completed(flips)))
                plans |= _plans_from(base, trials[-1][1], flipped, plans)
        inert = [site for site, branch in self._branches.items() if branch.is_inert and base.occurrences(site)]
        for together in [sites] * (len(plans) > 1) + [sites + inert] * bool(plans and inert):
            trials.append((flips := _all_of(together), self._completed(flips)))
        for start, plan in plans.items():
            _check_plan(base.events, start, plan)
            if _end_of_whole_branches(plans, start, start + plan.length) != start + plan.length:
                raise BranchRefused(base.events[start].origin, "a branch inside it ends after it")
        for flips, actual in trials:
            _check_prediction(base, plans, flips, actual)
        idle = [n for site in inert for n in base.occurrences(site)]
        self._check_idle(base, sorted(idle + [n for n, plan in plans.items() if not (plan.length or plan.others)]))
        self._check_callers(base)
        for site in sites:
            self._branches[site].plans = defaultdict(list)
            for start in base.occurrences(site):
                self._branches[site].plans[base.events[start].origin.module].append(plans[start])
        return base

    def _check_idle(self, base: Run, idle: Sequence[int]) -> None:
        """Branches without an effect of their own may have one together, as flags do that Python combines later."""
        # Of many, those go together that differ only in the module that runs them.
        groups: dict[object, list[int]] = defaultdict(list)
        counts: Counter[object] = Counter()
        for number in idle:
            place = base.events[number].site, base.events[number].origin.module
            counts[place] += 1
            groups[number if len(idle) <= _MAX_IDLE_BRANCHES else (place[0], counts[place])].append(number)
        if len(groups) > _MAX_IDLE_BRANCHES:
            cause = f"so do {len(groups) - 1} more branches that change nothing but Python values"
            raise BranchRefused(base.events[idle[0]].origin, cause, _FLAG_REMEDY)
        for size in range(1, len(groups) + 1):
            for chosen in itertools.combinations(groups.values(), size):
                run = self._run(_only(base, [number for group in chosen for number in group]))
                if run.error is not None or _calls_of(run) != _calls_of(base):
                    cause = "what that does depends on another such branch"
                    raise BranchRefused(base.events[chosen[0][0]].origin, cause, _FLAG_REMEDY)
                for number in set(range(len(base.events))).difference(idle):
                    _check_flags(base.events[chosen[0][0]], base.events[number], run.events[number])
                self.guards += run.guards

    def _check_callers(self, base: Run) -> None:
        """A function that returns a truth value may serve a check for one caller, and a branch for another."""
        for site in (site for site, branch in self._branches.items() if branch.message is not None):
            by_callers = {base.events[number].callers: number for number in base.occurrences(site)}
            for number in by_callers.values() if len(by_callers) > 1 else ():
                if self._run(_only(base, [number])).error is None:
                    cause = "only some of its callers raise an error then"
                    raise BranchRefused(base.events[number].origin, cause, "have the function return the tensor")

    def _completed(self, flips: Flips) -> Run:
        run = self._run(flips)
        if run.error is not None:
            raise run.error
        self.guards += run.guards
        return run

    def _settle(self) -> Run:
        """Chooses each branch's side."""
        base = self._run(lambda *_: False)
        while True:
            decisions = [event for event in base.events if event.func is None and event.site is not None]
            open_sites = [e.site for e in decisions if e.site and not self._branches[e.site].is_settled]
            if base.error is not None:
                message = _raised_message(base.error)
                if message is None or not decisions or decisions[-1].site not in open_sites:
                    raise base.error
                branch = self._branches[decisions[-1].site]
                branch.outcome, branch.message, branch.is_settled = not branch.outcome, message, True
                base = self._run(lambda *_: False)
            elif open_sites:
                base = self._settle_one(open_sites[0], base)
            else:
                return base

    def _settle_one(self, site: Site, base: Run) -> Run:
        branch = self._branches[site]
        other = self._run(_all_of([site]))
        branch.is_settled, message = True, _raised_message(other.error)
        last = next(event for event in reversed(other.events) if event.func is None)
        if message is not None and last.site == site:
            branch.message = message
        elif other.error is None and _calls_of(other) == _calls_of(base):
            branch.is_inert = True
        elif other.error is not None or len(other.events) > len(base.events):
            branch.outcome = not branch.outcome
            return other
        return base


def _calls_of(run: Run) -> list[object]:
    return [(event, event.operands) for event in run.events]


def _all_of(sites: Sequence[Site]) -> Flips:
    return lambda site, _: site in sites


def _only(base: Run, numbers: Sequence[int]) -> Flips:
    """Flips the branches that are the events of these numbers in `base`."""
    chosen = {(site := base.events[number].site, base.occurrences(site).index(number)) for number in numbers}
    return lambda site, number: (site, number) in chosen


def _every_second(site: Site, parity: int) -> Flips:
    return lambda each, number: each == site and number % 2 == parity


def _end_of_whole_branches(plans: Mapping[int, Plan], start: int, last: int) -> int:
    """The last event of the branches that begin after `start` and up to `last`, or of those inside them."""
    number = start
    while (number := number + 1) <= last:
        last = max(last, number + plans[number].length) if number in plans else last
    return last


def _plans_from(base: Run, other: Run, flipped: Sequence[int], inner: Mapping[int, Plan]) -> dict[int, Plan]:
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
        _check_flags(first, base.events[own_number], other.events[number])
        for mine, their in zip(base.events[own_number].operands, other.events[number].operands, strict=False):
            if isinstance(mine, Ref) and (start := owners.get(mine.event, -1)) >= 0:
                plans[start].merges.setdefault(Ref(mine.event - start, mine.place), translated(their, start))
    for start, plan in plans.items():
        plan.others = [replace(e, operands=tuple(translated(each, start) for each in e.operands)) for e in plan.others]
    return plans


def _check_flags(flipped: Event, later: Event, after_flip: Event) -> None:
    """A Python value that outlasts its branch may combine with later branches in more ways than can be tried."""
    for name in differing(later.flags, after_flip.flags):
        cause = f"the Python value `{name}` remembers its side until another such branch, at {later.origin}"
        raise BranchRefused(flipped.origin, cause, _FLAG_REMEDY)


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


def _check_prediction(base: Run, plans: Mapping[int, Plan], flips: Flips, actual: Run) -> None:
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
