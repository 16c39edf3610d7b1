"""Casts the floating-point arguments of modules to bfloat16, as FSDP2's `cast_forward_inputs` does."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .._model.inventory import Inventory

_call_module = nn.Module.__call__


def _in_bfloat16(value: Any) -> Any:
    """A container with nothing to cast is returned itself, since the module may fill it for its caller."""
    if isinstance(value, Tensor):
        return value.to(torch.bfloat16) if value.is_floating_point() and value.dtype != torch.bfloat16 else value
    if isinstance(value, dict):
        items = dict(value)
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: cast for key, item in items.items() if (cast := _in_bfloat16(item)) is not item}
    if not changed:
        return value
    if isinstance(value, tuple):
        members = (items | changed).values()
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    other = copy.copy(value)
    for key, cast in changed.items():
        if isinstance(other, dict | list):
            other[key] = cast
        else:
            object.__setattr__(other, key, cast)
    return other


class InputCasts:
    """For one trace. It casts where FSDP2 does if `fully_shard` is called on each block and on each model.

    A part of a model that the loss function calls by itself, such as an encoder, counts as a model.
    """

    def __init__(self, inventory: Inventory) -> None:
        modules, blocks = inventory.modules(), {inventory.block_of(entry) for entry in inventory.parameters}
        self._with_parameters = {id(module) for _, module in modules if any(True for _ in module.parameters())}
        self._casting = {id(module) for path, module in modules if path in blocks}
        self._depth = 0

    def applied(self) -> contextlib.AbstractContextManager[object]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if id(module) not in self._with_parameters:
                return _call_module(module, *args, **kwargs)
            # In backward, activation checkpointing calls modules from outside, and must get what forward did.
            if self._depth == 0 and torch._C._current_autograd_node() is None:
                self._casting.add(id(module))
            if id(module) in self._casting:
                args, kwargs = _in_bfloat16((args, kwargs))
            self._depth += 1
            try:
                return _call_module(module, *args, **kwargs)
            finally:
                self._depth -= 1

        return mock.patch.object(nn.Module, "__call__", call)
