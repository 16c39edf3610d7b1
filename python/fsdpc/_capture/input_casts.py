"""Casts the floating-point arguments of modules to bfloat16, as FSDP2's `cast_forward_inputs` does."""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import nn

from .._model.inventory import Inventory
from .._support.trees import cast_floats

_call_module = nn.Module.__call__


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
                args, kwargs = cast_floats((args, kwargs), torch.bfloat16)
            self._depth += 1
            try:
                return _call_module(module, *args, **kwargs)
            finally:
                self._depth -= 1

        return mock.patch.object(nn.Module, "__call__", call)
