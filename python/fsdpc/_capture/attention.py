"""The device-neutral operator pair that stands for scaled dot-product attention.

Left alone, attention would be traced as a CPU-only operator or, with dropout, as
a plain softmax. These operators have shapes here and kernels in the runtime.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError

# A query sees only the keys of its own group, and from `window_before` keys before it to `window_after` after it.
_OPTIONS = (
    "Tensor? mask, float dropout, bool causal, float scale, "
    "Tensor? query_groups=None, Tensor? key_groups=None, SymInt? window_before=None, SymInt? window_after=None"
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

torch.library.define(
    "fsdpc::attention",
    f"(Tensor query, Tensor key, Tensor value, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
torch.library.define(
    "fsdpc::attention_backward",
    "(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"Tensor seed, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)


def _token_major(like: Tensor, width: int) -> Tensor:
    """[batch, heads, tokens, width] with heads adjacent, so that merging them copies nothing."""
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, width).transpose(1, 2)


def _forward_shapes(query: Tensor, _key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    seed = query.new_empty((), dtype=torch.int64)
    return _token_major(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32), seed


def _backward_shapes(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(_token_major(tensor, tensor.shape[3]) for tensor in (query, key, value))


torch.library.register_fake("fsdpc::attention", _forward_shapes)
torch.library.register_fake("fsdpc::attention_backward", _backward_shapes)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        groups: Tensor | None,
        *options: object,
    ) -> Any:
        out, logsumexp, seed = torch.ops.fsdpc.attention(query, key, value, mask, *options, groups, groups)
        ctx.save_for_backward(query, key, value, out, logsumexp, seed, mask, groups)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise CaptureError(
                "attention has no second derivative, unless it runs under "
                "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), as in PyTorch"
            )
        *saved, groups = ctx.saved_tensors
        gradients = torch.ops.fsdpc.attention_backward(*grads, *saved, *ctx.options, groups, groups)
        return *gradients, None, None, *(None for _ in ctx.options)


def _fits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    if query.dtype not in _DTYPES or any(t.dim() != 4 or t.dtype != query.dtype for t in (query, key, value)):
        return False
    if mask is not None and (mask.requires_grad or mask.dtype not in (torch.bool, torch.float32, query.dtype)):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
    return bool(
        heads_fit
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and query.shape[3] == key.shape[3]
    )


def _dense_mask(groups: Tensor, mask: Tensor | None, is_causal: bool, rank: int) -> Tensor:
    """One mask for scores of this rank that hides what the groups, the mask and causality do."""
    visible = groups[:, :, None] == groups[:, None, :]
    if is_causal:
        visible = visible.tril()
    for _ in range(rank - 3):
        visible = visible.unsqueeze(1)
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    groups: Tensor | None = None,
) -> Any:
    """PyTorch's function of this name. What the kernel does not cover becomes plain operators.

    `groups` is int64 [batch, tokens], for queries and keys alike. A query sees only the keys of its own group.
    """
    # This runs above autocast, and so does its part.
    if torch.is_autocast_enabled("cpu"):
        narrow = torch.get_autocast_dtype("cpu")
        query, key, value = (t.to(narrow) if t.dtype in _DTYPES else t for t in (query, key, value))
    # The flag is that of all devices; `sdpa_kernel(MATH)` clears it.
    if not torch.backends.cuda.flash_sdp_enabled() or not _fits_kernel(query, key, value, attn_mask, enable_gqa):
        if groups is not None:
            attn_mask, is_causal = _dense_mask(groups, attn_mask, is_causal, query.dim()), False
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    if groups is not None:
        groups = groups.expand(query.shape[0], query.shape[2])
    if scale is None:
        scale = 1 / math.sqrt(query.shape[3])
    options = float(dropout_p), bool(is_causal), float(scale)
    return Attention.apply(query, key, value, attn_mask, groups, *options)
