"""Follows single elements of a graph's values back to the elements of the batch that they come from."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .graph import Call, Graph, Read, Size, Value, View

Index = tuple[int, ...]
Element = tuple[Value, Index]

# These compute an element from the same place of their first operand, and perhaps from its neighbours along an axis.
_FOLLOW_FIRST = frozenset(
    {
        *("clone", "_to_copy", "masked_fill", "native_dropout", "_prelu_kernel", "log_sigmoid_forward", "glu"),
        *("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "tril", "triu"),
        *("native_layer_norm", "_fused_rms_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit"),
        *("mkldnn_rnn_layer", "attention", "hardswish", "gelu", "index_put", "index_fill", "index_add"),
    }
)
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def name_of(call: Call) -> str:
    """The operator's plain name, such as "add" for "aten.add_.Tensor"."""
    return call.operator.split(".")[1].removesuffix("_")


def overload_of(call: Call) -> Any:
    found = operator.attrgetter(call.operator)(torch.ops)
    return found if call.operator.count(".") == 2 else found.default


class Sizes:
    """A graph's sizes, for a batch of the given shapes."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Sequence[int]]) -> None:
        pairs = (pair for key, v in graph.inputs.items() for pair in zip(v.type.sizes, shapes[key], strict=True))
        symbols = {size: number for size, number in pairs if not isinstance(size, int)}
        self._evaluate = functools.cache(lambda size: int(size.subs(symbols)))

    def number(self, size: Size) -> int:
        return size if isinstance(size, int) else self._evaluate(size)

    def numbers(self, sizes: Iterable[Size]) -> Index:
        return tuple(map(self.number, sizes))

    def shape(self, value: Value) -> Index:
        return self.numbers(value.type.sizes)

    def strides(self, value: Value) -> Index:
        return self.numbers(value.type.strides)


def index_at(address: int, shape: Index, strides: Index) -> Index | None:
    """The element of a strided tensor that lies at an address, if one does."""
    index = [0] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
        if shape[axis] > 1 and strides[axis] > 0:
            index[axis], address = divmod(address, strides[axis])
    return tuple(index) if address == 0 and _is_inside(index, shape) else None


def _is_inside(index: Sequence[int], shape: Index) -> bool:
    return all(0 <= at < size for at, size in zip(index, shape, strict=True))


def _with(index: Index, axis: int, at: int) -> Index:
    changed = list(index)
    changed[axis] = at
    return tuple(changed)


def batch_sources(graph: Graph, sizes: Sizes, elements: Iterable[Element]) -> dict[Element, set[tuple[str, Index]]]:
    """For each element, some of the (key, index) of the batch that it is computed from.

    Only one element of each reduction is followed, only the query of an attention, and no mask. An operator
    that is not known here ends a path.
    """
    from_batch = set(graph.inputs.values())
    for node in graph.nodes:
        if isinstance(node, View) and node.source in from_batch:
            from_batch.add(node.result)
        elif isinstance(node, Call) and not from_batch.isdisjoint(node.operands()):
            from_batch.update(node.results)

    # Value -> index -> the given elements that have led there.
    reached: dict[Value, dict[Index, set[Element]]] = defaultdict(lambda: defaultdict(set))
    found: dict[Element, set[tuple[str, Index]]] = defaultdict(set)
    for element in elements:
        reached[element[0]][element[1]].add(element)
    for node in reversed(graph.nodes):
        if not isinstance(node, Read | View | Call):
            continue
        result = next(iter(node.results), None) if isinstance(node, Call) else node.result
        for index, starts in reached.pop(result, {}).items() if result is not None else ():
            if isinstance(node, Read):
                for start in starts:
                    found[start].add((node.name, index))
                continue
            for value, at in _through_view(node, index, sizes) if isinstance(node, View) else _back(node, index, sizes):
                if value in from_batch and value.type.dtype != torch.bool and _is_inside(at, sizes.shape(value)):
                    reached[value][at] |= starts
    return found


def _through_view(view: View, index: Index, sizes: Sizes) -> Iterator[Element]:
    address = sizes.number(view.offset) + sum(map(operator.mul, index, sizes.strides(view.result)))
    if (at := index_at(address, sizes.shape(view.source), sizes.strides(view.source))) is not None:
        yield view.source, at


def _back(call: Call, index: Index, sizes: Sizes) -> Iterator[Element]:
    """The operands' elements for one of a call's first result. They may lie outside the operands, as padding does."""
    name = name_of(call)
    arguments: list[Any] = call.arguments

    def broadcast(value: Value) -> Element:
        shape = sizes.shape(value)
        pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
        return value, tuple(at if at < size else 0 for at, size in pairs)

    if name == "embedding":
        yield arguments[1], index[:-1]
    elif name == "copy":
        yield broadcast(arguments[1])
    elif name in _MATMULS:
        *addend, left, right = arguments[: _MATMULS[name] + 2]
        yield from (*map(broadcast, addend), (left, _with(index, -1, 0)), (right, _with(index, -2, 0)))
    elif name in _FOLLOW_FIRST:
        yield broadcast(arguments[0])
    elif torch.Tag.pointwise in overload_of(call).tags:
        yield from map(broadcast, call.operands())
    elif name in ("sum", "mean") and len(arguments) > 1 and arguments[1]:
        rank = len(arguments[0].type.sizes)
        for axis in sorted(axis % rank for axis in arguments[1]) if len(index) < rank else ():
            index = (*index[:axis], 0, *index[axis:])
        yield arguments[0], index
    elif name == "convolution" and not arguments[6]:
        # The last tap of the kernel, or the last element if that tap lies in the padding.
        shape, kernel, places = sizes.shape(arguments[0]), sizes.shape(arguments[1]), []
        for axis, at in enumerate(index[2:]):
            stride, padding, dilation = (sizes.number(each[axis % len(each)]) for each in arguments[3:6])
            places.append(min(at * stride - padding + (kernel[axis + 2] - 1) * dilation, shape[axis + 2] - 1))
        yield arguments[0], (index[0], 0, *places)
    else:
        yield from _back_through_move(name, call, index, sizes)


def _back_through_move(name: str, call: Call, index: Index, sizes: Sizes) -> Iterator[Element]:
    """`_back` for the operators that only move elements."""
    arguments: list[Any] = call.arguments
    if name == "constant_pad_nd":
        for axis, before in enumerate(sizes.numbers(arguments[1])[::2], start=1):
            index = _with(index, -axis, index[-axis] - before)
        yield arguments[0], index
    elif name in ("cat", "stack"):
        axis = (arguments[1] if len(arguments) > 1 else 0) % len(index)
        if name == "stack":
            yield arguments[0][index[axis]], index[:axis] + index[axis + 1 :]
        for part in (part for part in arguments[0] if len(part.type.sizes) == len(index)):
            yield part, index
            index = _with(index, axis, index[axis] - sizes.shape(part)[axis])
    elif name == "roll" and len(arguments) > 2 and arguments[2]:
        for shift, axis in zip(sizes.numbers(arguments[1]), arguments[2], strict=True):
            index = _with(index, axis, (index[axis] - shift) % sizes.shape(arguments[0])[axis])
        yield arguments[0], index
    elif name == "flip":
        for axis in arguments[1]:
            index = _with(index, axis, sizes.shape(arguments[0])[axis] - 1 - index[axis])
        yield arguments[0], index
    elif name == "as_strided_scatter":
        whole, part, shape, strides, offset = arguments
        address = sum(map(operator.mul, index, sizes.strides(whole))) - sizes.number(offset)
        at = index_at(address, sizes.numbers(shape), sizes.numbers(strides))
        yield (whole, index) if at is None else (part, at)
