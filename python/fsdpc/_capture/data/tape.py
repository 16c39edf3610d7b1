"""The torch functions that one run of the model's code calls, in a form that two runs can be compared by."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from ..graph import Origin, computed_in
from ..origins import is_framework
from ..recorder import Recorder, outside_vmap, storage_key
from .variables import Variable, variables_of

# An instruction of the model's code.
Site = tuple[CodeType, int]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout)


@dataclass(frozen=True)
class Ref:
    """A result of the event of this number. A negative `place` is that of a symbol that the event has computed."""

    event: int
    place: int


@dataclass(frozen=True)
class Named:
    """A tensor that no event has returned: a parameter, a buffer, a key of the batch, or a constant."""

    name: object


@dataclass(frozen=True)
class Sized:
    """A symbolic number. The n-th computed symbol in it is named `n<n>`, and is an operand of the event."""

    expr: sympy.Basic


@dataclass(frozen=True)
class Opaque:
    """An argument that cannot be passed again."""

    kind: type


class _Operand:
    """In an event's arguments, the place of its next operand."""


OPERAND = _Operand()
Operand = Ref | Named


@dataclass(frozen=True)
class Event:
    """Two events are equal if they make the same call from the same place, whatever tensors they pass."""

    func: Any
    site: Site | None
    origin: Origin
    # Whether gradients and autocast are on.
    modes: tuple[bool, torch.dtype | None]
    arguments: Any
    operands: tuple[Operand, ...] = field(compare=False)
    is_in_custom_function: bool = False
    # Whether it takes one of the pieces that `Pieces` follows.
    is_of_piece: bool = False
    # For a branch, whose `func` is None: the way that it went.
    outcome: bool | None = field(default=None, compare=False)
    # For a branch: the calls of the model's code that have led to it.
    callers: tuple[Site, ...] = field(default=(), compare=False)
    # For a branch, while its sides are explored: the Python values and the tensors that later code may read.
    flags: dict[Variable, object] = field(default_factory=dict, compare=False)
    held: dict[Variable, Operand] = field(default_factory=dict, compare=False)


def mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    """Goes through the containers that arguments come in, slices among them."""
    if type(item) in (list, tuple, torch.Size):
        return (list if type(item) is list else tuple)(mapped(each, change) for each in item)
    if type(item) is dict:
        return {key: mapped(each, change) for key, each in item.items()}
    if type(item) is slice:
        return slice(*(mapped(each, change) for each in (item.start, item.stop, item.step)))
    return change(item)


def leaves_of(item: Any) -> list[Any]:
    found: list[Any] = []
    mapped(item, found.append)
    return found


def _model_frames(is_own: Callable[[str], bool] = is_framework) -> Iterator[FrameType]:
    """From the innermost."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_own(frame.f_code.co_filename))


def present_site(is_own: Callable[[str], bool] = is_framework) -> Site | None:
    return next(((frame.f_code, frame.f_lasti) for frame in _model_frames(is_own)), None)


class Tape:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.events: list[Event] = []
        # For each event: the tensors that it has returned, and those that it took.
        self.results: list[list[Tensor]] = []
        self._taken: list[list[Any]] = []
        self._refs: dict[int, Operand] = {}
        self._by_storage: dict[int, Operand] = {}
        self._symbols: dict[sympy.Symbol, Ref] = {}

    def add(self, func: Any, arguments: Any, result: Any, site: Site | None, **more: Any) -> None:
        taken: list[Any] = []
        operands: list[Operand] = []

        def described(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                taken.append(leaf)
                operands.append(self._operand_for(leaf))
                return OPERAND
            if type(leaf) in _SYMBOLIC:
                symbols = sorted(computed_in(leaf.node.expr), key=lambda symbol: int(symbol.name[1:]))
                taken.extend(symbols)
                operands.extend(self._symbols.get(symbol, Named("a size")) for symbol in symbols)
                return Sized(leaf.node.expr.xreplace({s: sympy.Symbol(f"n{n}") for n, s in enumerate(symbols)}))
            return leaf if type(leaf) in _PLAIN else Opaque(type(leaf))

        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        event = Event(
            func,
            site,
            self._recorder.origin(),
            (torch.is_grad_enabled(), autocast),
            mapped(arguments, described),
            tuple(operands),
            is_in_custom_function=not torch._C._is_fwd_grad_enabled(),
            **more,
        )
        number, leaves = len(self.events), tree_leaves(result)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.events.append(event)
        self.results.append(tensors)
        self._taken.append(taken)
        for place, tensor in enumerate(tensors):
            ref = self._refs.setdefault(id(tensor), Ref(number, place))
            if tensor.layout == torch.strided:
                self._by_storage.setdefault(storage_key(tensor), ref)
        sizes: list[Any] = [*(size for tensor in tensors for size in tensor.shape), *leaves]
        fresh = (s for size in sizes if type(size) in _SYMBOLIC for s in computed_in(size.node.expr))
        for place, symbol in enumerate(dict.fromkeys(s for s in fresh if s not in self._symbols), 1):
            self._symbols[symbol] = Ref(number, -place)

    def present_stack(self) -> dict[str, Any]:
        """The fields of a branch's event that only exploring needs."""
        frames = list(_model_frames())
        flags, tensors = variables_of(frames[::-1])
        held = {key: self._refs.get(id(tensor)) or self._described(tensor) for key, tensor in tensors.items()}
        return {"callers": tuple((frame.f_code, frame.f_lasti) for frame in frames), "flags": flags, "held": held}

    def _operand_for(self, tensor: Tensor) -> Operand:
        if id(tensor) not in self._refs:
            self._refs[id(tensor)] = self._described(tensor)
        return self._refs[id(tensor)]

    def _described(self, tensor: Tensor) -> Operand:
        """For a tensor that no event has returned."""
        plain = outside_vmap(tensor)
        source = self._recorder.source_of(plain) if isinstance(plain, FakeTensor) else id(plain)
        if isinstance(source, str | int):
            return Named(source)
        # The result of a custom function is a view of what its forward has returned.
        seen = self._by_storage.get(storage_key(tensor)) if tensor.layout == torch.strided else None
        return seen or Named("a tensor")

    def taken_by(self, event: int, place: int) -> Tensor:
        tensor: Tensor = self._taken[event][place]
        return tensor
