"""Traces the step of one optimizer, or of several that use each other's parameters."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..._support.garbage import collector_paused
from ...errors import CaptureError
from ..python_state import holders
from ..python_state.guards import Guards
from ..python_state.leftovers import Leftovers
from . import nodes
from .family import step_of
from .hooks import Hook, HookCall, Hooks, tables_of
from .layout import Layout, Structure
from .nodes import Node, Owner
from .paths import Explorer, Paths
from .rules import Rule, RuleMaker
from .run import Path, Plan, Run
from .settings import Counter, Setting, is_numeric, is_tuple_of_settings
from .study import Entangled, Restart, Study, Subject, Untraceable
from .watch import StepWatch
from .writer import RuleWriter

# Merging follows a chain of operators to its start.
_EXTRA_FRAMES = 20_000
_FEW_PARAMETERS = 32


class AlwaysFails(CaptureError):
    """No way through the step ends without an exception."""


@dataclass(frozen=True)
class Transition:
    """Where the conditions on settings have these outcomes, a step gives a parameter's state another structure."""

    outcomes: Sequence[Mapping[Node, bool]]
    before: Structure
    after: Structure


@dataclass(frozen=True)
class Trace:
    subject: Subject
    # By the names of their members.
    rules: Mapping[tuple[str, ...], Sequence[Rule]]
    layouts: Mapping[str, Layout]
    # The sizes of the blocks in which parameters are reduced.
    aligned: Mapping[str, int]
    transitions: Mapping[str, Sequence[Transition]]
    used: frozenset[Setting]
    counters: Sequence[Counter]
    # Also those that no program keeps.
    assigned: frozenset[Setting]
    fixed: Mapping[Node, float]
    # Both are None for PyTorch's own optimizers.
    watch: StepWatch | None
    guards: Guards | None
    hook_calls: Sequence[HookCall]
    # What the step does that a program will not.
    omissions: Sequence[str]

    def changes(self) -> list[str]:
        """What makes it stale, apart from the optimizers' options."""
        for node, value in self.fixed.items():
            if nodes.evaluate(node, present_value) != value:
                return [leaf.detail[2].name for leaf in nodes.leaves_of([node])]
        if unfit := [counter.setting.name for counter in self.counters if not counter.fits()]:
            return unfit
        return [change.label for change in self.guards.changes()] if self.guards else []

    def refuse_reading(self, leftovers: Leftovers) -> None:
        """`leftovers` are what the model and the loss function write, which they do only while they are traced."""
        if self.watch is None:
            return
        used = {(id(each.holder.optimizer), each.key) for each in self.used if not each.holder.is_group}
        holders = {(type(each), id(each.target)): each for each in self.watch.holders}
        for each in leftovers:
            holder = holders.get((type(each.holder), id(each.holder.target)))
            if holder is not None and (
                (id(holder.target), each.key) in used
                if each.key in holder.ignored
                else self.watch.is_read(holder, each.key)
            ):
                origin = self.watch.origin_of(holder, each.key)
                raise CaptureError(
                    f"{origin if origin.file else self.subject.place}: step() reads {holder.label_of(each.key)}, which "
                    "the model or the loss function writes, but their Python code runs only while it is traced; "
                    "a compiled update gets only the gradients, and what the script sets between steps"
                )

    def effects(self, members: tuple[str, ...]) -> list[list[str]]:
        """What its rules for these members do, to be compared with another trace's."""
        rules = (dataclasses.replace(rule, requirements={}) for rule in self.rules.get(members, ()) if rule.values)
        return [RuleWriter(rule).lines for rule in rules]


def present_value(leaf: Node) -> float | None:
    kind, _, setting, _ = leaf.detail
    return float(setting.get()) if kind == "setting" and is_numeric(setting.get()) else None


@contextlib.contextmanager
def _tuned_interpreter() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _EXTRA_FRAMES)
    try:
        # Nearly all the objects that a trace makes stay alive until its end.
        with collector_paused():
            yield
    finally:
        sys.setrecursionlimit(limit)


