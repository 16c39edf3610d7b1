"""Tells, before each step, whether the Python state still is as a trace found it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._model.inventory import Inventory
from . import holders
from .checks import Checks
from .holders import MISSING, Holder, Place, is_same
from .leftovers import LaterLeftovers
from .numbers import Condition, evaluate
from .watch import Watch

# Scripts build these anew with the same meaning, so another one is compared by what it holds.
_COMPARED_BY_CONTENTS = (list, tuple, set, dict, OrderedDict, defaultdict, types.SimpleNamespace, torch.Tensor)


def _has_bytes(holder: Holder) -> bool:
    return isinstance(holder, holders.Opaque)


def _has_class_guard(holder: Holder) -> bool:
    """A trainer changes the class of the parameters itself."""
    return type(holder) is holders.Attributes and not isinstance(holder.target, torch.Tensor)


def _is_compared_by_contents(value: object) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) and not isinstance(value, torch.nn.Module)
    return type(value) in _COMPARED_BY_CONTENTS or is_record or holders.is_numpy(value, "ndarray")


def _parts_of_function(value: Any) -> tuple[object, ...] | None:
    if type(value) is functools.partial and not vars(value):
        return value.func, value.args, tuple(value.keywords.items())
    if type(value) is types.FunctionType and not vars(value):
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, value.__globals__, value.__closure__, defaults
    return None


def _is_same_function(old: object, new: object) -> bool:
    """As those are that a lambda in a loop gives, or each switch of activation checkpointing in transformers."""
    parts = _parts_of_function(old)
    return parts is not None and is_same(parts, _parts_of_function(new))


@dataclasses.dataclass(frozen=True)
class Change:
    label: str
    # Whether it is one number in place of another, or new values in a tensor.
    is_numeric: bool = False


class Guards:
    """`variables` are the places whose values may change, by name, as long as the `conditions` on them hold."""

    def __init__(
        self,
        inventory: Inventory,
        watch: Watch,
        variables: Mapping[str, Place],
        conditions: Sequence[Condition],
        later: LaterLeftovers,
    ) -> None:
        self._later = later
        self._parameters = [entry.tensor for entry in inventory.parameters]
        self._hooks = self._gradient_hooks()
        self._variables, self._conditions = variables, conditions
        self._free = {place for place in variables.values() if watch.can_substitute(place[0])}
        self._names = watch.names.keys()
        self._holders_of, self._found_at = dict(watch.holders_of), dict(watch.found_at)
        # The trainer reads the modes itself.
        self._expected = {
            h: {key: h.get(key) for key in h.read if not (h.is_of_model and key == "training")} for h in watch.holders
        }
        self._keys = {holder: list(holder.contents()) for holder in watch.holders if self._has_key_guard(holder)}
        self._classes = {h: type(h.target) for h in watch.holders if _has_class_guard(h)}
        self._default_dtype = torch.get_default_dtype()
        self._bytes = [
            (holder, key, value)
            for holder, expected in self._expected.items()
            for key, value in expected.items()
            if _has_bytes(holder)
        ]
        self._checks = Checks()
        for holder in (holder for holder in self._expected if not _has_bytes(holder)):
            self._add_checks(holder)

    def values(self) -> dict[str, Any]:
        """What the variables now are."""
        return {
            name: holder.target if _has_bytes(holder) else holder.get(key)
            for name, (holder, key) in self._variables.items()
        }

    def changes(self) -> list[Change]:
        """What makes the trace stale. The list is empty if it still holds."""
        if torch.get_default_dtype() != self._default_dtype:
            return [Change("PyTorch's default dtype")]
        if self._gradient_hooks() != self._hooks:
            return [Change("the hooks of a parameter")]
        if labels := self._later.labels():
            return list(map(Change, labels))
        return self._compare() or list(self._variable_changes())

    def _byte_changes(self) -> list[Change]:
        return [
            Change(holder.label, isinstance(holder, holders.TensorValues) and key == "values")
            for holder, key, expected in self._bytes
            if holder.get(key) != expected
        ]

    def _gradient_hooks(self) -> list[object]:
        with torch._C.DisableTorchFunctionSubclass():
            return [list((parameter._backward_hooks or {}).values()) for parameter in self._parameters]

    def _variable_changes(self) -> Iterator[Change]:
        values = self.values()
        for name, (holder, key) in self._variables.items():
            if not _has_bytes(holder) and type(values[name]) is not type(self._expected[holder][key]):
                yield Change(name)
                return
        for condition in self._conditions:
            with contextlib.suppress(ArithmeticError, ValueError):
                if is_same(evaluate(condition.expression, values), condition.outcome):
                    continue
            yield Change(f"a number that {condition.origin} needs as it is")

    @staticmethod
    def _has_key_guard(holder: Holder) -> bool:
        """A new attribute may hide one of the class, or be one that the step found absent."""
        is_open = isinstance(holder, holders.Namespace) and holder.live_keys() is not None
        return is_open or (holder.is_read_whole and not _has_bytes(holder))

    def _add_checks(self, holder: Holder) -> None:
        add = functools.partial(self._checks.add, holder)
        for key in (key for key in self._expected[holder] if (holder, key) not in self._free):
            function, target, argument = holder.access(key)
            if function is dict.get:
                add(dict.get, target, argument, MISSING)
            else:
                add(operator.call, function, target, argument)
        if holder in self._classes:
            add(type, holder.target)
        if holder in self._keys and (keys := holder.live_keys()) is not None:
            add(len, keys)
            # The elements of a list are compared one by one, and a new attribute is always the last.
            if keys and not isinstance(keys, Sequence):
                add(list if holder.is_read_whole else reversed, keys)

    def _compare(self) -> list[Change]:
        """Looks closer at what is not identical. If nothing differs, the present objects become the expected ones."""
        stale = self._checks.failing()
        if not stale:
            return self._byte_changes()
        targets = {holder: holder.target for holder in self._expected}
        replaced: list[tuple[Holder, Any, Any, Any]] = []
        found: list[Change] = []
        # A holder comes after the one in which it was found, and so sees its new target.
        for holder in self._expected:
            if holder in stale or holder.target is not targets[holder]:
                stale.add(holder)
                found += self._changes_in(holder, replaced)
        if found := found + self._byte_changes():
            for holder in stale:
                holder.target = targets[holder]
            return found
        for holder, key, old, new in replaced:
            self._expected[holder][key] = new
            if any(each.target is new for each in self._holders_of.get(id(old), ())):
                self._holders_of[id(new)] = self._holders_of.pop(id(old))
                self._found_at[id(new)] = self._found_at.pop(id(old))
        self._checks.remove(stale)
        for holder in (holder for holder in stale if not _has_bytes(holder)):
            self._add_checks(holder)
        return []

    def _changes_in(self, holder: Holder, replaced: list[tuple[Holder, Any, Any, Any]]) -> Iterator[Change]:
        if _has_bytes(holder):
            return
        if self._classes.get(holder, type(holder.target)) is not type(holder.target):
            yield Change(f"the class of {holder.label or 'the model'}")
        if holder in self._keys:
            yield from (Change(holder.label_of(key)) for key in self._new_keys(holder))
        for key, old in self._expected[holder].items():
            new = holder.get(key)
            if new is old or (holder, key) in self._free:
                continue
            if self._retarget(old, new) or is_same(old, new) or _is_same_function(old, new):
                replaced.append((holder, key, old, new))
            else:
                yield Change(holder.label_of(key), holders.is_number(old) and holders.is_number(new))

    def _new_keys(self, holder: Holder) -> Collection[Any]:
        before, now = self._keys[holder], list(holder.contents())
        if before == now:
            return ()
        moved = set(before) ^ set(now)
        if holder.is_read_whole:
            return moved or now[:1]
        return [key for key in moved if key in self._names and key not in holder.ignored]

    def _retarget(self, old: object, new: object) -> bool:
        """Points the holders of `old` at `new`, unless the step may know `old` by another name too."""
        is_alone = len(self._found_at.get(id(old), ())) == 1 and id(new) not in self._holders_of
        if type(old) is not type(new) or not is_alone or not _is_compared_by_contents(old):
            return False
        for holder in self._holders_of[id(old)]:
            holder.target = new
        return True
