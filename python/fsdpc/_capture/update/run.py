"""One call of `step()` on stand-ins, along one way through its branches."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import CaptureError
from ..graph import Origin
from . import nodes, scalars
from .hooks import Hook, HookCall, Hooks
from .layout import Structure
from .lines import call_traced, is_in_try, is_tracing, line_of, running_line, spelled
from .modes import Functions
from .nodes import GROUP_LEVEL, PARAMETER_LEVEL, ROOT, SEVERAL, Node, Owner
from .rows import sparse_adam_on_rows, take_marks
from .staged_settings import StagedSettings
from .staged_state import StagedState
from .study import Entangled, Restart, Study, Untraceable
from .tensors import StandIn, holding, read
from .watch import StepWatch, muted

# Branches with one key go the same way for all parameters or groups: a line, an owner's level, and a count.
Key = tuple[Origin, int, int]

_MAX_BRANCHES_AT_A_LINE = 24
_MAX_BLOCK = 4096


@dataclass(frozen=True)
class Plan:
    """A branch that is not in `decisions` is taken."""

    structures: Mapping[Owner, Structure]
    decisions: Mapping[Key, bool] = field(default_factory=dict)
    # Half of the owners decide these otherwise, which shows whether they affect each other.
    flipped: frozenset[Key] | None = None
    # The owners of these classes have failed under `decisions`, and follow `detour` instead.
    avoided: frozenset[object] = frozenset()
    detour: Mapping[Key, bool] = field(default_factory=dict)


@dataclass
class Path:
    """What a run did. Values are by the leaf that they replace."""

    plan: Plan
    taken: dict[Key, bool] = field(default_factory=dict)
    outcomes: dict[Owner, dict[Node, bool]] = field(default_factory=lambda: collections.defaultdict(dict))
    # The conditions that could go only one way, because the state that they read is absent and so zero.
    implied: set[Node] = field(default_factory=set)
    values: dict[Owner, dict[Node, Node]] = field(default_factory=lambda: collections.defaultdict(dict))
    # By the error that Python raises unless they hold.
    checks: dict[Owner, dict[str, Node]] = field(default_factory=lambda: collections.defaultdict(dict))
    structures: dict[Owner, Structure] = field(default_factory=dict)
    hook_calls: list[HookCall] = field(default_factory=list)
    # If the step raised: what, and the parameter that it was last at.
    failure: str = ""
    culprit: Owner | None = None


def is_in_other_half(owner: Owner) -> bool:
    """Unlike the parity of the number, this also parts owners at an even distance."""
    return owner.number.bit_count() % 2 == 1


def classes_of(study: Study, owner: Owner) -> list[object]:
    """Those of which all members probably fail if one does, the narrowest first."""
    if owner.level == PARAMETER_LEVEL and owner.parent is not None:
        return [(study.options[owner.parent], study.weights[owner].shape), *classes_of(study, owner.parent)]
    return [(study.options[owner],)] if owner.level == GROUP_LEVEL else []


class Run:
    def __init__(self, study: Study, plan: Plan) -> None:
        self._study, self._plan, self._path = study, plan, Path(plan)
        self.clock = 0
        self._decided: dict[Node, bool] = {}
        # What this run has taken as plain values. A branch on such settings can go only one way.
        self._fixed: dict[Node, float] = {}
        self._counts: collections.Counter[tuple[Origin, Owner]] = collections.Counter()
        self._stand_ins: dict[int, StandIn] = {}
        self._gradients: dict[Owner, StandIn | None] = {}
        self._state = StagedState(study, plan.structures, self)
        self._settings = StagedSettings(study, self)
        # The step's own `except` must not hide it.
        self._refusal: CaptureError | None = None

    def trace(self, hooks: Hooks, watch: StepWatch | None) -> Path:
        path, families = self._path, self._study.subject.families
        calls: list[tuple[tuple[Hook, Optimizer, bool], int]] = []
        with self._state.staging(), self._settings.staging():
            looked_up = self._take_marks()
            start = self.clock
            try:
                with (
                    hooks.diverting(families, lambda *call: calls.append((call, self.clock))),
                    sparse_adam_on_rows(looked_up),
                    self._tracing(watch),
                ):
                    for family in families:
                        call_traced(functools.partial(family.step))
            except CaptureError as error:
                self._refusal = self._refusal or error
            except Exception as error:
                path.failure = f"{spelled(line_of(error))}: step() raises {type(error).__name__}: {error}"
            if self._refusal is not None:
                raise self._refusal
            if not path.failure:
                path.hook_calls = [HookCall(*call, at == (start if call[2] else self.clock)) for call, at in calls]
                self._collect(path)
                self._check_zero_grad(watch)
        return path

    def _take_marks(self) -> dict[int, Tensor]:
        """By the ids of the sparse tables, which of their elements the step has looked up."""
        study, tables, masks = self._study, self._study.subject.inventory.tables, dict[int, Any]()
        for owner, weight in study.tensors.items():
            if owner.name in tables and owner in study.with_gradient:
                with self._tracing(None):
                    mask = call_traced(functools.partial(take_marks, weight, tables[owner.name]))
                masks.update({id(weight): mask} if tables[owner.name].is_sparse else {})
        return masks

    def _check_zero_grad(self, watch: StepWatch | None) -> None:
        """A program starts each step without gradients, so an optimizer's own `zero_grad()` must do just that."""
        study, after = self._study, Path(self._plan)
        for family in (each for each in study.subject.families if each.has_own_zero_grad()):
            try:
                with self._tracing(watch):
                    call_traced(functools.partial(family.optimizer.zero_grad))
                    owners = (owner for owner in study.with_gradient if study.family_of[owner] is family)
                    left = [self._gradients.get(owner, study.tensors[owner]) for owner in owners]
            except Exception:
                # A script cannot have called one that fails.
                if self._refusal is not None:
                    raise self._refusal from None
                continue
            self._collect(after)
            is_kept = any(type(g) is not StandIn or nodes.constant_of(read(g)) != 0 for g in left if g is not None)
            if is_kept or any(values != self._path.values.get(owner, {}) for owner, values in after.values.items()):
                code = getattr(family.optimizer.zero_grad, "__code__", None)
                raise Untraceable(
                    f"{f'{code.co_filename}:{code.co_firstlineno}' if code else study.subject.name}: zero_grad() "
                    f"{'keeps gradients' if is_kept else 'changes state or settings'}, but a compiled step never calls "
                    "it and starts without gradients; do that work in step(), and accumulate over a list of batches"
                )

    @contextlib.contextmanager
    def _tracing(self, watch: StepWatch | None) -> Iterator[None]:
        functions = Functions(self)
        with contextlib.ExitStack() as stack:
            stack.enter_context(scalars.without_branches_in_min_and_max())
            stack.enter_context(torch.autocast("cpu", enabled=False))
            if watch is not None:
                printed = stack.enter_context(muted())
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(watch.following())
            with functions.operators, functions:
                yield
            self._study.prints |= watch is not None and bool(printed.getvalue())

    def _collect(self, path: Path) -> None:
        study = self._study
        weights = {owner: self._stand_ins[key] for key, owner in study.parameters.items() if key in self._stand_ins}
        for owner, tensor in weights.items():
            old = study.weights[owner]
            if (tensor.window.shape, tensor.window.dtype) != (old.shape, old.dtype):
                self.refuse(f"step() gives '{owner.name}' another shape or dtype; a parameter must keep its own")
            if (new := read(tensor)) is not old:
                path.values[owner][old] = new
        has_learnt = self._state.collect(path.values, path.structures, weights)
        if self._settings.collect(path.values) or has_learnt:
            raise Restart
        for owner in study.tensors:
            if owner not in study.with_gradient and path.values.get(owner):
                self.refuse(
                    f"step() changes '{owner.name}' or its state, though it has no gradient; skip parameters whose "
                    ".grad is None, or leave this one out of the optimizer"
                )

    def refuse(self, problem: str) -> NoReturn:
        line = running_line() if is_tracing() else Origin()
        place = str(line) if line.file else self._study.subject.place
        self._refusal = self._refusal or Untraceable(f"{place}: {problem}")
        raise self._refusal

    def decide(self, condition: Node) -> bool:
        self.clock += 1
        if condition.op == "const":
            return bool(nodes.constant_of(condition))
        if condition in self._decided:
            return self._decided[condition]
        if self._fixed and (known := nodes.evaluate(condition, self._fixed.get)) is not None:
            return bool(known)
        study, owner = self._study, _unit_of(condition)
        known = None if condition.reach else nodes.evaluate(condition, self._settings.constants.get)
        if known is not None and any(
            study.is_specialised(each.detail[2].name) for each in nodes.leaves_of([condition])
        ):
            study.fixed.setdefault(condition, (known, running_line()))
            return self._decided.setdefault(condition, bool(known))
        zeros = self._state.zeros
        known = (
            nodes.evaluate(condition, lambda leaf: 0 if leaf in zeros else None) if zeros and condition.reach else None
        )
        if known is not None:
            self._path.implied.add(condition)
        outcome = self._decided[condition] = self._choose(owner) if known is None else bool(known)
        self._path.outcomes[owner][condition] = outcome
        return outcome

    def _choose(self, owner: Owner) -> bool:
        plan, line = self._plan, running_line()
        key = line, owner.level, self._counts[line, owner]
        self._counts[line, owner] += 1
        if key[2] >= _MAX_BRANCHES_AT_A_LINE and line.file:
            self.refuse(
                "step() loops here for as long as a condition holds, or branches on many different ones; "
                "give the loop a fixed length, and choose among values with torch.where"
            )
        self.note_place(owner)
        if plan.avoided and not plan.avoided.isdisjoint(classes_of(self._study, owner)):
            return plan.detour.get(key, True)
        outcome = self._path.taken.setdefault(key, plan.decisions.get(key, True))
        return outcome != (key in (plan.flipped or ()) and is_in_other_half(owner))

    def fix(self, number: Node) -> float:
        study = self._study
        if (value := nodes.evaluate(number, self._settings.constants.get)) is not None:
            if number.op != "const":
                study.fixed.setdefault(number, (value, running_line()))
                self._fixed[number] = value
            return value
        problem = (
            "step() needs as a plain Python value a number that changes from step to step, as it does for an index, "
            "a length, a key or a library's function; use it only in arithmetic, comparisons, math's functions and "
            "pointwise operators"
        )
        keys = {leaf.detail[2] for leaf in nodes.leaves_of([number]) if leaf.detail[0] == "state"}
        if number.on_device or keys <= study.pinned.keys():
            self.refuse(problem)
        study.pinned.update(dict.fromkeys(keys, f"{running_line()}: {problem}"))
        raise Restart

    def check(self, condition: Node, error: Exception) -> None:
        if nodes.constant_of(condition) != 1 and is_in_try():
            if not self.decide(condition):
                raise error
        elif not condition.on_device and nodes.constant_of(condition) != 1:
            checks, message = self._path.checks[_unit_of(condition)], f"{spelled(running_line())}: {error} in step()"
            checks[message] = nodes.both(checks.get(message, condition), condition)

    def note_place(self, owner: Owner | None) -> None:
        if owner is not None and owner.level == PARAMETER_LEVEL:
            self._path.culprit = owner

    def note_blocks(self, value: Node) -> None:
        owner, size = value.owner, value.shape[1]
        is_whole = owner in self._study.weights and math.prod(value.shape) == math.prod(
            self._study.weights[owner].shape
        )
        if owner is not None and is_whole and 1 < size <= _MAX_BLOCK and size.bit_count() == 1:
            self._study.blocks[owner].add(size)

    def is_parameter(self, tensor: Tensor) -> bool:
        return id(tensor) in self._study.entries

    def _owner_of(self, tensor: Tensor) -> Owner | None:
        """It is None for a tensor of the model that no optimizer has."""
        study = self._study
        owner = study.parameters.get(id(tensor))
        if owner is None and study.entries[id(tensor)].name in study.subject.optimized:
            raise Entangled
        self.note_place(owner)
        return owner

    def gradient_of(self, parameter: Tensor) -> StandIn | None:
        owner, entry = self._owner_of(parameter), self._study.entries[id(parameter)]
        if owner is None:
            if entry.is_trainable and not entry.frozen_model:
                self.refuse(f"step() uses the gradient of '{entry.name}', which no optimizer has; freeze it, or add it")
            return None
        if owner not in self._gradients:
            gradient = self._study.gradients.get(owner)
            with torch._C.DisableTorchFunction():
                self._gradients[owner] = None if gradient is None else holding(gradient)
        return self._gradients[owner]

    def set_gradient(self, parameter: Tensor, gradient: StandIn | None) -> None:
        if (owner := self._owner_of(parameter)) is not None:
            self._gradients[owner] = gradient

    def stand_in_for(self, tensor: Tensor) -> StandIn:
        study = self._study
        owner = self._owner_of(tensor) if self.is_parameter(tensor) else None
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self._outsider(tensor) if owner is None else holding(study.weights[owner])
        return self._stand_ins[id(tensor)]

    def _outsider(self, tensor: Tensor) -> StandIn:
        study = self._study
        if self.is_parameter(tensor):
            name = study.entries[id(tensor)].name
            self.refuse(f"step() uses '{name}', which is no parameter of an optimizer; add it to one, or use a copy")
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            if tensor.is_meta or tensor.layout != torch.strided or study.is_alias_of_model(tensor):
                self.refuse(
                    f"step() uses a tensor of shape {list(tensor.shape)} that is sparse, on meta, or an alias of a "
                    "parameter that was made outside it; use the parameters themselves, and optimizer.state[p]"
                )
            stand_in = holding(study.constant(tensor))
        stand_in.cell.read_only = f"a tensor of shape {list(stand_in.window.shape)} outside the optimizer's state"
        return stand_in


def _unit_of(condition: Node) -> Owner:
    return ROOT if condition.owner is None or condition.owner is SEVERAL else condition.owner
