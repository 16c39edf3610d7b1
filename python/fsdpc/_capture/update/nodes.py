"""The values of a traced update. Equal expressions are one object, so `is` compares them.

A Python number is a 0-d value of float64. Every value but a view is row-major.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..graph import Origin

Shape = tuple[int, ...]


class Owner:
    """What a value belongs to: the optimizer, one of its groups, or a parameter of a group."""

    __slots__ = ("level", "name", "number", "parent")

    def __init__(self, parent: Owner | None = None, number: int = 0, name: str = "") -> None:
        self.parent, self.number, self.name = parent, number, name
        self.level: int = 0 if parent is None else parent.level + 1

    def lineage(self) -> list[Owner]:
        """The optimizer first, and this owner last."""
        return [*self.parent.lineage(), self] if self.parent else [self]


OPTIMIZER_LEVEL, GROUP_LEVEL, PARAMETER_LEVEL = range(3)
ROOT = Owner()
# The owner of a value that several parameters or groups have an equal part in, such as a global norm.
SEVERAL = Owner()


class Node:
    """`detail` is whatever `op` needs besides its `args`. `strides` is None if the value is row-major."""

    __slots__ = (
        *("args", "depth", "detail", "dtype", "is_heavy", "on_device"),
        *("op", "origin", "owner", "reach", "shape", "strides"),
    )
    op: str
    args: tuple[Node, ...]
    detail: Any
    dtype: torch.dtype
    shape: Shape
    strides: Shape | None
    depth: int
    # Whether it depends on tensors' data, or the host cannot compute it.
    on_device: bool
    # Whether it needs an operator that works on whole tensors.
    is_heavy: bool
    # Decides which branches are taken in lock-step. It is None for a constant.
    owner: Owner | None
    # The only parameter that it depends on, or SEVERAL, or None.
    reach: Owner | None
    origin: Origin | None


def _pure(function: Callable[..., Any], spelling: str) -> tuple[Callable[..., Any], str]:
    return function, spelling


COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
REAL_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh", "atan", "erf")
# What the host can compute: op -> its meaning in Python, and its name in MLIR.
HOST_OPS = {
    **{name: _pure(getattr(operator, name), f"arith.{name}f") for name in ("add", "sub", "mul", "neg")},
    **{name: _pure(getattr(operator, name), f"arith.cmpf {predicate},") for name, predicate in COMPARISONS.items()},
    **{name: _pure(getattr(math, name), f"math.{name}") for name in (*REAL_FUNCTIONS, "floor", "ceil", "trunc")},
    "div": _pure(operator.truediv, "arith.divf"),
    "fmod": _pure(math.fmod, "arith.remf"),
    "pow": _pure(math.pow, "math.powf"),
    "abs": _pure(abs, "math.absf"),
    "round": _pure(round, "math.roundeven"),
    "maximum": _pure(lambda a, b: a if a > b or math.isnan(a) else b, "arith.maximumf"),
    "minimum": _pure(lambda a, b: a if a < b or math.isnan(a) else b, "arith.minimumf"),
    "logical_and": _pure(lambda a, b: a and b, "arith.andi"),
    "logical_or": _pure(lambda a, b: a or b, "arith.ori"),
    "logical_not": _pure(operator.not_, "arith.xori"),
    "where": _pure(lambda condition, a, b: a if condition else b, "arith.select"),
    "cast": _pure(float, ""),
}
HOST_DTYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool)
_ON_TRUTH_VALUES = ("logical_and", "logical_or", "logical_not", "where", "cast")
_ACCUMULATING = ("add", "maximum", "minimum", "logical_and", "logical_or")

_interned: dict[tuple[Any, ...], Node] = {}


@contextlib.contextmanager
def interning() -> Iterator[None]:
    """Nodes that are made in the block are unique among each other, and can be freed after it."""
    try:
        yield
    finally:
        _interned.clear()


def make(
    op: str, args: tuple[Node, ...], dtype: torch.dtype, shape: Shape, detail: Any = None, strides: Shape | None = None
) -> Node:
    key = op, args, dtype, shape, detail, strides
    node = _interned.get(key)
    if node is not None:
        return node
    node = _interned[key] = Node()
    node.op, node.args, node.dtype, node.shape, node.detail, node.strides = key
    on_device = op != "const" and (bool(shape) or op not in HOST_OPS or dtype not in HOST_DTYPES)
    is_heavy, depth = op == "call" and bool(args) and not detail.is_pointwise, 0
    owner = reach = None
    for arg in args:
        on_device = on_device or arg.on_device or (arg.dtype is torch.bool and op not in _ON_TRUTH_VALUES)
        is_heavy = is_heavy or arg.is_heavy
        depth = arg.depth if arg.depth > depth else depth
        if arg.reach is not None and arg.reach is not reach:
            reach = arg.reach if reach is None else SEVERAL
        if arg.owner is not None and arg.owner is not owner:
            owner = arg.owner if owner is None else _common_owner(node)
    node.on_device, node.is_heavy, node.depth = on_device, is_heavy, depth + 1
    node.owner, node.reach, node.origin = owner, reach, None
    return node


def _common_owner(node: Node) -> Owner:
    """A gradient over a global norm still belongs to its parameter, but the next term of that norm does not."""
    deepest, is_tied, has_several = ROOT, False, False
    for arg in node.args:
        has_several |= arg.owner is SEVERAL
        if arg.owner is not None and arg.owner is not deepest and arg.owner.level >= deepest.level:
            deepest, is_tied = arg.owner, arg.owner.level == deepest.level
    is_term = has_several and node.op in _ACCUMULATING and not node.shape and deepest.level == PARAMETER_LEVEL
    return SEVERAL if is_tied or is_term else deepest


def leaf(
    kind: str, owner: Owner, key: Any, dtype: torch.dtype = torch.float64, shape: Shape = (), on_device: bool = False
) -> Node:
    """An input: the "weights", the "gradient", a "state", its "presence", or a "setting"."""
    node = make("get", (), dtype, shape, (kind, owner, key, on_device))
    node.on_device, node.owner = on_device, owner
    node.reach = owner if owner.level == PARAMETER_LEVEL else None
    return node


def const(value: float, dtype: torch.dtype = torch.float64) -> Node:
    # As text, 0.0 differs from -0.0, and NaN equals itself.
    return make("const", (), dtype, (), float(value).hex())


def truth(value: bool) -> Node:
    return const(value, torch.bool)


def constant_of(node: Node) -> float | None:
    """The number in a constant, or in each element of a filled tensor."""
    scalar = node.args[0] if node.op == "full" else node
    return float.fromhex(scalar.detail) if scalar.op == "const" else None


def _compute(op: str, dtype: torch.dtype, operands: Iterable[float]) -> float:
    value = float(HOST_OPS[op][0](*operands))
    if dtype is torch.float32:
        return ctypes.c_float(value).value
    return value if dtype is torch.float64 else float(bool(value) if dtype is torch.bool else int(value))


def evaluate(node: Node, value_of: Callable[[Node], float | None]) -> float | None:
    """It is None if `value_of` does not know a leaf, or the arithmetic fails."""
    values: dict[Node, float | None] = {}
    for each in () if node.on_device else in_order([node]):
        operands = [value for arg in each.args if (value := values[arg]) is not None]
        values[each] = value_of(each) if each.op == "get" else constant_of(each)
        # These let `0 % k` be known without `k`.
        if each.op == "where" and (condition := values[each.args[0]]) is not None:
            values[each] = values[each.args[1 if condition else 2]]
        elif (each.op == "fmod" or (each.op, each.args and each.args[0].op) == ("mul", "fmod")) and values[
            each.args[0]
        ] == 0:
            values[each] = 0
        if each.args and len(operands) == len(each.args):
            with contextlib.suppress(ArithmeticError, ValueError):
                values[each] = _compute(each.op, each.dtype, operands)
    return values.get(node)


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that the results need, each after its arguments."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(list(results))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            pending.append((node, True))
            pending += [(arg, False) for arg in reversed(node.args) if arg not in done]
    return list(done)


def leaves_of(results: Iterable[Node]) -> list[Node]:
    return [node for node in in_order(results) if node.op == "get"]


@functools.lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def memory_order(shape: Shape, strides: Shape) -> Shape | None:
    """The axes from the outermost to the innermost, or None if the elements have gaps or overlap."""
    if all(size == 1 or one == other for size, one, other in zip(shape, strides, row_major(shape), strict=True)):
        return tuple(range(len(shape)))
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    expected = row_major(tuple(shape[axis] for axis in order))
    is_dense = all(shape[axis] == 1 or strides[axis] == stride for axis, stride in zip(order, expected, strict=True))
    return order if is_dense else None


@functools.lru_cache(maxsize=4096)
def _broadcast(one: Shape, other: Shape) -> Shape:
    rank = max(len(one), len(other))
    pairs = list(zip((1,) * (rank - len(one)) + one, (1,) * (rank - len(other)) + other, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise RuntimeError(f"the shapes {list(one)} and {list(other)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def full(scalar: Node, shape: Shape) -> Node:
    return make("full", (scalar,), scalar.dtype, shape) if shape else scalar


def view(source: Node, shape: Shape, strides: Shape | None = None, offset: int = 0) -> Node:
    """`strides` and `offset` count elements in the source's memory."""
    if strides is not None and (0 in shape or memory_order(shape, strides) == tuple(range(len(shape)))):
        strides = None
    if source.op == "view":
        source, offset = source.args[0], offset + source.detail
    if shape == source.shape and strides is None and not offset:
        return source
    if source.op == "full" or not source.shape:
        return full(source.args[0] if source.op == "full" else source, shape)
    return make("view", (source,), source.dtype, shape, offset, strides)


