"""Puts stand-ins for the parameters and buffers into a model, and afterwards leaves its modules as they were."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ..errors import CaptureError
from .python_state.holders import Attributes, Elements, Holder, Items, Members, differing

_TABLES = ("_parameters", "_buffers")
_CONTAINERS = {dict: Items, list: Elements, deque: Elements, set: Members}


class Sandbox:
    """While it is entered, `fakes`, keyed by the id of the real tensors, stand in the model."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], fakes: Mapping[int, torch.Tensor]) -> None:
        self._fakes = fakes
        self._modules = [Attributes(module, path) for path, module in modules]
        self._containers: list[Holder] = [
            holder(value, "")
            for module in self._modules
            for value in module.saved.values()
            for kind, holder in _CONTAINERS.items()
            if isinstance(value, kind)
        ]

    def __enter__(self) -> Sandbox:
        for module in self._modules:
            for table in _TABLES:
                module.put(table, {key: self._fakes.get(id(t), t) for key, t in module.saved[table].items()})
        return self

    def __exit__(self, *_: object) -> None:
        for holder in (*self._modules, *self._containers):
            if keys := differing(holder.saved, holder.contents()):
                holder.reset(holder.saved, keys)

    def changes(self) -> list[tuple[str, object]]:
        """The attributes that have been assigned, apart from parameters and buffers, with their paths."""
        return [
            (module.label_of(key), module.get(key))
            for module in self._modules
            for key in differing(module.saved, module.contents())
            if key not in _TABLES
        ]

    def keep_changes(self) -> None:
        """Only the parameters and the buffers are put back at the end."""
        self._containers.clear()
        for module in self._modules:
            module.saved = module.contents() | {table: module.saved[table] for table in _TABLES}

    def check_parameters(self) -> None:
        """Refuses a step that replaces a parameter."""
        for module in self._modules:
            for key, parameter in module.get("_parameters").items():
                before = dict(module.saved["_parameters"].items()).get(key)
                if parameter is not self._fakes.get(id(before), before):
                    raise CaptureError(
                        f"the step assigns the parameter '{module.label_of(key)}'; only the optimizer may change it"
                    )
