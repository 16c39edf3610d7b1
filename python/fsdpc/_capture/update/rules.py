"""Turns the paths through a step into rules, for each parameter or for several that depend on each other."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import torch

from . import nodes
from .lines import spelled
from .merge import Conflict, Merger, any_of
from .nodes import GROUP_LEVEL, PARAMETER_LEVEL, ROOT, Node, Owner
from .paths import Paths
from .run import Path
from .settings import Setting
from .study import Restart, Study, Untraceable

Item = TypeVar("Item", bound=Hashable)

_MAX_QUOTED_FAILURES = 3


@dataclass
class Rule:
    """`values` are by the leaf that they replace, and `requirements` by their message."""

    members: list[Owner]
    values: dict[Node, Node]
    requirements: dict[str, Node] = field(default_factory=dict)
    condition: Node | None = None

    def results(self) -> list[Node]:
        return [*([self.condition] if self.condition else []), *self.values.values(), *self.requirements.values()]


@dataclass(eq=False)
class _Case:
    """A path, as one owner sees it."""

    outcomes: dict[Node, bool]
    values: Mapping[Node, Node]
    checks: Mapping[str, Node]
    path: Path


def _classes(items: Iterable[Item], links: Iterable[tuple[Item, Item]]) -> list[list[Item]]:
    """The connected components, in the order of the items."""
    parents = {item: item for item in items}

    def root(item: Item) -> Item:
        while parents[item] is not item:
            parents[item] = item = parents[parents[item]]
        return item

    for one, other in links:
        parents[root(other)] = root(one)
    found: dict[Item, list[Item]] = {}
    for item in parents:
        found.setdefault(root(item), []).append(item)
    return list(found.values())


def _on_host(outcomes: Mapping[Node, bool]) -> dict[Node, bool]:
    return {condition: outcome for condition, outcome in outcomes.items() if not condition.on_device}


def _heavy(values: Mapping[Node, Node]) -> list[Node]:
    """The calls on whole tensors that the values need."""
    needed = nodes.in_order(value for value in values.values() if value.is_heavy)
    return [each for each in needed if each.op == "call" and each.args and not each.detail.is_pointwise]


class RuleMaker:
    def __init__(self, study: Study, paths: Paths) -> None:
        self._study, self._paths, self._merger = study, paths, Merger()
        self._name = study.subject.name
        self._owners = [owner for owner in study.tensors if owner in study.with_gradient]
        self._cases = {owner: self._cases_of(owner) for owner in self._owners}
        # The counters that no program can keep, and that no result needs.
        self.dropped: list[Setting] = []

    def rules(self, is_one: bool = False) -> list[Rule]:
        """With `is_one`, all parameters are members of one rule."""
        whole = {owner: self._rule(owner, self._cases[owner]) for owner in self._owners}
        self._place_state(whole)
        links = [(self._owners[0], owner) for owner in self._owners] if is_one else []
        for owner, rule in whole.items():
            if any(each.reach not in (None, owner) for each in rule.results()):
                links.append((owner, owner))
        links = [*links, *self._dependences([whole[owner] for owner, other in links if owner is other])]
        rules = []
        for members in _classes(self._owners, links):
            rules += [self._joint([whole[each] for each in members])] if members[1:] else self._split(whole[members[0]])
        rules.append(self._of_settings(rules))
        return [rule for rule in rules if rule.values or rule.requirements]

    def _refuse(self, problem: str) -> NoReturn:
        raise Untraceable(f"{self._name}: {problem}")

    def _presence(self, owner: Owner, keys: Iterable[str]) -> dict[Node, bool]:
        return {nodes.leaf("presence", owner, key, torch.bool): key in keys for key in self._study.forms[owner]}

    def _cases_of(self, owner: Owner) -> list[_Case]:
        cases, lineage = dict[Hashable, _Case](), owner.lineage()
        for path in self._paths.successes:
            outcomes = self._presence(owner, path.plan.structures[owner].keys) if owner in path.plan.structures else {}
            checks: dict[str, Node] = {}
            for each in lineage:
                outcomes.update(path.outcomes.get(each, ()))
                for message, condition in path.checks.get(each, {}).items():
                    checks[message] = nodes.both(checks.get(message, condition), condition)
            values = path.values.get(owner, {})
            key = tuple(outcomes.items()), tuple(values.items())
            cases.setdefault(key, _Case(outcomes, values, checks, path))
        return list(cases.values())

    def _choose(self, cases: Sequence[_Case], value_in: Callable[[_Case], Node]) -> Node:
        return self._merger.choose([(case.outcomes, value_in(case)) for case in cases])

    def _rule(self, owner: Owner, cases: Sequence[_Case]) -> Rule:
        rule = Rule([owner], {}, self._coverage(owner))
        for leaf in dict.fromkeys(leaf for case in cases for leaf in case.values):
            try:
                rule.values[leaf] = self._choose(cases, lambda case: case.values.get(leaf, leaf))  # noqa: B023
            except Conflict:
                self._refuse_conflict(f"'{owner.name}'")
        for message in dict.fromkeys(message for case in cases for message in case.checks):
            # A check that only another parameter's branch, or data, leads to is left out.
            with contextlib.suppress(Conflict):
                condition = self._choose(cases, lambda case: case.checks.get(message) or nodes.truth(True))  # noqa: B023
                rule.requirements.update({} if condition.on_device else {message: condition})
        return rule

    def _refuse_conflict(self, what: str) -> NoReturn:
        keys = (key for path in self._paths.successes for key in path.taken if key[0].file and key[1] >= GROUP_LEVEL)
        lines = ", ".join(dict.fromkeys(str(key[0]) for key in sorted(keys, key=lambda key: -key[1])))
        self._refuse(
            f"what step() does to {what} depends on a branch that it takes for another parameter or group"
            f"{f' (it branches at {lines})' if lines else ''}, or on whether another has state yet; combine the "
            "parameters' values into one tensor first, as a global norm does, and branch on that"
        )

    def _coverage(self, owner: Owner) -> dict[str, Node]:
        """Requires that the step is on a path that has been traced to its end."""
        study, requirements = self._study, {}
        known = any_of([self._presence(owner, each.keys) for each in self._paths.structures[owner]])
        requirements[f"the state of a parameter has other keys than {self._name} can give it"] = known
        cubes = [{c: o for c, o in case.outcomes.items() if c not in case.path.implied} for case in self._cases[owner]]
        covered = any_of(cubes)
        if covered is not known:
            failures = list(dict.fromkeys(path.failure for path in self._paths.failures))[:_MAX_QUOTED_FAILURES]
            message = "; or ".join(failures) or f"{self._name}.step() takes a path that could not be traced"
            if covered.on_device:
                raise Untraceable(
                    f"{message}. That depends on data, which a compiled update cannot stop for; leave the check out, "
                    "and pass skip_nonfinite=True or max_grad_norm= if it is about the gradient"
                )
            requirements[message] = covered
        for key in study.forms[owner]:
            if (owner, key) in study.pinned_values:
                is_same = nodes.pointwise("eq", study.state(owner, key), nodes.const(study.pinned_values[owner, key]))
                is_absent = nodes.negated(nodes.leaf("presence", owner, key, torch.bool))
                requirements[f"'{key}' in the state of a parameter is not what step() gives it"] = nodes.either(
                    is_absent, is_same
                )
        return {message: each for message, each in requirements.items() if nodes.constant_of(each) != 1}

    def _place_state(self, whole: Mapping[Owner, Rule]) -> None:
        """A number moves to the device if a branch on data decides it."""
        forms = self._study.forms
        moved = [
            leaf for rule in whole.values() for leaf, new in rule.values.items() if new.on_device and not leaf.on_device
        ]
        for _, owner, key, _ in (leaf.detail for leaf in moved):
            forms[owner][key] = dataclasses.replace(forms[owner][key], on_device=True)
        if moved:
            raise Restart

    def _dependences(self, rules: Sequence[Rule]) -> Iterable[tuple[Owner, Owner]]:
        """Links each rule's parameter to those that it reads. A shared value is visited once."""
        first_user: dict[Node, Owner] = {}
        for rule in rules:
            owner, pending = rule.members[0], rule.results()
            while pending:
                node = pending.pop()
                if node.reach is None:
                    continue
                if node.reach.level == PARAMETER_LEVEL:
                    if node.reach not in self._study.with_gradient:
                        self._refuse(
                            f"the update of '{owner.name}' depends on '{node.reach.name}', which has no gradient; "
                            "skip parameters whose .grad is None, or leave that one out of the optimizer"
                        )
                    yield owner, node.reach
                elif node in first_user:
                    yield owner, first_user[node]
                else:
                    first_user[node] = owner
                    pending += node.args

    def _check_presence(self, rule: Rule, cases: Sequence[_Case]) -> Rule:
        """A rule that sets state makes it present, whatever path it takes."""
        for kind, owner, key, _ in (leaf.detail for leaf in rule.values):
            if kind == "state" and any(key not in case.path.structures[owner].keys for case in cases):
                self._refuse(
                    f"whether step() creates '{key}' of '{owner.name}' depends on data, or on a branch that parameters "
                    "with a common value such as a global norm take apart; create it in the first step"
                )
        return rule

    def _joint(self, parts: Sequence[Rule]) -> Rule:
        rule = Rule([part.members[0] for part in parts], {})
        for part in parts:
            rule.values.update(self._check_presence(part, self._cases[part.members[0]]).values)
            for message, condition in part.requirements.items():
                rule.requirements[message] = nodes.both(rule.requirements.get(message, condition), condition)
        return rule

    def _work_of(self, owner: Owner, case: _Case) -> Hashable:
        """Paths that differ in this get rules of their own."""
        written = frozenset(leaf for leaf in case.values if leaf.shape)
        numbers = frozenset(key for key in case.path.structures[owner].keys if not self._study.forms[owner][key].shape)
        return (
            written,
            numbers,
            frozenset(collections.Counter(each.detail.name for each in _heavy(case.values)).items()),
        )

    def _split(self, whole: Rule) -> list[Rule]:
        [owner] = whole.members
        cases = self._cases[owner]
        work = {case: self._work_of(owner, case) for case in cases}
        rules = self._split_by(whole, work)
        maximum = max(len(_heavy(case.values)) for case in cases) if cases else 0
        if any(len(_heavy(rule.values)) > maximum for rule in rules):
            # Merging has kept the heavy work of several paths.
            return self._split_by(whole, {case: (work[case], *_heavy(case.values)) for case in cases})
        return rules

    def _split_by(self, whole: Rule, work: Mapping[_Case, Hashable]) -> list[Rule]:
        [owner], cases = whole.members, list(work)
        if len(set(work.values())) <= 1:
            return [self._check_presence(whole, cases)]
        outcomes = {case: _on_host(case.outcomes) for case in cases}
        # Only the host can choose among rules.
        links = [
            (one, other)
            for at, one in enumerate(cases)
            for other in cases[:at]
            if work[one] == work[other] or all(outcomes[other].get(c, o) == o for c, o in outcomes[one].items())
        ]
        rules = []
        for chosen in _classes(cases, links):
            rule = self._check_presence(self._rule(owner, chosen), chosen)
            condition = self._merger.choose([(outcomes[case], nodes.truth(case in chosen)) for case in cases])
            rules.append(dataclasses.replace(rule, condition=None if condition.op == "const" else condition))
        return rules

    def _of_settings(self, others: Sequence[Rule]) -> Rule:
        """The rule without members: it assigns the counters, and requires the settings that the trace has fixed."""
        study, rule = self._study, Rule([], {})
        impossible: list[Node] = []
        for owner in (ROOT, *study.groups.values()):
            cases = self._cases_of(owner)
            for leaf in dict.fromkeys(leaf for case in cases for leaf in case.values):
                with contextlib.suppress(Conflict):
                    rule.values[leaf] = self._choose(cases, lambda case: case.values.get(leaf, leaf))  # noqa: B023
                if leaf not in rule.values or rule.values[leaf].on_device or rule.values[leaf].reach is not None:
                    impossible.append(leaf)
        lost = {(leaf.detail[2].holder, leaf.detail[2].key) for leaf in impossible}
        rule.values = {k: v for k, v in rule.values.items() if (k.detail[2].holder, k.detail[2].key) not in lost}
        used = nodes.leaves_of(result for each in (*others, rule) for result in each.results()) if lost else []
        for kind, _, setting, _ in (leaf.detail for leaf in used):
            if kind == "setting" and (setting.holder, setting.key) in lost:
                self._refuse(
                    f"step() gives {setting.holder.describe(setting.key)} a value that depends on parameters or on "
                    "another group, and reads it in the next step; keep it in optimizer.state[p] of the first parameter"
                )
        self.dropped = [setting for setting in study.counters if (setting.holder, setting.key) in lost]
        for node, (value, origin) in study.fixed.items():
            names = " and ".join(dict.fromkeys(leaf.detail[2].name for leaf in nodes.leaves_of([node])))
            message = f"{spelled(origin)}: the program was made for another value of {names}; export it again"
            holds = nodes.pointwise("eq", nodes.cast(node, torch.float64), nodes.const(value))
            rule.requirements[message] = nodes.both(rule.requirements.get(message, holds), holds)
        return rule
