"""Finds hooks and custom functions whose backward is not linear in the gradient, as one that clips it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..graph import EXCHANGE, Call, Node, Value, View
from . import operators

_NONLINEAR_REDUCTIONS = frozenset(
    {"amax", "amin", "aminmax", "argmax", "argmin", "kthvalue", "max", "median", "min", "mode", "prod", "sort", "topk"}
    | {"std", "std_mean", "var", "var_mean", "norm", "linalg_vector_norm", "renorm", "logsumexp", "_softmax"}
    | {"all", "any", "count_nonzero", "native_layer_norm"}
)
_FILLS = frozenset({"zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided"})


def _is_zero(call: Call) -> bool:
    position = operators.fill_position(call)
    return operators.name_of(call) in _FILLS or (position is not None and call.arguments[position] == 0)


def _is_linear(call: Call, gradients: set[Value], zeros: set[Value]) -> bool:
    name, operands, condition = operators.name_of(call), call.operands(), operators.condition_of(call)
    if name in ("copy", "as_strided_scatter"):
        return True
    if operators.is_additive(call):
        addends = [operand for operand in operands if operand is not condition]
        is_affine = operators.adds_number(call) or any(v not in gradients and v not in zeros for v in addends)
        return not is_affine and not (isinstance(condition, Value) and condition in gradients)
    if operators.is_product(call):
        factors = [operand for operand in operands if operand in gradients]
        return len(factors) == 1 and (factors[0] is operands[0] or not operators.is_division(call))
    if "backward" in name:
        return True
    return not operators.is_pointwise(call) and name not in _NONLINEAR_REDUCTIONS and name != "_to_copy"


def nonlinear_calls(nodes: Sequence[Node], seed: Value) -> Iterator[Call]:
    """Among the `nodes` of a backward pass. PyTorch's own derivatives are linear."""
    gradients = {seed}
    zeros: set[Value] = set()
    for node in nodes:
        if isinstance(node, View):
            for values in (gradients, zeros):
                values.update([node.result] if node.source in values else ())
        elif isinstance(node, Call) and node.operator == EXCHANGE and node.operands()[0] in zeros:
            # The rank only receives.
            gradients.update(node.results)
        elif isinstance(node, Call) and _is_zero(node):
            zeros.update(node.results)
        elif (
            isinstance(node, Call) and not operators.ignores_values(node) and not gradients.isdisjoint(node.operands())
        ):
            gradients.update(node.results)
            if node.autograd.user_line is not None and not _is_linear(node, gradients, zeros):
                yield node
