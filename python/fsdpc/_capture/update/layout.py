"""How an optimizer arranges a parameter's state, and the flat keys under which a program declares it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..python_state.holders import is_plain
from . import nodes, scalars
from .nodes import Shape
from .tensors import StandIn, read

# The compiler keeps a float32 copy of 16-bit weights under this key.
MASTER = "master"
# Programs and checkpoints have other uses for these.
_RESERVED = (MASTER, "weights", "buffer", "blob")
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Form:
    """What a key holds: a tensor, or a Python number of that `kind`."""

    kind: type
    dtype: torch.dtype
    shape: Shape = ()
    on_device: bool = False

    @staticmethod
    def of(value: Any) -> Form:
        if type(value) is StandIn:
            return Form(torch.Tensor, value.window.dtype, value.window.shape, read(value).on_device)
        if isinstance(value, torch.Tensor):
            on_device = bool(value.shape) or value.dtype not in nodes.HOST_DTYPES
            return Form(torch.Tensor, value.dtype, tuple(value.shape), on_device)
        kind = scalars.kind_of(value)
        return Form(kind, _NUMBER_DTYPES[kind], (), type(value) is scalars.Scalar and value.node.on_device)

    @property
    def is_number(self) -> bool:
        return self.kind is not torch.Tensor

    def joined(self, other: Form) -> Form | None:
        """One that can hold both, if there is any."""
        if self.shape != other.shape:
            return None
        pair = [each for each in (self, other) if not each.is_number] or [self, other]
        dtype = torch.promote_types(pair[0].dtype, pair[-1].dtype)
        wider = next((each for each in pair if each.dtype is dtype), pair[0])
        return replace(wider, dtype=dtype, on_device=self.on_device or other.on_device)

    def value(self, number: float) -> Any:
        """The number as the optimizer would hold it."""
        return self.kind(number) if self.is_number else torch.full(self.shape, number, dtype=self.dtype, device="cpu")


@dataclass(frozen=True)
class _Slot:
    key: str


@dataclass(frozen=True)
class _Constant:
    value: Any


@dataclass(frozen=True)
class _Container:
    kind: type
    items: tuple[tuple[Any, _Slot | _Constant | _Container], ...]


@dataclass(frozen=True)
class Structure:
    """The containers of a parameter's state, in each dict that holds some: a wrapper may have its own."""

    stores: tuple[_Container, ...]
    keys: frozenset[str] = field(compare=False)
    # The strings and other constants but None, each with its flat key. A program does not store them.
    constants: frozenset[tuple[str, Any]] = field(compare=False)

    def filled(self, value_of: Callable[[str], Any]) -> list[dict[Any, Any]]:
        def fill(part: _Slot | _Constant | _Container) -> Any:
            if isinstance(part, _Container):
                items = {key: fill(inner) for key, inner in part.items}
                return items if part.kind is dict else part.kind(items.values())
            return value_of(part.key) if isinstance(part, _Slot) else part.value

        return [fill(store) for store in self.stores]


class LayoutError(ValueError):
    """State that no program can declare. The message is about one key."""


def flat_key(key: object) -> str:
    return f"{key}_" if key in _RESERVED else str(scalars.fixed(key))


def flatten(stores: Sequence[Mapping[Any, Any]]) -> tuple[Structure, dict[str, Any]]:
    """Also yields the tensors and numbers by their flat keys, such as "factors.0" for the first in a list."""
    values: dict[str, Any] = {}
    constants: dict[str, Any] = {}

    def items_of(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return [(scalars.fixed(key), value) for key, value in mapping.items()]

    def part_of(value: Any, key: str) -> _Slot | _Constant | _Container:
        if isinstance(value, torch.Tensor) or scalars.is_scalar(value):
            if key in values:
                raise LayoutError(f"'{key}' names two things")
            values[key] = value
            return _Slot(key)
        if isinstance(value, dict) and all(is_plain(at) for at, _ in items_of(value)):
            return _Container(dict, tuple((at, part_of(each, f"{key}.{at}")) for at, each in items_of(value)))
        if type(value) in (list, tuple):
            return _Container(type(value), tuple((at, part_of(each, f"{key}.{at}")) for at, each in enumerate(value)))
        if not (is_plain(value) or isinstance(value, enum.Enum)):
            raise LayoutError(f"'{key}' is a {type(value).__name__}")
        constants.update({} if value is None else {key: value})
        return _Constant(value)

    parts = (_Container(dict, tuple((k, part_of(v, flat_key(k))) for k, v in items_of(store))) for store in stores)
    return Structure(tuple(parts), frozenset(values), frozenset(constants.items())), values


@dataclass(frozen=True)
class Layout:
    """All that a parameter's state can be. From the structures in `stuck`, every step raises an error."""

    structures: tuple[Structure, ...]
    forms: Mapping[str, Form]
    stuck: frozenset[Structure] = frozenset()

    def starts_empty(self) -> bool:
        """Whether a step creates the state itself."""
        return self.structures[0] not in self.stuck

    def nearest(self, keys: frozenset[str]) -> Structure:
        """The smallest that has all these keys."""
        return min(self.structures, key=lambda each: (len(keys - each.keys), len(each.keys), each in self.stuck))
