"""Decomposes PyTorch's pointwise functions into basic operators, with every conversion spelled out.

Each function takes the arguments of its namesake. Any operand may be a number, or a stand-in for one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from . import nodes, scalars
from .nodes import Node, cast, const, pointwise
from .tensors import StandIn, read

Formula = Callable[..., Node | None]


def node_of(value: Any) -> Node:
    return read(value) if type(value) is StandIn else scalars.node_of(value)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def dtype_of_number(value: Any) -> torch.dtype:
    return {bool: torch.bool, int: torch.int64}.get(scalars.kind_of(value)) or torch.get_default_dtype()


def category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


@functools.cache
def _promoted(operands: tuple[tuple[int, torch.dtype], ...]) -> torch.dtype:
    """A 0-d tensor, and after it a number, counts only if it is of a higher category."""
    result = None
    for priority in sorted({priority for priority, _ in operands}):
        dtype = functools.reduce(torch.promote_types, [dtype for each, dtype in operands if each == priority])
        result = dtype if result is None or category(dtype) > category(result) else result
    assert result is not None
    return result


def _common_dtype(*values: Any) -> torch.dtype:
    return _promoted(
        tuple(
            (int(not each.window.shape), each.window.dtype) if type(each) is StandIn else (2, dtype_of_number(each))
            for each in values
        )
    )


def _computed(formula: Callable[..., Node], *values: Any, factor: Any = None, is_real: bool = False) -> Node:
    """As in ATen, 16-bit floats are computed in float32, and `factor` takes no part in promotion."""
    dtype = _common_dtype(*values)
    if is_real and category(dtype) < 2:
        dtype = torch.get_default_dtype()
    work = working_dtype(dtype)
    operands = [cast(cast(node, dtype) if node.shape else node, work) for node in map(node_of, values)]
    return cast(formula(*operands, *([] if factor is None else [cast(node_of(factor), work)])), dtype)


def _times(factor: Node, value: Node) -> Node:
    return value if nodes.constant_of(factor) == 1 else pointwise("mul", value, factor)


def _sum(op: str) -> Formula:
    def formula(input: Any, other: Any, *rest: Any, alpha: Any = 1) -> Node:
        # PyTorch still takes its early form, `add(input, alpha, other)`.
        alpha, other = (other, rest[0]) if rest and type(rest[0]) is StandIn else (rest[0] if rest else alpha, other)
        return _computed(lambda a, b, c: pointwise(op, a, _times(c, b)), input, other, factor=alpha)

    return formula


def _add_combined(op: str) -> Formula:
    def formula(input: Any, tensor1: Any, tensor2: Any, *rest: Any, value: Any = 1) -> Node:
        if rest:
            value, tensor1, tensor2 = tensor1, tensor2, rest[0]
        return _computed(
            lambda a, b, c, d: pointwise("add", a, pointwise(op, _times(d, b), c)),
            input,
            tensor1,
            tensor2,
            factor=value,
        )

    return formula


def _lerp(input: Any, end: Any, weight: Any) -> Node:
    def formula(start: Node, end: Node, weight: Node) -> Node:
        # ATen starts from the nearer end, so that both ends are exact.
        is_near = pointwise("lt", weight, const(0.5, weight.dtype))
        factor = nodes.where(is_near, weight, pointwise("sub", weight, const(1, weight.dtype)))
        return pointwise(
            "add", nodes.where(is_near, start, end), pointwise("mul", pointwise("sub", end, start), factor)
        )

    return _computed(formula, input, end, factor=weight)


def _binary(op: str) -> Formula:
    return lambda input, other: _computed(functools.partial(pointwise, op), input, other)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node | None:
    return None if rounding_mode else _computed(functools.partial(pointwise, "div"), input, other, is_real=True)


def _remainder(input: Any, other: Any) -> Node:
    def formula(a: Node, b: Node) -> Node:
        work = a.dtype if a.dtype.is_floating_point else torch.float64
        return scalars.remainder(cast(a, work), cast(b, work))

    return _computed(formula, input, other)


def _power(input: Any, exponent: Any) -> Node:
    return _computed(functools.partial(pointwise, "pow"), input, exponent)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Node:
    bounds = [(op, bound) for op, bound in (("maximum", min), ("minimum", max)) if bound is not None]

    def formula(value: Node, *limits: Node) -> Node:
        for (op, _), limit in zip(bounds, limits, strict=True):
            value = pointwise(op, value, limit)
        return value

    return _computed(formula, input, *(bound for _, bound in bounds))


def _comparison(op: str) -> Formula:
    def formula(input: Any, other: Any) -> Node:
        dtype = _common_dtype(input, other)
        # A number may lie outside the range of a narrow integer.
        dtype = torch.int64 if category(dtype) == 1 else dtype
        return pointwise(op, cast(node_of(input), dtype), cast(node_of(other), dtype))

    return formula


def _where(condition: Any, input: Any = None, other: Any = None) -> Node | None:
    if input is None:
        return None
    dtype = _common_dtype(input, other)
    return nodes.where(cast(node_of(condition), torch.bool), cast(node_of(input), dtype), cast(node_of(other), dtype))


def _masked_fill(input: StandIn, mask: StandIn, value: Any) -> Node:
    return nodes.where(read(mask), cast(node_of(value), input.window.dtype), read(input))


def _reciprocal(value: Node) -> Node:
    return pointwise("reciprocal", value) if value.on_device else pointwise("div", const(1, value.dtype), value)


def _rsqrt(value: Node) -> Node:
    return pointwise("rsqrt", value) if value.on_device else _reciprocal(pointwise("sqrt", value))


def _unary(formula: Callable[[Node], Node], is_real: bool = False) -> Formula:
    def apply(input: StandIn, **others: Any) -> Node | None:
        return None if others or input.window.dtype.is_complex else _computed(formula, input, is_real=is_real)

    return apply


def _logical(op: str, needs_truth_values: bool = False) -> Formula:
    def formula(*values: Any) -> Node | None:
        if needs_truth_values and _common_dtype(*values) is not torch.bool:
            return None
        return pointwise(op, *(cast(node_of(each), torch.bool) for each in values))

    return formula


def _classified(op: str) -> Formula:
    def formula(input: StandIn) -> Node:
        size = pointwise("abs", cast(read(input), torch.promote_types(input.window.dtype, torch.float32)))
        return pointwise(op, size, size if op == "ne" else const(math.inf, size.dtype))

    return formula


def _reflected(formula: Formula) -> Formula:
    return lambda input, other: formula(other, input)


_NAMED: dict[str, Formula] = {
    "add radd": _sum("add"),
    "sub subtract": _sum("sub"),
    "rsub": lambda input, other, alpha=1: _sum("sub")(other, input, alpha=alpha),
    "mul multiply rmul": _binary("mul"),
    "div divide true_divide truediv": _divide,
    "rdiv rtruediv": _reflected(_divide),
    "remainder mod": _remainder,
    "pow": _power,
    "rpow": _reflected(_power),
    "addcmul": _add_combined("mul"),
    "addcdiv": _add_combined("div"),
    "lerp": _lerp,
    "maximum": _binary("maximum"),
    "minimum": _binary("minimum"),
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "where": _where,
    "masked_fill": _masked_fill,
    "fill": lambda input, value: nodes.full(cast(node_of(value), input.window.dtype), input.window.shape),
    "zero": lambda input: nodes.full(const(0, input.window.dtype), input.window.shape),
    "copy": lambda input, src, non_blocking=False: cast(node_of(src), input.window.dtype),
    "square": _unary(lambda value: pointwise("mul", value, value)),
    "reciprocal": _unary(_reciprocal, is_real=True),
    "rsqrt": _unary(_rsqrt, is_real=True),
    "sign sgn": _unary(functools.partial(pointwise, "sign")),
    **{op: _unary(functools.partial(pointwise, op)) for op in ("neg", "abs", "round", "floor", "ceil", "trunc")},
    **{op: _unary(functools.partial(pointwise, op), is_real=True) for op in nodes.REAL_FUNCTIONS},
    **{op: _comparison(op) for op in nodes.COMPARISONS},
    **{f"logical_{op}": _logical(f"logical_{op}") for op in ("and", "or", "not")},
    "bitwise_and and": _logical("logical_and", needs_truth_values=True),
    "bitwise_or or": _logical("logical_or", needs_truth_values=True),
    "bitwise_not invert": _logical("logical_not", needs_truth_values=True),
    "isnan": _classified("ne"),
    "isinf": _classified("eq"),
    "isfinite": _classified("lt"),
}
FORMULAS = {name: formula for names, formula in _NAMED.items() for name in names.split()}


@functools.cache
def find_formula(name: str) -> tuple[Formula, bool] | None:
    """For the name of a function, a method or an operator: its formula, and whether it works in place."""
    bare = name.strip("_")
    if name.startswith("__") and bare not in FORMULAS and bare.startswith("i") and bare[1:] in FORMULAS:
        return FORMULAS[bare[1:]], True
    is_private = name.startswith("_") and not name.startswith("__")
    return (FORMULAS[bare], name == f"{bare}_") if bare in FORMULAS and not is_private else None
