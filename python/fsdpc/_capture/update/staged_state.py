"""Puts stand-ins in place of `optimizer.state` for one run, and finds what the step has made of them."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch

from . import nodes, operators, scalars
from .elementwise import node_of
from .family import Family
from .layout import Form, LayoutError, Structure, flat_key, flatten
from .nodes import Node, Owner, cast
from .study import Study, Untraceable
from .tensors import Cell, StandIn, holding


class Context(operators.Context, Protocol):
    def note_place(self, owner: Owner | None) -> None:
        """The step is working on this parameter."""


@dataclass(frozen=True)
class Initial:
    """A tensor that a parameter's state starts with: one number throughout, or else a copy of the weights."""

    form: Form
    fill: float | None


def stand_in_for(leaf: Node, form: Form, judge: scalars.Judge) -> Any:
    if form.kind is bool:
        return judge.decide(nodes.pointwise("ne", cast(leaf, torch.float64), nodes.const(0)))
    if form.is_number:
        return scalars.Scalar(cast(leaf, torch.float64), form.kind, judge)
    return holding(nodes.expanded(cast(leaf, form.dtype), form.shape))


class _ParameterState(dict[Any, Any]):
    """Absent state holds zeros. So a step that starts a key at zero can read it instead, and needs no branch."""

    def __init__(self, staged: StagedState, owner: Owner, items: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self._staged, self._owner = staged, owner

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value if key in self else self._staged.adopted(self._owner, key, value))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **more: Any) -> None:
        for key, value in dict(*others, **more).items():
            self[key] = value


class _Store(collections.defaultdict[Any, Any]):
    def __init__(self, staged: StagedState, family: Family) -> None:
        super().__init__(dict)
        self._staged, self._family = staged, family

    def __getitem__(self, parameter: Any) -> Any:
        owner = self._staged.owner_of(parameter, self._family)
        return self.setdefault(parameter, None if parameter in self else _ParameterState(self._staged, owner, {}))

    def __setitem__(self, parameter: Any, state: Any) -> None:
        owner = self._staged.owner_of(parameter, self._family)
        if type(state) is dict:
            state.update({key: self._staged.adopted(owner, key, value) for key, value in state.items()})
        super().__setitem__(parameter, state)