def contiguous(node: Node) -> Node:
    return node if node.strides is None else make("clone", (node,), node.dtype, node.shape)


def permuted(node: Node, order: Shape) -> Node:
    strides = node.strides or row_major(node.shape)
    return view(node, tuple(node.shape[axis] for axis in order), tuple(strides[axis] for axis in order))


def expanded(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    extra = len(node.shape) - len(shape)
    if _broadcast(node.shape, shape) != (1,) * extra + shape:
        raise RuntimeError(f"a result of shape {list(node.shape)} does not fit a tensor of shape {list(shape)}")
    pairs = zip(node.shape, node.strides or row_major(node.shape), strict=True)
    strides = (0,) * -extra + tuple(0 if size == 1 else stride for size, stride in pairs)
    return view(node, shape, strides[len(strides) - len(shape) :])


def pointwise(op: str, *args: Node, dtype: torch.dtype | None = None) -> Node:
    """The operands have one dtype, apart from the condition of a "where", and broadcast."""
    dtype = dtype or (torch.bool if op in COMPARISONS else args[-1].dtype)
    shape: Shape = ()
    is_strided, is_constant = False, op in HOST_OPS and dtype in HOST_DTYPES
    for arg in args:
        if arg.shape and arg.shape != shape:
            shape = _broadcast(shape, arg.shape) if shape else arg.shape
        is_strided = is_strided or arg.strides is not None
        is_constant = is_constant and arg.op == "const"
    if is_constant:
        with contextlib.suppress(ArithmeticError, ValueError):
            return const(_compute(op, dtype, [float.fromhex(arg.detail) for arg in args]), dtype)
    if is_strided and len(layouts := {(arg.shape, arg.strides) for arg in args if arg.shape}) == 1:
        # As in PyTorch, the result keeps the order of transposed operands. So it can stay on their shards.
        strides = layouts.pop()[1]
        if strides is not None and (order := memory_order(shape, strides)) is not None:
            operands = (permuted(arg, order) if arg.shape else arg for arg in args)
            return view(pointwise(op, *operands, dtype=dtype), shape, strides)
    if shape and shape[0] == 1 and math.prod(shape) == 1 and all(arg.op == "full" or not arg.shape for arg in args):
        return full(pointwise(op, *(view(arg, ()) for arg in args), dtype=dtype), shape)
    return make(op, args, dtype, shape)


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype is dtype:
        return node
    if node.op == "full":
        return full(cast(node.args[0], dtype), node.shape)
    if node.op == "const" and constant_of(node) in (0, 1):
        return const(float.fromhex(node.detail), dtype)
    is_widened = (
        node.op == "cast" and node.dtype.is_floating_point and node.args[0].dtype.itemsize < node.dtype.itemsize
    )
    if is_widened and node.args[0].dtype is dtype:
        return node.args[0]
    return pointwise("cast", node, dtype=dtype)


def where(condition: Node, one: Node, other: Node) -> Node:
    if condition.op == "const" and one.shape == other.shape:
        return one if constant_of(condition) else other
    if one is other and not condition.shape:
        return one
    if one.dtype is torch.bool and not (condition.shape or one.shape or other.shape):
        if one.op == "const":
            return either(condition, other) if constant_of(one) else both(negated(condition), other)
        if other.op == "const":
            return either(negated(condition), one) if constant_of(other) else both(condition, one)
    return pointwise("where", condition, one, other)


def negated(condition: Node) -> Node:
    return condition.args[0] if condition.op == "logical_not" else pointwise("logical_not", condition)


def both(one: Node, other: Node) -> Node:
    """For 0-d truth values, as is `either`."""
    for known, rest in ((one, other), (other, one)):
        if known.op == "const":
            return rest if constant_of(known) else known
    return one if one is other else pointwise("logical_and", one, other)


def either(one: Node, other: Node) -> Node:
    for known, rest in ((one, other), (other, one)):
        if known.op == "const":
            return known if constant_of(known) else rest
    return one if one is other else pointwise("logical_or", one, other)


def reduction(op: str, node: Node, dims: Sequence[int], keepdim: bool) -> Node:
    """A "sum", an "amax" or an "amin" over `dims`, which are sorted and not negative."""
    kept = [(axis, size) for axis, size in enumerate(node.shape) if keepdim or axis not in dims]
    shape = tuple(1 if axis in dims else size for axis, size in kept)
    if all(node.shape[axis] == 1 for axis in dims):
        return view(contiguous(node), shape)
    if len(dims) == len(node.shape) and node.strides and (order := memory_order(node.shape, node.strides)):
        node = permuted(node, order)
    return make(op, (node,), node.dtype, shape, (tuple(dims), keepdim))
