"""Takes a batch apart into tensors, other values, and the containers that hold them."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from gc import get_referents
from typing import Any

from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES

from ..errors import CaptureError

# The keys, fields and positions that lead to something in a batch.
Path = tuple[str | int, ...]
_CONTAINERS_DEPTH = 4


def key_of(path: Path) -> str:
    """What a program, `max_shapes` and messages call it."""
    return ".".join(map(str, path)) if path else "batch"


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Container:
    kind: type
    # None for a mapping, whose keys may be absent.
    length: int | None
    # What PyTorch's registry of containers needs to make one.
    context: Any = field(default=None, compare=False)

    def build(self, items: Mapping[Any, Any]) -> Any:
        if self.length is None:
            # A `BatchEncoding` also has its keys as attributes.
            return self.kind(dict(items)) if issubclass(self.kind, UserDict) else dict(items)
        if dataclasses.is_dataclass(self.kind):
            made = object.__new__(self.kind)
            for name, item in items.items():
                object.__setattr__(made, name, item)
            return made
        ordered = [items[position] for position in range(self.length)]
        if issubclass(self.kind, list | tuple):
            return getattr(self.kind, "_make", self.kind)(ordered)
        return SUPPORTED_NODES[self.kind].unflatten_fn(ordered, self.context)


def _opened(value: Any) -> tuple[Container, Mapping[Any, Any]] | None:
    kind = type(value)
    if isinstance(value, Mapping):
        return Container(kind, None), value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return Container(kind, len(items)), items
    if isinstance(value, list | tuple):
        return Container(kind, len(value)), dict(enumerate(value))
    if kind in SUPPORTED_NODES:
        children, context = SUPPORTED_NODES[kind].flatten_fn(value)
        return Container(kind, len(children), context), dict(enumerate(children))
    return None


def _depth_of_tensor(value: Any) -> int | None:
    """How many containers lie around the first tensor in it."""
    if isinstance(value, Tensor):
        return 0
    items = (_opened(value) or (None, {}))[1].values()
    return next((depth + 1 for depth in map(_depth_of_tensor, items) if depth is not None), None)


def _hides_tensor(value: Any, depth: int = _CONTAINERS_DEPTH) -> bool:
    is_data = depth > 0 and not callable(value)
    return isinstance(value, Tensor) or (
        is_data and any(_hides_tensor(each, depth - 1) for each in get_referents(value))
    )


@dataclass
class Flat:
    """One micro-batch. A container without a tensor in it, such as a list of texts, is one value."""

    tensors: dict[Path, Tensor] = field(default_factory=dict)
    values: dict[Path, Any] = field(default_factory=dict)
    containers: dict[Path, Container] = field(default_factory=dict)
    # All of the above, in the batch's order.
    paths: list[Path] = field(default_factory=list)

    @staticmethod
    def of(batch: Any, subject: str, error: type[Exception] = CaptureError) -> Flat:
        flat = Flat()
        if _depth_of_tensor(batch) is None and not isinstance(batch, Mapping):
            raise error(f"{subject} must be a tensor or a container of tensors, not a {type(batch).__name__}")
        flat._add((), batch)
        for path, value in flat.values.items():
            if _hides_tensor(value):
                raise error(
                    f"{subject} has a {type(value).__name__} as '{key_of(path)}', whose tensors are out of reach; "
                    "make it a dataclass, or register it with torch.utils._pytree"
                )
        if len(set(map(key_of, flat.paths[1:]))) < len(flat.paths[1:]):
            raise error(f"{subject} has two things under one name, once the keys of its containers are joined by dots")
        return flat

    def _add(self, path: Path, value: Any) -> None:
        self.paths.append(path)
        opened = None if isinstance(value, Tensor) else _opened(value)
        if isinstance(value, Tensor):
            self.tensors[path] = value
        elif opened is not None and (not path or _depth_of_tensor(value) is not None):
            self.containers[path] = opened[0]
            for name, item in opened[1].items():
                self._add((*path, name), item)
        else:
            self.values[path] = value

    def keyed(self) -> dict[str, Tensor]:
        return {key_of(path): tensor for path, tensor in self.tensors.items()}

    def nesting(self) -> int | None:
        """If the batch is a list or a tuple: how many containers lie around its first tensor."""
        root = self.containers.get(())
        return len(next(iter(self.tensors))) if root is not None and issubclass(root.kind, list | tuple) else None

    def has_no_samples(self) -> bool:
        rows = [len(tensor) for tensor in self.tensors.values() if tensor.dim()]
        return bool(rows) and not any(rows)


def micro_batches_of(given: Any, nesting: int | None) -> Sequence[Any]:
    """A list or a tuple holds micro-batches, unless it has the `nesting` of the example batch."""
    if type(given) not in (list, tuple):
        return [given]
    return [given] if nesting is not None and _depth_of_tensor(given) == nesting else given
