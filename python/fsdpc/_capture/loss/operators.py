"""What the analysis of a loss knows about ATen's operators."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import schemas
from ..graph import Call, Size, Value
from ..schemas import argument_of as argument_of
from ..schemas import is_pointwise as is_pointwise

# Linear in all tensors together, apart from a condition.
_ADDITIVE = frozenset(
    {"add", "sub", "rsub", "cat", "stack", "where", "masked_fill", "copy", "as_strided_scatter"}
    | {"neg", "clone", "_to_copy", "sum", "mean", "lerp"}
)
_CONTRACTIONS = frozenset({"dot", "vdot", "mv", "mm", "bmm"})
# With a `reduction`, these average over the elements of their first argument, over its rows, or over the labels.
_LOSSES = frozenset(
    {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
_LOSSES_OF_ROWS = frozenset({"multi_margin_loss", "multilabel_margin_loss_forward"})
_LOSSES_OF_LABELS = frozenset({"nll_loss_forward", "nll_loss2d_forward"})
_MEAN, _SUM = 1, 2
_GATES = frozenset({"_softmax", "sigmoid", "topk", "sort", "argmax"})
_LOOKUPS = frozenset({"index", "index_select", "gather", "take", "embedding"})
_HISTOGRAMS = frozenset({"index_add", "scatter_add", "index_put", "histc"})
_SUMMARIES = frozenset({"any", "all", "var", "std"})


def name_of(call: Call) -> str:
    """A number over a tensor counts as the tensor's reciprocal, as which `2 / x` is traced."""
    name = schemas.name_of(call)
    return "reciprocal" if name == "div" and not isinstance(call.arguments[0], Value) else name


def elements_of(value: Value) -> Size:
    return math.prod(value.type.sizes)


def ignores_values(call: Call) -> bool:
    return name_of(call).endswith("_like") or name_of(call).startswith("new_")


def condition_of(call: Call) -> object:
    """The operand that chooses among the others, if there is one."""
    position = {"where": 0, "masked_fill": 1, "lerp": 2}.get(name_of(call))
    return None if position is None else call.arguments[position]


def is_additive(call: Call) -> bool:
    truncates = any(v.type.dtype.is_floating_point for v in call.operands()) and not all(
        value.type.dtype.is_floating_point for value in call.results
    )
    return name_of(call) in _ADDITIVE and not truncates


def adds_number(call: Call) -> bool:
    """Whether an additive call brings in a number other than 0, besides its tensors."""
    position = {"add": 1, "sub": 1, "rsub": 1, "masked_fill": 2}.get(name_of(call))
    return position is not None and not isinstance(call.arguments[position], Value) and call.arguments[position] != 0


def is_division(call: Call) -> bool:
    return name_of(call) == "div" and len(call.arguments) == 2


def is_scaling(call: Call) -> bool:
    return name_of(call) == "mul" or is_division(call)


def is_product(call: Call) -> bool:
    return is_scaling(call) or name_of(call) in _CONTRACTIONS


def is_shift(call: Call) -> bool:
    return name_of(call) in ("add", "sub", "rsub")


def is_gate(call: Call) -> bool:
    """Whether it turns scores into a router's probabilities or choices."""
    return name_of(call) in _GATES or call.operator == "aten.max.dim"


def is_ranking(call: Call) -> bool:
    return name_of(call) in ("sort", "topk")


def takes_labels(call: Call) -> bool:
    """Whether the second tensor of the call is a target for the first."""
    return name_of(call) in _LOSSES | _LOSSES_OF_ROWS | _LOSSES_OF_LABELS | {"gather"}


def is_lookup(call: Call) -> bool:
    """Whether the first operand is a table, and the others are indices into it."""
    return name_of(call) in _LOOKUPS


def is_histogram(call: Call) -> bool:
    return name_of(call) in _HISTOGRAMS


def is_summary(call: Call) -> bool:
    """Whether it is a reduction that is no sum, but follows from sums."""
    return name_of(call) in _SUMMARIES and not call.operands()[0].type.dtype.is_complex


def may_reduce(call: Call) -> bool:
    names = _HISTOGRAMS | _SUMMARIES | {"amax", "amin", "max", "min", "linalg_vector_norm"}
    return name_of(call) in names or reduction_of(call) is not None


def axes_of(call: Call) -> list[int]:
    """Those of its first operand that a reduction is over."""
    rank = len(call.operands()[0].type.sizes)
    return [axis % rank for axis in argument_of(call, "dim") or range(rank) if rank]


def count_in_derivative(call: Call) -> Size | None:
    """What the call divides by, if it is the derivative of a loss's mean."""
    name = name_of(call)
    is_derivative = name.endswith("_backward") and name.removesuffix("_backward") in _LOSSES | _LOSSES_OF_ROWS
    if not is_derivative or argument_of(call, "reduction") != _MEAN:
        return None
    return math.prod(call.results[0].type.sizes[: -1 if name.removesuffix("_backward") in _LOSSES_OF_ROWS else None])


def is_over_labels(call: Call) -> bool:
    return name_of(call) in _LOSSES_OF_LABELS


def fill_position(call: Call) -> int | None:
    """Where the number stands of which the call makes a tensor."""
    return {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2}.get(name_of(call))


@dataclass(frozen=True)
class Reduction:
    """A sum or, with a `count` of what it averages, a mean."""

    count: Size | Value | None = None


def reduction_of(call: Call) -> Reduction | None:
    name = name_of(call)
    if name in ("sum", "nansum", "count_nonzero", "trace", *_CONTRACTIONS):
        return Reduction()
    if name == "linalg_vector_norm":
        return Reduction() if argument_of(call, "ord") == 1 else None
    if name == "mean":
        sizes = call.operands()[0].type.sizes
        return Reduction(math.prod(sizes[axis] for axis in argument_of(call, "dim") or range(len(sizes))))
    if name not in _LOSSES | _LOSSES_OF_ROWS | _LOSSES_OF_LABELS or argument_of(call, "reduction") not in (_MEAN, _SUM):
        return None
    if argument_of(call, "reduction") == _SUM:
        return Reduction()
    if name in _LOSSES_OF_LABELS:
        return Reduction(call.results[1])
    return Reduction(math.prod(call.operands()[0].type.sizes[: -1 if name in _LOSSES_OF_ROWS else None]))
