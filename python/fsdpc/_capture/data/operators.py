"""The operators that fake tensors cannot run on computed sizes, or for which they make up sizes of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.nn import _reduction
from torch.utils._sympy.functions import FloorDiv

from ..graph import Origin, computed_in, to_size
from .sizes import ComputedSizes

aten = torch.ops.aten

_SPLITS = (aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)


def has_computed(*items: object) -> bool:
    return any(isinstance(item, torch.SymInt) and computed_in(to_size(item)) for item in items)


def _sliced(tensor: Tensor, axis: int, first: Any, length: Any, step: int = 1) -> Tensor:
    """Without a `length`, the axis is dropped."""
    axis %= tensor.dim()
    sizes, strides = list(tensor.shape), list(tensor.stride())
    offset = tensor.storage_offset() + first * strides[axis]
    sizes[axis : axis + 1] = [] if length is None else [length]
    strides[axis : axis + 1] = [] if length is None else [strides[axis] * step]
    return tensor.as_strided(sizes, strides, offset)


def _is_quotient(size: Any) -> bool:
    """Whether it divides by something that may be 0."""
    divisions = size.node.expr.atoms(FloorDiv) if isinstance(size, torch.SymInt) else ()
    return any(each.divisor.has(FloorDiv) or computed_in(each.divisor) for each in divisions)


def _without_quotients(view: OpOverload, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """What -1 stands for is a constant, if the sizes around it are right."""
    result: Tensor = view(tensor, shape)
    if any(map(_is_quotient, result.shape)):
        result = view(tensor, [int(size) if _is_quotient(size) else size for size in result.shape])
    return result


def run_on_computed_sizes(op: OpOverload, arguments: Sequence[Any], sizes: ComputedSizes, origin: Origin) -> Any:
    """The fake result, or None if fake tensors can give it."""
    if op is aten.slice.Tensor:
        tensor, axis, start, end, step = arguments
        if has_computed(tensor.shape[axis], start, end):
            return _sliced(tensor, axis, *sizes.window(tensor.shape[axis], start, end, step, origin), step)
    elif op is aten.select.int:
        tensor, axis, index = arguments
        if has_computed(tensor.shape[axis], index):
            return _sliced(tensor, axis, sizes.index(tensor.shape[axis], index, origin), None)
    elif op in (aten.view.default, aten._unsafe_view.default):
        return _without_quotients(op, *arguments)
    elif op in _SPLITS:
        sizes.bound_parts(arguments[1], arguments[0].shape[arguments[2]])
    elif op is aten._local_scalar_dense.default:
        # The function mode reads these where the model's code asks. Inside PyTorch's functions nothing can follow them.
        tensor = arguments[0]
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        if not is_integer and tensor.constant is None:
            raise DataDependentOutputException(op)
    elif op is aten._ctc_loss.Tensor:
        frames, samples, _ = arguments[0].shape
        states = sizes.env.create_unbacked_symint()
        sizes.env.take_as_known(to_size(states) >= 1)
        return arguments[0].new_empty(samples), arguments[0].new_empty(samples, frames, states)
    elif op is aten._ctc_loss_backward.Tensor:
        return arguments[1].new_empty(arguments[1].shape)
    return None


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's function of this name, whose derivative would fix the sizes."""
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    values, chosen = torch.broadcast_tensors(torch.atleast_1d(input), mask)
    selected: Tensor = values[chosen]
    return selected


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """PyTorch's function of this name, which would read the lengths before it calls its kernel."""
    is_single = log_probs.dim() == 2
    if torch.is_autocast_enabled("cpu"):
        log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    frames, labels = (
        (each if isinstance(each, Tensor) else torch.tensor(each)).long().reshape(-1)
        for each in (input_lengths, target_lengths)
    )
    batched = log_probs.unsqueeze(1) if is_single else log_probs
    losses: Tensor = aten._ctc_loss.Tensor(batched, targets, frames, labels, blank, zero_infinity)[0]
    if zero_infinity:
        losses = losses.masked_fill(losses == float("inf"), 0)
    kind = _reduction.get_enum(reduction) if isinstance(reduction, str) else reduction
    if kind == _reduction.get_enum("mean"):
        return (losses / labels.clamp_min(1).to(losses.dtype)).mean()
    return losses.sum() if kind or is_single else losses
