"""Traces several steps in a row, to see whether what a step draws or leaves behind changes what is computed.

Only a step that writes Python state which it may also read, or that draws a random number, is rehearsed. Steps follow
each other until no new state appears. What never settles is a counter, a growing container or a draw. Those get
stand-ins that record each decision that is made by them, and the step is traced at values that decide otherwise.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from torch._subclasses.fake_tensor import FakeTensor

from ...errors import CaptureError
from ..graph import Origin, RefusedAt
from ..recorder import storage_key
from .bytecode import is_watched
from .holders import MISSING, Array, Elements, Holder, Items, Members, Namespace, Place, is_number, is_plain, is_same
from .late_branches import UnknownValues, without_output
from .leftovers import Leftover, put_back
from .numbers import Condition, Number, Variable, evaluate, following_numbers, is_math_function, leaves_of
from .unknowns import STEPS_AHEAD, Unknown, Unknowns, later_values
from .watch import Snapshot, Watch

# Runs one more step under a torch function mode, and returns digests of all that it computes.
# Two steps are the same if any digest is.
Play = Callable[[contextlib.AbstractContextManager[object]], Sequence[str]]

_MAX_STEPS = 8
_MAX_TRIALS = 32
_MAX_SUSPECTS = 8
_MAX_MARKS = 6
_STATE_REMEDY = (
    "only a buffer that is registered with a tensor beforehand, in the model or in a submodule of it, can do that. "
    "Or set it between steps, or reset it at the start of each"
)
_DRAW_REMEDY = (
    "a compiled step would repeat one value. Draw with torch.rand and choose with torch.where, "
    "put the value into the batch, or set it between steps"
)


def _carries(label: str) -> str:
    return f"carries state to the next one in '{label}'; {_STATE_REMEDY}"


def _are_views(one: object, other: object) -> bool:
    return type(one) is FakeTensor and type(other) is FakeTensor and storage_key(one) == storage_key(other)


def _is_plain_failure(error: BaseException) -> bool:
    """Whether PyTorch would stop at such a value too, or the value is one that the step never gives itself."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    frame = last.tb_frame
    is_raised = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_users = is_watched(frame.f_globals.get("__name__"))
    return is_users and (is_raised or isinstance(error, LookupError | ArithmeticError | AssertionError))