class StagedState:
    def __init__(self, study: Study, structures: Mapping[Owner, Structure], context: Context) -> None:
        self._study, self._structures, self._context = study, structures, context
        self._stores = {family: [_Store(self, family) for _ in stores] for family, stores in study.stores.items()}
        # Each is an optimizer's attributes, the name of one, and the store that it is to hold.
        self._places = [
            (items, name, new)
            for family, stores in study.stores.items()
            for store, new in zip(stores, self._stores[family], strict=True)
            for items, name in store
        ]
        # The values that the step was given. A key that is absent may have been given as a zero, in a guessed form.
        self._given: dict[tuple[Owner, str], Node] = {}
        self._guessed: dict[tuple[Owner, str], Form] = {}
        self.zeros: set[Node] = set()

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        study = self._study
        for owner, tensor in study.tensors.items():
            structure, family = self._structures[owner], study.family_of[owner]
            initial = None if structure.keys else study.subject.initial.get(owner.name)
            if initial is not None:
                structure, values = initial
            if structure is not study.empty[family]:
                states = structure.filled(
                    lambda key: self._present(owner, key) if initial is None else self._initial(owner, key, values[key])  # noqa: B023
                )
                for store, state in zip(self._stores[family], states, strict=True):
                    store.update({tensor: _ParameterState(self, owner, state)} if state else {})
        places = [(items, name, items[name], new) for items, name, new in self._places]
        try:
            for items, name, _, new in places:
                items[name] = new
            yield
        finally:
            for items, name, old, _ in places:
                items[name] = old

    def _present(self, owner: Owner, key: str) -> Any:
        study = self._study
        if (owner, key) in study.pinned_values:
            value = study.pinned_values[owner, key]
            value = (
                value
                if study.forms[owner][key].is_number
                else holding(nodes.const(value, study.forms[owner][key].dtype))
            )
        else:
            value = stand_in_for(study.state(owner, key), study.forms[owner][key], self._context)
        self._given[owner, key] = node_of(value)
        return value

    def _initial(self, owner: Owner, key: str, value: Any) -> Any:
        if type(value) is Initial:
            dtype, shape = value.form.dtype, value.form.shape
            weights = self._study.weights[owner]
            value = holding(
                cast(weights, dtype) if value.fill is None else nodes.full(nodes.const(value.fill, dtype), shape)
            )
        return self._zero_as_leaf(owner, key, value)

    def owner_of(self, parameter: Any, family: Family) -> Owner:
        owner = self._study.parameters.get(id(parameter))
        if owner is None or self._study.family_of[owner] is not family:
            self._context.refuse(
                "step() keeps state under a key that is none of its parameters; keep a number in the group or in an "
                "attribute of the optimizer, and a tensor in the state of a parameter"
            )
        self._context.note_place(owner)
        return owner

    def adopted(self, owner: Owner, key: Any, value: Any) -> Any:
        """What a new key is to hold in place of `value`."""
        if type(value) is list:
            value[:] = [self._zero_as_leaf(owner, f"{flat_key(key)}.{at}", each) for at, each in enumerate(value)]
        return self._zero_as_leaf(owner, flat_key(key), value)

    def _zero_as_leaf(self, owner: Owner, key: str, value: Any) -> Any:
        study = self._study
        if type(value) not in (StandIn, int, float) or key in self._structures[owner].keys or key in study.pinned:
            return value
        is_whole = type(value) is not StandIn or (value.cell.node is node_of(value) and not value.cell.read_only)
        if not is_whole or nodes.constant_of(node_of(value)) != 0:
            return value
        own = Form.of(value)
        form = study.forms[owner].get(key) or self._guessed.setdefault((owner, key), study.expected(owner, key, own))
        if form.kind is bool or (form.is_number, form.shape) != (own.is_number, own.shape):
            return value
        if not form.is_number and form.dtype is not own.dtype:
            return value
        leaf = study.state(owner, key, form)
        self.zeros.add(leaf)
        if form.is_number:
            return stand_in_for(leaf, form, self._context)
        value.cell.node = cast(leaf, form.dtype)
        return value

    def collect(
        self,
        values: dict[Owner, dict[Node, Node]],
        structures: dict[Owner, Structure],
        weights: Mapping[Owner, StandIn],
    ) -> bool:
        """Adds what has changed, and each parameter's new structure. Returns whether a key has got another form."""
        study, has_learnt = self._study, False
        if any(items[name] is not new for items, name, new in self._places):
            self._context.refuse("step() replaces optimizer.state; change the state of each parameter in place")
        for family, stores in self._stores.items():
            for parameter in (key for store in stores for key in store):
                self.owner_of(parameter, family)
        users: dict[Cell, str] = {}
        for owner, tensor in weights.items():
            self._note_user(users, tensor, f"'{owner.name}'")
        for owner, parameter in study.tensors.items():
            try:
                structures[owner], found = flatten(
                    [store.get(parameter, {}) for store in self._stores[study.family_of[owner]]]
                )
            except (LayoutError, AttributeError) as error:
                self._refuse(
                    owner, f"{error}; it may be a dict of tensors, numbers, strings, and lists or dicts of those"
                )
            if lost := sorted(self._structures[owner].keys - structures[owner].keys):
                self._refuse(owner, f"step() deletes '{lost[0]}', which a program cannot; set it to zero instead")
            for key, value in found.items():
                if isinstance(value, torch.Tensor):
                    value = value if type(value) is StandIn else self._context.stand_in_for(value)
                    self._note_user(users, value, f"'{key}' of '{owner.name}'")
                has_learnt |= self._note_form(owner, key, Form.of(value))
                node, leaf = node_of(value), study.state(owner, key)
                if key in study.pinned:
                    self._pin(owner, key, node)
                else:
                    has_learnt |= self._note_flag(owner, key, value)
                if node is not self._given.get((owner, key)):
                    values[owner][leaf] = cast(
                        cast(node, study.forms[owner][key].dtype) if type(value) is StandIn else node, leaf.dtype
                    )
        return has_learnt

    def _refuse(self, owner: Owner, problem: str) -> NoReturn:
        self._context.refuse(f"in the state of '{owner.name}', {problem}")

    def _note_user(self, users: dict[Cell, str], tensor: StandIn, user: str) -> None:
        if not tensor.cell.read_only and users.setdefault(tensor.cell, user) != user:
            self._context.refuse(
                f"after step(), {users[tensor.cell]} and {user} share memory, which sharding would part; "
                "give each its own with .clone()"
            )

    def _note_form(self, owner: Owner, key: str, form: Form) -> bool:
        forms = self._study.forms[owner]
        known = forms.get(key)
        joined = (
            self._study.expected(owner, key, form) if known is None else form if known == form else form.joined(known)
        )
        if joined is None:
            assert known is not None
            self._refuse(
                owner, f"'{key}' has the shapes {list(known.shape)} and {list(form.shape)}; give it one for good"
            )
        forms[key] = joined
        return joined != (known or self._guessed.get((owner, key), joined))

    def _note_flag(self, owner: Owner, key: str, value: Any) -> bool:
        """Returns whether it is a truth value that turns out to change."""
        study, place = self._study, (owner, key)
        if type(value) is bool and place not in study.changing_flags:
            study.pinned_values.setdefault(place, value)
        if place not in study.pinned_values or study.pinned_values[place] is value:
            return False
        study.changing_flags.add(place)
        del study.pinned_values[place]
        return True

    def _pin(self, owner: Owner, key: str, node: Node) -> None:
        study, number = self._study, nodes.constant_of(node)
        form = study.forms[owner][key]
        value = None if number is None or form.shape else form.kind(number) if form.is_number else number
        if value is None or study.pinned_values.setdefault((owner, key), value) != value:
            raise Untraceable(study.pinned[key])
