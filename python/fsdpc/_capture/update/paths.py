"""Traces every way through a step: from each structure that state can have, and with each outcome of each branch.

All parameters take their branches in lock-step, so the number of runs does not grow with the model.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from .layout import Structure
from .nodes import GROUP_LEVEL, PARAMETER_LEVEL, Owner
from .run import Key, Path, Plan, classes_of, is_in_other_half
from .study import Study, Untraceable

MAX_PATHS = 128
_MAX_STRUCTURES = 12


@dataclass
class Paths:
    """`structures` has each parameter's in the order in which they were found."""

    structures: dict[Owner, list[Structure]]
    successes: list[Path] = field(default_factory=list)
    failures: list[Path] = field(default_factory=list)


class Explorer:
    def __init__(self, study: Study, trace: Callable[[Plan], Path]) -> None:
        self._study, self._trace = study, trace
        self._paths = Paths({owner: [study.empty[study.family_of[owner]]] for owner in study.tensors})
        self._explored = dict.fromkeys(study.tensors, 0)
        self._unavoided: list[Path] = []
        self._shapes, self._cost = {leaf.shape for leaf in study.weights.values()}, 0.0
        self._place = study.subject.place

    def explore(self) -> Paths:
        study = self._study
        for owner in study.tensors.keys() - study.with_gradient:
            self._add_earlier(owner)
        self._exhaust()
        # State that is there already comes last, since it rarely adds anything and must not change the order.
        for owner in study.with_gradient:
            self._add_earlier(owner)
        self._exhaust()
        self._mix()
        return self._paths

    def _add_earlier(self, owner: Owner) -> None:
        earlier, known = self._study.subject.earlier.get(owner.name), self._paths.structures[owner]
        for structure in earlier.structures if earlier else ():
            if earlier and all((structure.keys, structure.constants) != (each.keys, each.constants) for each in known):
                known.append(structure)
                for key in sorted(structure.keys):
                    self._study.forms[owner].setdefault(key, earlier.forms[key])

    def _exhaust(self) -> None:
        structures = self._paths.structures
        while True:
            if any(self._explored[owner] < len(known) for owner, known in structures.items()):
                self._explored = {o: min(self._explored[o] + 1, len(known)) for o, known in structures.items()}
                self._search(Plan({owner: known[self._explored[owner] - 1] for owner, known in structures.items()}))
            elif self._unavoided and self._paths.successes:
                self._avoid(self._unavoided.pop(0))
            else:
                return

    def _search(self, first: Plan) -> None:
        paths, pending = self._paths, [first]
        while pending:
            plan = pending.pop()
            path = self._trace(plan)
            (paths.failures if path.failure else paths.successes).append(path)
            self._unavoided += [path] * bool(path.failure)
            keys = list(path.taken)
            # Detours repeat paths, once for each shape at most.
            self._cost += 1 / len(self._shapes) if plan.avoided else 1
            if self._cost > MAX_PATHS:
                lines = ", ".join(dict.fromkeys(str(key[0]) for key in keys if key[0].file))
                raise Untraceable(
                    f"{self._place}: step() has more than {MAX_PATHS} ways through its branches at {lines}; "
                    "choose among values with torch.where, min or max"
                )
            for at, key in enumerate(keys):
                if key not in plan.decisions:
                    decisions = {**plan.decisions, **{each: path.taken[each] for each in keys[:at]}, key: False}
                    pending.append(dataclasses.replace(plan, decisions=decisions))
            for owner, structure in path.structures.items():
                self._add(owner, structure)

    def _add(self, owner: Owner, structure: Structure) -> None:
        known = self._paths.structures[owner]
        if structure not in known:
            known.append(structure)
        if len(known) > _MAX_STRUCTURES:
            keys = sorted(structure.keys - known[-2].keys) or ["a string"]
            raise Untraceable(
                f"{self._place}: step() keeps adding to the state of '{owner.name}', as with '{keys[0]}'; "
                "keep a history in a tensor of fixed size"
            )

    def _avoid(self, failed: Path) -> None:
        """An error at one parameter has hidden what those of other groups or shapes do on that path."""
        study, plan, detour = self._study, failed.plan, self._paths.successes[0]
        classes = (
            [each for each in classes_of(study, failed.culprit) if each not in plan.avoided] if failed.culprit else []
        )
        avoided = plan.avoided.union(classes[:1])
        is_avoided = {owner: not avoided.isdisjoint(classes_of(study, owner)) for owner in study.tensors}
        if classes and not all(classes_of(study, owner)[-1] in avoided for owner in study.tensors):
            structures = {o: (detour.plan if is_avoided[o] else plan).structures[o] for o in study.tensors}
            self._search(Plan(structures, {**plan.decisions, **failed.taken}, None, avoided, detour.taken))

    def _mix(self) -> None:
        """Adds paths on which half of the owners go another way. Merging fails if that changes the other half."""
        study, plain = self._study, [path for path in self._paths.successes if not path.plan.avoided]
        levels = [PARAMETER_LEVEL] * (len(study.tensors) > 1) + [GROUP_LEVEL] * (len(study.groups) > 1)
        mixed: set[Key] = set()
        for path in reversed(plain) if levels else ():
            keys = [key for key in path.taken if key[1] in levels and key not in mixed]
            mixed.update(keys)
            structures = path.plan.structures
            if path is plain[-1]:
                structures = {o: (plain[0] if is_in_other_half(o) else path).plan.structures[o] for o in structures}
            elif not keys:
                continue
            if not self._try(Plan(structures, path.taken, frozenset(keys))) and keys:
                self._try(Plan(structures, path.taken, frozenset()))
                for key in keys:
                    self._try(Plan(path.plan.structures, path.taken, frozenset([key])))

    def _try(self, plan: Plan) -> bool:
        path = self._trace(plan)
        self._paths.successes += [path] * (not path.failure)
        return not path.failure
