"""Corrects the results in which fake tensors differ from PyTorch's real kernels. The runtime refuses a difference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._meta_registrations import _create_grouped_mm_output_tensor
from torch._ops import OpOverload

aten = torch.ops.aten

_BAGS = (aten._embedding_bag, aten._embedding_bag_forward_only)
# The mode of an embedding bag that adds its rows.
_SUM = 0
_NORMS = (
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
)
# Given several dtypes, these yield that of the argument with this number, where fake tensors promote.
_DTYPE_OF_ARGUMENT = {
    aten.huber_loss: 0,
    aten.huber_loss_backward: 1,
    aten.mse_loss_backward: 1,
    aten.smooth_l1_loss_backward: 1,
    aten.soft_margin_loss: 0,
    aten.soft_margin_loss_backward: 1,
}
# The real kernels of these take one dtype. Fake tensors may promote, and the step would fail only when it runs.
_ONE_DTYPE = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.convolution)


def refuses_dtypes(op: OpOverload, args: Sequence[Any]) -> bool:
    """Whether the real kernel fails on this mix of float32 and bfloat16. A norm takes it only as float32 parameters."""
    if op.overloadpacket not in _ONE_DTYPE + _NORMS or "dtype" in op._overloadname:
        return False
    dtypes = [each.dtype for each in args if isinstance(each, Tensor)]
    return {torch.float32, torch.bfloat16} <= set(dtypes) and (
        op.overloadpacket in _ONE_DTYPE or torch.bfloat16 in dtypes[1:]
    )


def _skips_bag_numbers(
    weight: Tensor,
    _indices: Tensor,
    _offsets: Tensor,
    _scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    _sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    _include_last_offset: bool = False,
    padding_idx: int = -1,
) -> bool:
    """Whether an embedding bag takes the CPU's fast path, which fake tensors know for float32 and float16 only."""
    is_dense = weight.stride(1) == 1 and (per_sample_weights is None or per_sample_weights.stride(0) == 1)
    return weight.dtype == torch.bfloat16 and mode == _SUM and padding_idx < 0 and is_dense


def _grouped_matmul(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Any:
    if a.dtype != b.dtype or bias is not None:
        return aten._grouped_mm.default(a, b, offs, bias, out_dtype)
    return _create_grouped_mm_output_tensor(a, b, offs, out_dtype)


def as_real_kernel_yields(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the operator on fake tensors."""
    # Before PyTorch 2.14, fake tensors refuse the other dtypes that the real kernel takes.
    if op is aten._grouped_mm.default and args[0].dtype != torch.bfloat16 and torch.__version__ < "2.14":
        return _grouped_matmul(*args, **kwargs)
    result = op(*args, **kwargs)
    if op.overloadpacket in _DTYPE_OF_ARGUMENT:
        return result.to(args[_DTYPE_OF_ARGUMENT[op.overloadpacket]].dtype)
    if op.overloadpacket is aten.native_group_norm_backward and result[0] is not None:
        return result[0].to(args[1].dtype), *result[1:]
    if op.overloadpacket in _BAGS and _skips_bag_numbers(*args):
        return result[0], result[1].new_empty(0), *result[2:]
    # A norm with float32 parameters keeps its mean and deviation in float32.
    if op.overloadpacket in _NORMS and any(getattr(each, "dtype", None) == torch.float32 for each in args):
        return result[0], *(statistic.float() for statistic in result[1:])
    return result
