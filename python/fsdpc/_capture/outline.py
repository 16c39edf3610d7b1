"""Tells whether a branch on a size is a mere shortcut, by comparing the calls on either side of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch.utils._pytree import tree_leaves

from .dims import Point, Symbols
from .graph import to_size

# What these return has their argument's values.
_KEEP_VALUES = ("contiguous", "clone", "expand", "expand_as")


class Outline:
    """The torch functions that the model's code calls, and which result goes where.

    It is taken above PyTorch's own code, whose shortcuts never change a result.
    """

    def __init__(self) -> None:
        self.calls: list[object] = []
        # By a tensor's id: the tensor, which keeps that id its own, and its number.
        self._numbers: dict[int, tuple[torch.Tensor, int]] = {}
        self._count = 0

    def add(self, func: Callable[..., object], arguments: Sequence[object], result: object) -> None:
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        name = getattr(func, "__name__", "")
        if name in _KEEP_VALUES and tensors and isinstance(arguments[0], torch.Tensor):
            self._numbers[id(tensors[0])] = tensors[0], self._number(arguments[0])
        elif tensors or result is None:
            self.calls.append([func, *map(self.describe, arguments), *map(self.describe, tensors)])

    def _number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._count += 1
            self._numbers[id(tensor)] = tensor, self._count
        return self._numbers[id(tensor)][1]

    def describe(self, item: object) -> object:
        if isinstance(item, torch.Tensor):
            return [self._number(item), *map(to_size, item.shape)]
        if isinstance(item, slice):
            return [self.describe(part) for part in (item.start, item.stop, item.step)]
        if isinstance(item, torch.Size):
            return [to_size(size) for size in item]
        if isinstance(item, torch.SymInt):
            return to_size(item)
        if isinstance(item, float) and math.isnan(item):
            return "nan"
        return item if isinstance(item, int | float | str | torch.dtype | None) else type(item).__name__


def evaluated(outline: object, symbols: Symbols, point: Point) -> object:
    """The outline with the sizes of `point` filled in."""
    if isinstance(outline, list):
        return [evaluated(item, symbols, point) for item in outline]
    return symbols.evaluate(outline, point) if isinstance(outline, sympy.Expr) else outline
