"""Decomposes ATen's reductions into sums, maxima and minima, which the compiler can take over shards.

Each function takes the arguments of its namesake, with a node for each tensor, and may decline with None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from . import nodes
from .elementwise import working_dtype
from .nodes import Node, cast, const, pointwise

Dims = int | Sequence[int] | None

_PAIRWISE = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def _axes(value: Node, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(value.shape))
    if any(not -len(value.shape) <= each < len(value.shape) for each in dims) and value.shape:
        raise IndexError(f"a tensor of shape {list(value.shape)} has no dimension {dim}")
    return sorted({each % len(value.shape) for each in dims}) if value.shape else []


def _count(value: Node, dim: Dims) -> int:
    return math.prod(value.shape[axis] for axis in _axes(value, dim))


def _reduced(op: str, value: Node, dim: Dims, keepdim: bool, term: Callable[[Node], Node]) -> Node:
    if value.op != "call" or value.detail.name != "aten.stack" or len(value.shape) != 1:
        return nodes.reduction(op, term(value), _axes(value, dim), keepdim)
    # A global norm stacks the parameters' norms. Every rank has those, so no tensor is needed.
    terms = [term(cast(each, value.dtype)) for each in value.args]
    while len(terms) > 1:
        pairs = [terms[at : at + 2] for at in range(0, len(terms), 2)]
        terms = [pointwise(_PAIRWISE[op], *pair) if pair[1:] else pair[0] for pair in pairs]
    return nodes.view(terms[0], (1,) * keepdim)


def _total(value: Node, dim: Dims, keepdim: bool, dtype: torch.dtype) -> Node:
    return _reduced("sum", value, dim, keepdim, lambda each: cast(cast(each, dtype), working_dtype(dtype)))


def _divided(value: Node, count: float) -> Node:
    return pointwise("div", value, cast(const(count), value.dtype))


def _sum(value: Node, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    dtype = dtype or (value.dtype if value.dtype.is_floating_point else torch.int64)
    return cast(_total(value, dim, keepdim, dtype), dtype)


def _mean(value: Node, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node | None:
    dtype = dtype or value.dtype
    return (
        cast(_divided(_total(value, dim, keepdim, dtype), _count(value, dim)), dtype)
        if dtype.is_floating_point
        else None
    )


def _norm(
    value: Node, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Node:
    order, work = 2 if ord is None else ord, working_dtype(dtype or value.dtype)

    def term(each: Node) -> Node:
        each = cast(each, work)
        if order == 2:
            return pointwise("mul", each, each)
        if order == 0:
            return cast(pointwise("ne", each, const(0, work)), work)
        size = pointwise("abs", each)
        return size if order == 1 or math.isinf(order) else pointwise("pow", size, const(order, work))

    result = _reduced({math.inf: "amax", -math.inf: "amin"}.get(order, "sum"), value, dim, keepdim, term)
    if order not in (0, 1, math.inf, -math.inf):
        result = pointwise("sqrt", result) if order == 2 else pointwise("pow", result, cast(const(1 / order), work))
    return cast(result, dtype or value.dtype)


def _extreme(op: str) -> Callable[..., Node]:
    def formula(value: Node, dim: Dims = None, keepdim: bool = False) -> Node:
        work = torch.float32 if value.dtype is torch.bool else working_dtype(value.dtype)
        return cast(_reduced(op, value, dim, keepdim, lambda each: cast(each, work)), value.dtype)

    return formula


def _quantifier(op: str) -> Callable[..., Node | None]:
    def formula(value: Node, dim: Dims = None, keepdim: bool = False) -> Node | None:
        if dim == [] or value.dtype is torch.uint8:
            return None
        return _extreme(op)(cast(value, torch.bool), dim, keepdim)

    return formula


def _spread(is_root: bool, with_mean: bool) -> Callable[..., Node | tuple[Node, Node]]:
    def formula(
        value: Node, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Node | tuple[Node, Node]:
        work, count = working_dtype(value.dtype), _count(value, dim)
        mean = _divided(_total(value, dim, True, work), count)
        offsets = pointwise("sub", cast(value, work), mean)
        squares = _total(pointwise("mul", offsets, offsets), dim, keepdim, work)
        variance = _divided(squares, max(0, count - (1 if correction is None else correction)))
        result = cast(pointwise("sqrt", variance) if is_root else variance, value.dtype)
        return (result, cast(nodes.view(mean, result.shape), value.dtype)) if with_mean else result

    return formula


def _product(one: Node, other: Node) -> Node:
    return pointwise("mul", cast(one, working_dtype(one.dtype)), cast(other, working_dtype(one.dtype)))


def _dot(one: Node, other: Node) -> Node | None:
    if one.dtype is not other.dtype or one.shape != other.shape or len(one.shape) != 1:
        return None
    return cast(_sum(_product(one, other)), one.dtype)


def _outer(one: Node, other: Node) -> Node | None:
    is_outer = one.dtype is other.dtype and one.shape[-1] == other.shape[-2] == 1
    return cast(_product(one, other), one.dtype) if is_outer else None


_NAMED: dict[str, Callable[..., Node | tuple[Node, Node] | None]] = {
    "sum.default sum.dim_IntList": _sum,
    "mean.default mean.dim": _mean,
    "linalg_vector_norm.default norm.Scalar norm.ScalarOpt_dim": _norm,
    "amax.default max.default": _extreme("amax"),
    "amin.default min.default": _extreme("amin"),
    "any.default any.dim any.dims": _quantifier("amax"),
    "all.default all.dim all.dims": _quantifier("amin"),
    "var.correction": _spread(is_root=False, with_mean=False),
    "std.correction": _spread(is_root=True, with_mean=False),
    "var_mean.correction": _spread(is_root=False, with_mean=True),
    "std_mean.correction": _spread(is_root=True, with_mean=True),
    "count_nonzero.default count_nonzero.dim_IntList": lambda value, dim=None: _sum(cast(value, torch.bool), dim),
    "dot.default vdot.default": _dot,
    "mm.default bmm.default": _outer,
}
# By the name of an overload.
REDUCTIONS = {name: formula for names, formula in _NAMED.items() for name in names.split()}