class Rehearsal:
    def __init__(self, watch: Watch, play: Play) -> None:
        self._watch, self._play = watch, play
        self._unknowns = Unknowns()
        # What the last step raised, if it did.
        self._failure: Exception | None = None
        # With what each was a step earlier, and how many items each gains in a step.
        self._counters: dict[Place, Any] = {}
        self._growing: dict[int, tuple[Holder, int]] = {}

    def check(self, leftovers: Sequence[Leftover]) -> None:
        """Raises a CaptureError unless all steps compute the same, also with what other programs leave behind."""
        watch = self._watch
        start = watch.snapshot()
        self._first = self._step({})
        for each in leftovers:
            put_back(each)
        watch.adopt(self._read_changes(start, watch.snapshot()))
        before, after = start, watch.snapshot()
        for _ in range(_MAX_STEPS if self._read_changes(before, after) or not self._unknowns.known else 0):
            if not self._is_as_first({}):
                cause = self._failure
                raise self._blame(start, after) from cause
            watch.adopt(self._read_changes(after, watch.snapshot()))
            before, after = after, watch.snapshot()
            if not self._unsettled(before, after):
                break
        self._counters = {(e.holder, e.key): e.before for e in leftovers if is_number(e.before) and is_number(e.after)}
        for holder, key in self._read_changes(before, after):
            was = before.get(holder, holder.saved)
            # The script would find such a statistic in its model, and take it for the present one.
            is_new = not _are_views(was.get(key), after[holder].get(key))
            if holder.is_of_model and is_new and watch.is_used(holder.saved.get(key)):
                raise CaptureError(f"{watch.origin_of(holder, key)}: the step {_carries(holder.label_of(key))}")
            if is_number(was.get(key)) and is_number(after[holder].get(key)):
                self._counters[holder, key] = was[key]
            elif not isinstance(holder, Namespace) and len(after[holder]) > len(was):
                self._growing[id(holder.target)] = holder, len(after[holder]) - len(was)
            elif not isinstance(holder, Namespace) and len(after[holder]) < len(was):
                raise CaptureError(f"{watch.origin_of(holder, key)}: the step {_carries(holder.label)}")
        if self._counters or self._growing:
            self._step({})
        self._explore(after)

    def _read_changes(self, before: Snapshot, after: Snapshot) -> list[Place]:
        return [place for place in self._watch.changes(before, after) if self._watch.is_read(*place)]

    def _unsettled(self, before: Snapshot, after: Snapshot) -> bool:
        """Whether there is a change other than one number or tensor for another, or a new item."""

        def kind(value: object) -> object:
            if isinstance(value, list | tuple):
                return frozenset(map(kind, value))
            return "number" if type(value) is Number or is_number(value) else type(value)

        for holder, key in self._read_changes(before, after):
            was, now = before.get(holder, holder.saved).get(key, MISSING), after[holder].get(key, MISSING)
            is_new_item = was is MISSING and not isinstance(holder, Namespace)
            if not is_new_item and (kind(was) != kind(now) or isinstance(now, bool | str)):
                return True
        return False

    def _step(self, chosen: Mapping[str, Any]) -> Sequence[str]:
        self._unknowns.begin_step(chosen)
        self._failure = None
        with (
            without_output(self._watch) if chosen else contextlib.nullcontext(),
            self._watch.substituting(self._stand_in),
            mock.patch.object(self._watch, "counted", self._counted),
            mock.patch.object(builtins, "len", functools.partial(self._length, len))
            if self._growing
            else contextlib.nullcontext(),
        ):
            return self._play(UnknownValues(self._unknowns))

    def _is_as_first(self, chosen: Mapping[str, Any]) -> bool:
        try:
            return any(own == first for own, first in zip(self._step(chosen), self._first, strict=True))
        except Exception as error:
            self._failure = error
            is_feasible = not chosen or any(self._unknowns.known[name].is_length for name in chosen)
            return not is_feasible and _is_plain_failure(error.__cause__ or error)

    def _stand_in(self, holder: Holder, key: Any, value: Any) -> Any:
        if (holder, key) in self._counters and is_number(value):
            before, label = self._counters[holder, key], holder.label_of(key)
            origin = self._watch.origin_of(holder, key)
            name = f"{label} {id(holder)}"
            return self._unknowns.number(
                name, value, lambda: Unknown(later_values(before, value), origin, _carries(label))
            )
        return following_numbers(value) if is_math_function(value) else self._unknowns.stand_in(value)

    def _counted(self, value: Any, step: Any, label: str) -> Any:
        return self._unknowns.of_call(value, lambda: later_values(value - step, value), _carries(label))

    def _length(self, builtin: Callable[[Any], int], container: Any) -> Any:
        length = builtin(container)
        if id(container) not in self._growing or not is_watched(sys._getframe(1).f_globals.get("__name__")):
            return length
        holder, growth = self._growing[id(container)]
        most = getattr(container, "maxlen", None) or math.inf
        lengths = [min(most, length + growth * ahead) for ahead in STEPS_AHEAD]
        unknown = Unknown(lengths, self._watch.origin_of(holder, 0), _carries(holder.label), is_length=True)
        return self._unknowns.number(f"the length {length} of {id(holder)}", length, lambda: unknown)

    def _explore(self, start: Snapshot) -> None:
        """Traces the step from `start` for each other outcome of each decision that has been met."""
        baseline = self._watch.snapshot()
        tried: set[tuple[Origin, str]] = set()
        trials = list(self._other_choices({}, tried))
        for number, chosen in enumerate(trials):
            self._watch.reset(start)
            is_same_step = number < _MAX_TRIALS and self._is_as_first(chosen)
            trials += self._other_choices(chosen, tried)
            # The other branch may only have set something for the step after it.
            if not is_same_step or (self._differs_from(baseline) and not self._is_as_first({})):
                unknown = next(each for name in reversed(chosen) if (each := self._unknowns.known[name]).fault)
                remedy = "" if _STATE_REMEDY in unknown.fault else f"; {_DRAW_REMEDY}"
                raise RefusedAt(unknown.origin, f"the step {unknown.fault}{remedy}") from self._failure

    def _differs_from(self, baseline: Snapshot) -> bool:
        now = self._watch.snapshot()
        places = [place for place in self._read_changes(baseline, now) if place not in self._counters]
        return any(type(now[holder].get(key)) is not FakeTensor for holder, key in places)

    def _other_choices(self, chosen: Mapping[str, Any], tried: set[tuple[Origin, str]]) -> Iterator[dict[str, Any]]:
        """All decisions of one line go the other way together, as those of a model's layers do."""
        by_line: dict[tuple[Origin, str], dict[str, Any]] = defaultdict(dict)
        repeats: dict[tuple[Origin, frozenset[Any]], int] = defaultdict(int)
        for condition in list(self._unknowns.conditions):
            names = frozenset(leaf for leaf in leaves_of(condition.expression) if type(leaf) is Variable)
            repeats[condition.origin, names] += 1
            # A line may decide several things by one unknown. A loop that it bounds decides the same again and again.
            ordinal = min(repeats[condition.origin, names], 3)
            is_truth = not is_number(condition.outcome) and not isinstance(condition.outcome, str)
            kinds = [not condition.outcome] if is_truth else ["near", "far", *range(_MAX_MARKS)]
            outcomes = [f"{ordinal} {kind}" for kind in kinds]
            tried.add((condition.origin, f"{ordinal} {bool(condition.outcome)}"))
            if all((condition.origin, outcome) in tried for outcome in outcomes[:2]):
                continue
            for outcome, choice in zip(outcomes, self._changing(condition), strict=False):
                by_line[condition.origin, outcome].update(choice)
        for line, choice in by_line.items():
            if line not in tried:
                tried.add(line)
                yield {**chosen, **choice}

    def _changing(self, condition: Condition) -> list[dict[str, Any]]:
        """The first and the last value of one unknown that give the condition another outcome."""
        leaves, values = list(leaves_of(condition.expression)), self._unknowns.values
        for name in (leaf.name for leaf in leaves if type(leaf) is Variable):
            candidates = list(self._unknowns.known[name].candidates)
            kind, low, high = type(values[name]), min(candidates, default=0), max(candidates, default=0)
            # A number that the code compares with is a likely place for a change.
            marks = [
                kind(leaf + off) for leaf in leaves if is_number(leaf) and math.isfinite(leaf) for off in (0, 1, -1)
            ]
            is_counter = len(candidates) >= len(STEPS_AHEAD) and _STATE_REMEDY in self._unknowns.known[name].fault
            is_endless = is_counter and high > values[name] and not self._unknowns.known[name].is_length
            candidates += [mark for mark in marks if low < mark and (mark < high or is_endless)]

            def changes(value: Any, name: str = name) -> bool:
                with contextlib.suppress(ArithmeticError, ValueError):
                    return not is_same(evaluate(condition.expression, {**values, name: value}), condition.outcome)
                return False

            if (first := next(filter(changes, candidates), None)) is not None:
                chosen = [first, next(filter(changes, reversed(candidates)))]
                if is_counter and type(condition.outcome) is int:
                    shift = values[name] - condition.outcome
                    chosen += [mark + shift for mark in self._marks_after(condition.outcome)]
                return [{name: value} for value in chosen]
        return []

    def _marks_after(self, now: int) -> list[int]:
        """For a counter that is a key or an index: where each table of the step next gives something else."""
        found: list[tuple[int, int]] = []
        for holder in (holder for holder in self._watch.holders if holder.is_read_whole):
            table, later = holder.target, list[int]()
            if isinstance(holder, Items | Members):
                later = [key for key in holder.saved if type(key) is int and key > now]
            elif isinstance(holder, Array) and table.ndim and 0 <= now < len(table):
                later = (now + (table[now:] != table[now]).reshape(len(table) - now, -1).any(1).nonzero()[0]).tolist()
            elif isinstance(holder, Elements) and is_plain(item := holder.saved.get(now, MISSING)):
                later = [at for at, each in holder.saved.items() if at > now and not is_same(each, item)]
            found += [(min(later), max(later))] if later else []
        # The tables that reach furthest are the likeliest schedules.
        return list(dict.fromkeys(first for first, _ in sorted(found, key=lambda marks: -marks[1])))[:_MAX_MARKS]

    def _blame(self, start: Snapshot, after: Snapshot) -> CaptureError:
        """Names the place whose first value alone makes the step compute what it first did."""
        watch = self._watch
        suspects = self._read_changes(start, after)
        if not suspects:
            holder, key = next(iter(watch.unrepeatable()), None) or next(
                iter(watch.changes(start, after)), (None, None)
            )
            origin, what = (watch.origin_of(holder, key), f" ({holder.label_of(key)})") if holder else (Origin(), "")
            return CaptureError(f"{origin}: the step computes something else each time{what}; {_DRAW_REMEDY}")
        suspects.sort(key=lambda place: is_number(after[place[0]].get(place[1])))
        culprit = suspects[0]
        for holder, key in suspects[:_MAX_SUSPECTS] if suspects[1:] else ():
            watch.reset({**after, holder: {**after[holder], key: start.get(holder, holder.saved).get(key, MISSING)}})
            if isinstance(holder, Namespace) and self._is_as_first({}):
                culprit = holder, key
                break
        holder, key = culprit
        label = holder.label_of(key) if isinstance(holder, Namespace) or isinstance(key, str) else holder.label
        return CaptureError(f"{watch.origin_of(holder, key)}: the step {_carries(label)}")
