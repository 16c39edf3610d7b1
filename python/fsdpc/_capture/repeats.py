"""Gives the results of a call that the trace has seen before, on operands that were laid out alike.

A model's blocks repeat, and so do nearly all of their calls. What fake tensors have inferred for the first block, with
the conditions on sizes that it took, holds for the rest of the trace. Their own cache takes several times as long.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from .blanks import META, Blanks, guarded, is_ordinary
from .data.env import Env
from .graph import computed_in

_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_DEPEND_ON_MORE = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view)


class _Unique(Exception):
    """The call's results may depend on more than its key."""


@functools.cache
def _may_repeat(op: OpOverload) -> bool:
    return op.namespace == "aten" and not any(tag in op.tags for tag in _DEPEND_ON_MORE)


def _is_ordinary(tensor: Any) -> bool:
    return is_ordinary(tensor) and tensor.constant is None


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _size_key(size: int | SymInt) -> object:
    if isinstance(size, int):
        return size
    if computed_in(size.node._expr):
        raise _Unique
    return size.node._expr


def _layout_key(tensor: Tensor) -> object:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tuple(map(_size_key, sizes)) if tensor._has_symbolic_sizes_strides else sizes


def _key(items: Iterable[Any], operands: list[FakeTensor]) -> tuple[object, ...]:
    """It adds the tensors among the items to `operands`."""
    parts: list[object] = []
    for item in items:
        if type(item) in _PLAIN:
            parts += type(item), item
        elif type(item) is SymInt:
            parts += SymInt, _size_key(item)
        elif isinstance(item, list | tuple):
            parts.append(_key(item, operands))
        elif _is_ordinary(item):
            operands.append(item)
            parts.append(_layout_key(item))
        else:
            raise _Unique
    return tuple(parts)


@dataclass(frozen=True)
class _Result:
    # The operand whose storage it has, if it has no new one. It is that very tensor if the call works in place.
    operand: int | None
    is_operand: bool
    dtype: torch.dtype
    sizes: Sequence[int | SymInt]
    strides: Sequence[int | SymInt]
    offset: int | SymInt

    @staticmethod
    def of(tensor: Any, operands: Sequence[FakeTensor]) -> _Result:
        if not _is_ordinary(tensor) or (tensor.requires_grad and not any(tensor is each for each in operands)):
            raise _Unique
        _layout_key(tensor)
        sharing = [number for number, each in enumerate(operands) if _storage_of(each) == _storage_of(tensor)]
        if len(sharing) > 1 or (operands[sharing[0]].dtype != tensor.dtype if sharing else tensor.storage_offset()):
            raise _Unique
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return (
            _Result(sharing[0], operands[sharing[0]] is tensor, *layout) if sharing else _Result(None, False, *layout)
        )

    def make(self, operands: Sequence[FakeTensor], blanks: Blanks) -> Tensor:
        mode = operands[0].fake_mode
        if self.operand is not None and self.is_operand:
            return operands[self.operand]
        with in_kernel_invocation_manager(mode), torch.no_grad():
            if self.operand is None:
                plain = guarded(torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=META))
            else:
                plain = torch.as_strided(operands[self.operand], self.sizes, self.strides, self.offset)
        return blanks.around(plain)


class Repeats:
    def __init__(self, env: Env, blanks: Blanks) -> None:
        self._env, self._blanks = env, blanks
        # The type of the sequence that a call returns, or None for one tensor; and its results.
        self._known: dict[object, tuple[type | None, list[_Result | None]]] = {}

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], infer: Callable[[], Any]) -> Any:
        """What `infer` gives for this call."""
        if not _may_repeat(op):
            return infer()
        operands: list[FakeTensor] = []
        try:
            key = op, torch.get_default_dtype(), _key((*args, *kwargs.items()), operands)
        except _Unique:
            return infer()
        if not operands:
            return infer()
        if known := self._known.get(key):
            with self._env.suppress_guards():
                made = [each and each.make(operands, self._blanks) for each in known[1]]
            return known[0](made) if known[0] else made[0]
        returned = infer()
        kind = type(returned) if type(returned) in (list, tuple) else None
        tensors = returned if kind else [returned]
        try:
            results = [None if each is None else _Result.of(each, operands) for each in tensors]
        except _Unique:
            return returned
        new = [_storage_of(each) for each, r in zip(tensors, results, strict=True) if r and r.operand is None]
        if len(set(new)) == len(new):
            self._known[key] = kind, results
        return returned
