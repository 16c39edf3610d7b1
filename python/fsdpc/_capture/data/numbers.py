"""Lets Python compute with an integer that `.item()` has read, without knowing it."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ..graph import to_size
from ..recorder import Recorder
from .operators import has_computed
from .pieces import Lengths

BUILTINS = frozenset({"int", "len", "min", "max"})


def is_unknown(tensor: object) -> bool:
    """Whether it is a fake tensor whose values a trace does not have."""
    return isinstance(tensor, FakeTensor) and tensor.constant is None


class _AsInt(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, int) or has_computed(instance)

    def __call__(cls, *arguments: Any) -> Any:
        if len(arguments) == 1 and is_unknown(tensor := arguments[0]):
            return tensor.long().item()
        return arguments[0] if len(arguments) == 1 and has_computed(*arguments) else int(*arguments)


class _Int(int, metaclass=_AsInt):
    """Stands for the builtin `int`, which could not return a symbol."""


def _length(container: Any) -> Any:
    tensor = container.tensor if type(container) is Lengths else container
    is_computed = isinstance(tensor, Tensor) and has_computed(*tensor.shape[:1])
    return tensor.shape[0] if is_computed or tensor is not container else builtins.len(container)


def _extreme(builtin: Callable[..., Any], symbolic: Callable[[Any, Any], Any], *arguments: Any, **options: Any) -> Any:
    items = arguments[0] if len(arguments) == 1 and type(arguments[0]) in (list, tuple) else arguments
    if options or not has_computed(*items) or not all(type(each) in (int, SymInt) for each in items):
        return builtin(*arguments, **options)
    recorder, extreme = Recorder.active(), to_size(functools.reduce(symbolic, items))
    if isinstance(extreme, int):
        return extreme
    with torch._C.DisableTorchFunction():
        return recorder.sizes.env.symint(recorder.sizes.derived(extreme, None, recorder.origin()))


STAND_INS = {
    "int": _Int,
    "len": _length,
    "min": functools.partial(_extreme, min, torch.sym_min),
    "max": functools.partial(_extreme, max, torch.sym_max),
}
