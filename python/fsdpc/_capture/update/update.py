"""The traces of all optimizers, as they are now, and the part of a program that they make up."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence

from ..._model.inventory import Inventory
from ...errors import CaptureError
from ..syntax import symbol
from . import nodes
from .hooks import Hooks
from .layout import Layout, Structure
from .rules import Rule
from .settings import IMPLEMENTATION_OPTIONS, Counter, Setting, Settings, algorithm_of, check_group, is_numeric
from .study import Entangled, Subject
from .trace import AlwaysFails, Trace, present_value, trace
from .writer import RuleWriter, state_line

_NOT_DECLARED = (*IMPLEMENTATION_OPTIONS, "differentiable")


class Update:
    """It is traced as if every parameter of floating point had a gradient. `subject` has all the optimizers."""

    def __init__(self, subject: Subject, hooks: Hooks) -> None:
        self._inventory: Inventory = subject.inventory
        self._hooks = hooks
        self.subject, self.families = subject, subject.families
        try:
            self.traces = [trace(dataclasses.replace(subject, families=[each]), hooks) for each in self.families]
        except Entangled:
            self.traces = [trace(subject, hooks)]
        # Those for fewer gradients, by the number of the full one and the parameters that have a gradient.
        self._partial: dict[tuple[int, frozenset[str]], Trace] = {}
        self.layouts: dict[str, Layout] = {k: v for each in self.traces for k, v in each.layouts.items()}
        self.aligned = {name: size for each in self.traces for name, size in each.aligned.items()}
        self.counters: list[Counter] = [counter for each in self.traces for counter in each.counters]
        self.assigned = frozenset(setting for each in self.traces for setting in each.assigned)
        self._used = frozenset(setting for each in self.traces for setting in each.used)
        holders = (holder for family in self.families for holder in family.groups + family.attributes)
        self.declared = [s for holder in holders for s, value in holder.all_settings() if self._is_declared(s, value)]

    def _is_declared(self, setting: Setting, value: object) -> bool:
        if setting in self.assigned or setting.key in _NOT_DECLARED:
            return False
        is_option = not setting.holder.prefix and setting.key in getattr(setting.holder.optimizer, "defaults", ())
        return setting in self._used or (is_option and (is_numeric(value) or type(value) in (bool, str)))

    def changes(self) -> list[str]:
        return [label for each in (*self.traces, *self._partial.values()) for label in each.changes()]

    def settings(self, is_blank: bool = False) -> list[Settings]:
        """Each group's. If `is_blank`, all inputs are 0, so that a program's text does not depend on them."""
        groups: list[Settings] = []
        for holder in (holder for family in self.families for holder in family.groups):
            check_group(holder.optimizer, holder.group, holder.items)
            groups.append({"algorithm": algorithm_of(holder.optimizer, holder.items)})
        for setting in self.declared:
            value = setting.get()
            is_option = type(value) in (bool, str)
            groups[setting.holder.group][setting.name] = value if is_option else 0.0 if is_blank else float(value)
        for counter in self.counters:
            numbers = counter.numbers()
            groups[counter.setting.holder.group].update(dict.fromkeys(numbers, 0.0) if is_blank else numbers)
        return groups

    def next_structure(self, name: str) -> Structure:
        """The fullest that the parameter's state gets from none, under the present settings."""

        def value_of(leaf: nodes.Node) -> float | None:
            return None if leaf.detail[2] in self.assigned else present_value(leaf)

        layout = self.layouts[name]
        steps = [
            step
            for each in self.traces
            for step in each.transitions.get(name, ())
            if all(nodes.evaluate(c, value_of) in (None, o) for part in step.outcomes for c, o in part.items())
        ]
        # An optimizer that cannot start from none has made the state in its constructor.
        reached = list(layout.structures[:1] if layout.starts_empty() else layout.structures)
        for structure in reached:
            reached += dict.fromkeys(
                step.after for step in steps if step.before == structure and step.after not in reached
            )
        return max(reached, key=lambda each: len(each.keys))

    @functools.cached_property
    def all_lines(self) -> list[str]:
        return self._text(pair for each in self.traces for pair in each.rules.items())

    def lines(self, with_gradient: Collection[str]) -> list[str]:
        """For a program in which just these parameters get a gradient."""
        partial = [self._with_gradients(number, with_gradient) for number in range(len(self.traces))]
        if all(one is other for one, other in zip(partial, self.traces, strict=True)):
            return self.all_lines
        rules: list[tuple[tuple[str, ...], Sequence[Rule]]] = []
        for full, own in zip(self.traces, partial, strict=True):
            rules += own.rules.items()
            # The compiler drops the others' rules, but lays their state out by them.
            idle = (members for members in full.rules if len(members) == 1 and members[0] not in with_gradient)
            rules += [(members, full.rules[members]) for members in idle if own is not full]
        return self._text(rules)

    def _with_gradients(self, number: int, names: Collection[str], is_one_rule: bool = False) -> Trace:
        full = self.traces[number]
        own = frozenset(name for name in full.layouts if name in full.subject.with_gradient)
        # PyTorch's optimizers treat each parameter by itself.
        if full.guards is None or (own <= set(names) and not is_one_rule):
            return full
        key = number, own.intersection(names)
        if key not in self._partial or is_one_rule:
            subject = dataclasses.replace(
                full.subject, with_gradient=key[1], earlier=full.layouts, counters=full.counters
            )
            found = trace(subject, self._hooks, is_one_rule)
            is_alike = all(
                layout.forms == full.layouts[name].forms for name, layout in found.layouts.items() if layout.forms
            )
            if not (is_alike and found.used <= self._used and found.assigned <= self.assigned):
                raise CaptureError(
                    f"{full.subject.name} keeps other state, or uses other settings, "
                    "when some parameters have no gradient; leave those out of the optimizer"
                )
            self._partial[key] = found
        return self._partial[key]

    def lines_for_export(self, trained: Collection[str], excluded: Collection[str]) -> tuple[list[str], set[str]]:
        """A schedule may freeze any parameter. Also yields those that it must not unfreeze, `excluded` among them.

        Where it matters to the others whether a parameter has a gradient, all that are `trained` become members of
        one rule, of which the compiler freezes none or all.
        """
        rules: list[tuple[tuple[str, ...], Sequence[Rule]]] = []
        left_out = set(excluded)
        for number, full in enumerate(self.traces):
            names = list(full.layouts)
            is_apart = all(len(members) <= 1 for members in full.rules)
            if not (is_apart and all(self._agrees(number, each) for each in (trained, names[1::2], ()))):
                full = self._with_gradients(number, trained, is_one_rule=True)
                left_out.update(name for name in names if name not in trained)
            rules += [(members, own) for members, own in full.rules.items() if left_out.isdisjoint(members)]
        return self._text(rules, left_out), left_out

    def _agrees(self, number: int, names: Collection[str]) -> bool:
        full = self.traces[number]
        try:
            own = self._with_gradients(number, names)
        except CaptureError as error:
            # Where the step would fail in PyTorch, anything will do.
            return isinstance(error, AlwaysFails)
        compared = {(), *own.rules, *((name,) for name in names if name in full.layouts)}
        return own is full or all(own.effects(members) == full.effects(members) for members in compared)

    def _text(
        self, rules: Iterable[tuple[tuple[str, ...], Sequence[Rule]]], left_out: Collection[str] = ()
    ) -> list[str]:
        names = [entry.name for entry in self._inventory.parameters if entry.name not in left_out]
        lines = [state_line(n, *each) for n in names if n in self.layouts for each in self.layouts[n].forms.items()]
        applications: dict[tuple[str, ...], list[str]] = {}
        buffers: dict[str, None] = {}
        writers: dict[int, RuleWriter] = {}
        for members, own in rules:
            for rule in own:
                writer = writers[id(rule)] = writers.get(id(rule)) or RuleWriter(rule)
                applications.setdefault(tuple(writer.lines), []).append(f"[{', '.join(map(symbol, members))}]")
                buffers.update(dict.fromkeys(writer.buffers))
        lines += buffers
        for body, members_texts in applications.items():
            lines += [f"fsdp.rule for [{', '.join(members_texts)}] {{", *(f"  {line}" for line in body), "}"]
        return lines
