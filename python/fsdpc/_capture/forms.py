"""The form of the batches that a program takes: their containers, their keys, and the values that the step reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._support.torch_functions import used_name
from .batches import Container, Flat, Path, key_of
from .data.findings import Retrace

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "truediv", "radd", "rmul", "rdiv", "rtruediv"})
_IN_PLACE = frozenset({"iadd", "isub", "imul", "idiv", "itruediv"})


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def as_input(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.int64 if type(number) is int else torch.float64, device="cpu")


class Unread:
    """Stands for a text, a number or another value of the batch, until the step's code looks at it.

    Collators pass on much that no model reads, and that differs from batch to batch. A number that only meets tensors
    in arithmetic is an input of the program.
    """

    __slots__ = ("_form", "_number", "_path")

    def __init__(self, form: Form, path: Path, number: Tensor | None) -> None:
        self._form, self._path, self._number = form, path, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._form.values[self._path])

    def _read(self, *_: object, **__: object) -> NoReturn:
        self._form.read.add(self._path)
        raise Retrace

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._form.values[self._path], name):
            raise AttributeError(name)
        self._read()

    @classmethod
    def __torch_function__(cls, func: Any, _types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = with_inputs(func, args, kwargs or {})
        return func(*args, **kwargs)

    def beside(self, tensor: Tensor) -> Tensor:
        if self._number is None:
            self._read()
        self._form.numbers.add(self._path)
        return (
            self._number.float() if self._number.is_floating_point() and tensor.dtype != torch.float64 else self._number
        )


def _with_tensor(reflected: str) -> Any:
    return lambda self, other: getattr(other, reflected)(self) if isinstance(other, Tensor) else self._read()


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Unread, f"__{_name}__", _with_tensor(f"__r{_name}__"))
for _name in (
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "len", "iter", "reversed", "getitem", "contains"),
    *("index", "int", "float", "round", "str", "format", "neg", "abs", "floordiv", "mod", "pow", "fspath"),
    *("radd", "rsub", "rmul", "rtruediv", "rfloordiv", "rmod", "rpow", "copy", "deepcopy", "reduce_ex"),
):
    setattr(Unread, f"__{_name}__", Unread._read)


def with_inputs(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments of a torch function that is given an `Unread`."""
    is_arithmetic = used_name(func).strip("_") in _ARITHMETIC | _IN_PLACE and isinstance(args[0], Tensor) and not kwargs
    return tree_map(
        lambda each: each if type(each) is not Unread else each.beside(args[0]) if is_arithmetic else each._read(),
        (args, kwargs),
    )


@dataclass
class Form:
    """`values` are those of one batch. The traces add to `read` and `numbers`."""

    paths: list[Path]
    containers: dict[Path, Container]
    values: dict[Path, Any]
    # The values that are part of the programs, and the numbers that the programs compute with.
    read: set[Path] = field(default_factory=set)
    numbers: set[Path] = field(default_factory=set)
    # Whether the numbers that the step has not read are inputs of its programs.
    has_inputs: bool = True

    def __post_init__(self) -> None:
        # Code can tell these by `is`, which no stand-in notices.
        self.read |= {path for path, value in self.values.items() if value is None or isinstance(value, bool)}

    @staticmethod
    def fixed(flat: Flat) -> Form:
        """For an export, whose batches are files of tensors."""
        return Form(flat.paths, flat.containers, flat.values, set(flat.values), has_inputs=False)

    def number_paths(self) -> list[Path]:
        return [path for path, value in self.values.items() if self.has_inputs and is_number(value)]

    def build(self, tensors: Mapping[str, Tensor], path: Path = ()) -> Any:
        """The batch that a trace gives the model."""
        if path in self.containers:
            inside = (each for each in self.paths if each[:-1] == path and each)
            return self.containers[path].build({each[-1]: self.build(tensors, each) for each in inside})
        if path not in self.values:
            return tensors[key_of(path)]
        return self.values[path] if path in self.read else Unread(self, path, tensors.get(key_of(path)))
