"""Puts fake tensors into a model for a trace, finds what the trace left behind, and undoes it."""

from __future__ import annotations

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from ..errors import CaptureError

_TABLES = ("_parameters", "_buffers")
_CONTAINERS = (list, dict, set, deque)


def _tensors_in(value: object, depth: int = 2) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if depth == 0 or not isinstance(value, (tuple, *_CONTAINERS)):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in _tensors_in(item, depth - 1)]


def refuse_state(name: str) -> CaptureError:
    return CaptureError(
        f"the step carries state to the next one in '{name}'; only a buffer that is registered "
        "with a tensor beforehand can do that"
    )


class Sandbox:
    """While it is entered, `fakes`, keyed by the id of the real tensors, stand in the model."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], fakes: Mapping[int, torch.Tensor]) -> None:
        self._fakes = fakes
        self._saved = [
            (f"{path}.".lstrip(".").replace("/.", "/"), module, dict(vars(module))) for path, module in modules
        ]
        containers = [v for *_, attributes in self._saved for v in attributes.values() if isinstance(v, _CONTAINERS)]
        self._contents: list[tuple[Any, Any]] = [(container, copy.copy(container)) for container in containers]

    def __enter__(self) -> Sandbox:
        for _, module, attributes in self._saved:
            for table in _TABLES:
                vars(module)[table] = {key: self._fakes.get(id(t), t) for key, t in attributes[table].items()}
        return self

    def __exit__(self, *_: object) -> None:
        for _path, module, attributes in self._saved:
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._contents:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(contents)

    def check_replacements(self, was_read: Callable[[torch.Tensor], bool]) -> None:
        """Refuses a step that replaces a parameter, or a plain tensor that it has read."""
        contents = {id(container): before for container, before in self._contents}
        for prefix, module, attributes in self._saved:
            for key, parameter in module._parameters.items():
                if parameter is not self._fakes.get(id(attributes["_parameters"].get(key))):
                    raise CaptureError(
                        f"the step assigns the parameter '{prefix}{key}'; only the optimizer may change it"
                    )
            for key, before in attributes.items():
                now = vars(module).get(key)
                if type(before) in (int, float) and type(now) in (int, float) and now != before and now == now:
                    warnings.warn(
                        f"'{prefix}{key}' changes in a step, but stays {before} in the compiled one", stacklevel=2
                    )
                kept = {id(tensor) for tensor in _tensors_in(now)}
                if any(was_read(t) and id(t) not in kept for t in _tensors_in(contents.get(id(before), before))):
                    raise refuse_state(prefix + key)

    def leftovers(self) -> list[tuple[str, torch.Tensor]]:
        """The fake tensors that the step has put where no parameter or buffer was, with their names."""
        found = []
        for prefix, module, attributes in self._saved:
            places = {key: value for key, value in vars(module).items() if key not in _TABLES}
            places.update({key: t for key, t in module._buffers.items() if attributes["_buffers"].get(key) is None})
            for key, value in places.items():
                found += [(prefix + key, tensor) for tensor in _tensors_in(value) if isinstance(tensor, FakeTensor)]
        stand_ins = {id(fake) for fake in self._fakes.values()}
        return [(name, tensor) for name, tensor in found if id(tensor) not in stand_ins]