def trace(subject: Subject, hooks: Hooks, is_one_rule: bool = False) -> Trace:
    """Where no program can take all the branches on settings, it takes only the present ones: on one, if that does."""
    traced_hooks, representatives = hooks.classify(subject.families), subject.representatives()
    # PyTorch's optimizers read nothing but their groups, and treat all parameters of one shape alike.
    is_plain = not traced_hooks and all(family.is_pytorchs() for family in subject.families)

    def attempt(is_specialised: Callable[[str], bool]) -> Trace:
        few = Study(subject, is_specialised, representatives)
        if is_plain:
            return _Attempt(few, hooks, None).finish(is_one_rule)
        # Each time that a key turns out to need another form, all paths are traced again. That is cheaper on few.
        if len(representatives) > _FEW_PARAMETERS:
            with contextlib.suppress(CaptureError, Entangled):
                _Attempt(few, hooks, traced_hooks).finish(is_one_rule)
        study, forms = Study(subject, is_specialised), {owner.name: each for owner, each in few.forms.items()}
        study.hints = {owner: forms.get(representatives[owner.name], {}) for owner in study.tensors}
        return _Attempt(study, hooks, traced_hooks).finish(is_one_rule)

    with nodes.interning(), _tuned_interpreter():
        with contextlib.suppress(Untraceable):
            return attempt(lambda _: False)
        try:
            narrowest = attempt(lambda _: True)
        except Untraceable as error:
            raise CaptureError(str(error)) from None
        names = dict.fromkeys(leaf.detail[2].name for leaf in nodes.leaves_of(narrowest.fixed))
        for name in names if len(names) > 1 else ():
            with contextlib.suppress(Untraceable):
                return attempt(name.__eq__)
        return narrowest


