"""Maps the tensors in a module's arguments or results."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A container with nothing to change is returned itself, since a module may fill it for its caller."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        items = dict(value)
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, item in items.items() if (new := map_tensors(change, item)) is not item}
    if not changed:
        return value
    if isinstance(value, tuple):
        members = (items | changed).values()
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    other = copy.copy(value)
    for key, new in changed.items():
        if isinstance(other, dict | list):
            other[key] = new
        else:
            object.__setattr__(other, key, new)
    return other


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda each: each.to(dtype) if each.is_floating_point() and each.dtype != dtype else each, value)
