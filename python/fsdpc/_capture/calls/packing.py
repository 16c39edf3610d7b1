"""Takes a call's arguments or results apart into tensors, a template, and objects that are passed as they are."""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
import pickle
import types
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from gc import get_referents
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CaptureError
from ..python_state.holders import is_plain

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, nn.Module)
_CONTAINERS = (
    *(list, tuple, dict, set, frozenset, slice, UserDict),
    *(types.SimpleNamespace, types.MethodType, types.EllipsisType, functools.partial, enum.Enum),
)
# In a template, a tensor has an even number and a kept object an odd one.
_DEVICE = -1


@dataclass(frozen=True)
class Packed:
    template: bytes
    tensors: list[Tensor]
    kept: list[Any]


@dataclass(frozen=True, eq=False)
class _Number:
    value: int | float


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device, keeps: Callable[[object], bool]) -> None:
        super().__init__(file)
        # Without its memo, the pickler writes equal values alike, whether or not they are one object.
        self.fast = True
        self._device, self._keeps = device, keeps
        self.found: tuple[list[Any], list[Any]] = [], []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if is_plain(value):
            return _DEVICE if type(value) is torch.device and value == self._device else None
        is_kept = not isinstance(value, Tensor)
        if is_kept and not (isinstance(value, (*_CODE, _Number)) or self._keeps(value)):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = 2 * len(self.found[is_kept]) + is_kept
            self.found[is_kept].append(value)
        return self._numbers[id(value)]


def pack(value: object, device: torch.device, keeps: Callable[[object], bool]) -> Packed:
    """Code and modules are kept in any case. `device` is the one that `unpack` replaces."""
    file = io.BytesIO()
    packer = _Packer(file, device, keeps)
    try:
        packer.dump(value)
    except Exception as error:
        raise CaptureError(f"the call takes or returns something that cannot be copied: {error}") from error
    tensors, kept = packer.found
    return Packed(file.getvalue(), tensors, [each.value if type(each) is _Number else each for each in kept])


def unpack(template: bytes, tensors: Sequence[object], kept: Sequence[object], device: torch.device) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return device if number == _DEVICE else (tensors, kept)[number % 2][number // 2]

    return Unpacker(io.BytesIO(template)).load()


def _is_opaque(value: object) -> bool:
    """Whether it is an object with an identity of its own, such as a cache or a configuration."""
    return not (is_plain(value) or isinstance(value, (*_CODE, *_CONTAINERS)) or dataclasses.is_dataclass(value))


def _holds_tensor(value: object, depth: int = 6) -> bool:
    if isinstance(value, Tensor):
        return True
    return depth > 0 and not isinstance(value, _CODE) and any(_holds_tensor(v, depth - 1) for v in get_referents(value))


class Arguments:
    """Those of one call. A number that is an argument by itself is kept, so that it can become an input."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> None:
        def marked(value: object) -> object:
            return _Number(value) if type(value) is int or type(value) is float else value

        packed = pack(([*map(marked, args)], {key: marked(each) for key, each in kwargs.items()}), device, _is_opaque)
        self.template, self.tensors, self.kept = packed.template, packed.tensors, packed.kept
        self.opaque = list(filter(_is_opaque, self.kept))

    def check(self) -> None:
        """Refuses what no program can take."""
        for each in filter(_holds_tensor, self.opaque):
            raise CaptureError(f"the call takes a {type(each).__name__}, whose tensors a program cannot follow")
        for each in self.tensors:
            if type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided or each.is_nested:
                raise CaptureError(f"the call takes a {type(each).__name__} that is no plain dense tensor")