class _Attempt:
    """Python state is watched unless `traced_hooks` is None."""

    def __init__(self, study: Study, hooks: Hooks, traced_hooks: Sequence[Hook] | None) -> None:
        self._study, self._hooks, self._has_hooks = study, hooks, bool(traced_hooks)
        self._name = study.subject.name
        self._watch = None if traced_hooks is None else self._start_watch(traced_hooks)
        self._unwritten: dict[str, None] = {}

    def _start_watch(self, traced_hooks: Sequence[Hook]) -> StepWatch:
        study = self._study
        watch, families = StepWatch(study.subject.inventory), study.subject.families
        for family in families:
            watch.hide(family.optimizer.param_groups, *(table for table, _ in tables_of(family.members.values())))
            watch.hide(*(each for holder in family.all_groups for each in (holder.items, holder.items["params"])))
            stores = {name for store in study.stores[family] for _, name in store}
            for holder in family.attributes:
                staged = [
                    key for key, value in holder.items.items() if is_numeric(value) or is_tuple_of_settings(value)
                ]
                watch.add_optimizer(holder.optimizer, {*staged, *stores, "step", "_opt_called"})
        for family in families:
            watch.add(step_of(family.optimizer), *traced_hooks)
            for setting, value in (each for holder in family.all_groups for each in holder.all_settings()):
                watch.add(*[value] * (not is_numeric(value)), label=setting.holder.describe(setting.key))
        for owner, tensor in study.tensors.items():
            watch.add(tensor, label=owner.name)
        return watch

    def finish(self, is_one_rule: bool) -> Trace:
        while True:
            self._study.fixed.clear()
            with contextlib.suppress(Restart):
                paths = Explorer(self._study, self._run).explore()
                if not paths.successes:
                    raise AlwaysFails(_explained(self._name, paths.failures[0].failure))
                maker = RuleMaker(self._study, paths)
                return self._trace(paths, maker.rules(is_one_rule), maker.dropped)

    def _run(self, plan: Plan) -> Path:
        if self._watch is None:
            return Run(self._study, plan).trace(self._hooks, None)
        with self._watch.restoring():
            path = Run(self._study, plan).trace(self._hooks, self._watch)
            self._check_python_state(self._watch)
        return path

    def _check_python_state(self, watch: StepWatch) -> None:
        for holder, key in watch.unrepeatable():
            raise Untraceable(
                f"{watch.origin_of(holder, key)}: step() uses '{holder.label_of(key)}', which gives something else "
                "each time; use it between steps, and put the result into the group"
            )
        for holder, key in watch.changes({}, watch.snapshot()):
            origin, label = watch.origin_of(holder, key), holder.label_of(key)
            place = str(origin) if origin.file else self._study.subject.place
            if isinstance(holder, holders.GeneratorState):
                raise Untraceable(f"{place}: step() draws from '{label}'; draw between steps, into the group")
            label = label if isinstance(holder, holders.Namespace) else holder.label
            self._note_write(place, label, watch.is_read(holder, key))
        for owner, key in self._study.lost_attributes:
            holder = watch.holders_of[id(owner.optimizer)][0]
            origin, is_read = watch.origin_of(holder, key), key in watch.names or holder.is_read_whole
            self._note_write(str(origin) if origin.file else self._study.subject.place, owner.describe(key), is_read)

    def _note_write(self, place: str, label: str, is_read: bool) -> None:
        if self._has_hooks:
            raise Untraceable(
                f"{place}: step() or one of its hooks changes {label}, but Python code that uses weights, gradients or "
                "state runs only while it is traced; keep tensors in optimizer.state[p] and counts in the group, and "
                "leave other Python work to a hook that uses no tensor of the step"
            )
        if is_read:
            raise Untraceable(
                f"{place}: step() carries {label} to the next step, but its Python code runs only while it is traced; "
                "keep tensors in optimizer.state[p], and numbers there, in the group or on the optimizer"
            )
        self._unwritten[label] = None

    def _trace(self, paths: Paths, rules: Sequence[Rule], dropped: Sequence[Setting]) -> Trace:
        study, watch = self._study, self._watch
        by_members: dict[tuple[str, ...], list[Rule]] = {}
        for rule in rules:
            by_members.setdefault(tuple(owner.name for owner in rule.members), []).append(rule)
        needed = nodes.in_order(result for rule in rules for result in rule.results())
        if any(path.hook_calls != paths.successes[0].hook_calls for path in paths.successes):
            raise Untraceable(
                f"{self._name}: whether its step hooks run depends on a branch; register them on it alone"
            )
        if watch is not None:
            for setting in (each for each in study.counters if not each.holder.is_group):
                watch.ignore(setting.holder.optimizer, [setting.key])
            for tensor, _ in study.constants.values():
                watch.note_used(tensor)
        unwritten = [*self._unwritten, *(setting.holder.describe(setting.key) for setting in dropped)]
        layouts = {owner.name: self._layout(paths, owner) for owner in study.tensors}
        transitions = {owner.name: _transitions(paths, owner) for owner in study.tensors}
        aligned, firsts = self._aligned(needed), study.representatives or {name: name for name in layouts}
        by_members.update({(name,): by_members[first,] for name, first in firsts.items() if (first,) in by_members})
        return Trace(
            subject=study.subject,
            rules=by_members,
            layouts={name: layouts[first] for name, first in firsts.items()},
            aligned={name: aligned[first] for name, first in firsts.items() if first in aligned},
            transitions={name: transitions[first] for name, first in firsts.items()},
            used=frozenset(node.detail[2] for node in needed if node.op == "get" and node.detail[0] == "setting"),
            counters=[counter for setting, counter in study.counters.items() if setting not in dropped],
            assigned=frozenset(study.counters),
            fixed={node: value for node, (value, _) in study.fixed.items()},
            watch=watch,
            guards=None if watch is None else watch.guards(),
            hook_calls=paths.successes[0].hook_calls,
            omissions=[*(f"write {label}" for label in unwritten), *["print"] * study.prints],
        )

    def _layout(self, paths: Paths, owner: Owner) -> Layout:
        structures = paths.structures[owner]
        stuck = frozenset(structures).difference(path.plan.structures[owner] for path in paths.successes)
        keys = frozenset().union(*(each.keys for each in structures))
        return Layout(tuple(structures), {k: f for k, f in self._study.forms[owner].items() if k in keys}, stuck)

    def _aligned(self, needed: Sequence[Node]) -> dict[str, int]:
        study, aligned = self._study, dict[str, int]()
        for node in (each for each in needed if each.op in ("sum", "amax", "amin") and each.detail[0] == (1,)):
            owner, shape = node.owner, node.args[0].shape
            if owner is None or len(shape) != 2 or shape[1] not in study.blocks.get(owner, ()):
                continue
            if math.prod(shape) == math.prod(study.weights[owner].shape):
                aligned[owner.name] = max(aligned.get(owner.name, 0), shape[1])
        return aligned


def _transitions(paths: Paths, owner: Owner) -> list[Transition]:
    shared = owner.lineage()[:-1]
    return [
        Transition([path.outcomes.get(each, {}) for each in shared], before, path.structures[owner])
        for path in paths.successes
        if (before := path.plan.structures[owner]).keys != path.structures[owner].keys
    ]


def _explained(name: str, failure: str) -> str:
    if "closure" in failure.lower():
        return (
            f"{name} needs a closure, to compute the loss again within a step, which a compiled step cannot ({failure})"
        )
    return f"{name} cannot take a step on dense gradients: {failure}"
