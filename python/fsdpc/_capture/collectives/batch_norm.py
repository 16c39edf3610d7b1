"""Batch normalisation with the statistics of all ranks' samples."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .exchange import STATISTICS, exchange


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _summed(*sums: Tensor) -> tuple[Tensor, ...]:
    """Over the ranks, in one collective."""
    return exchange(torch.stack([each.double() for each in sums]), STATISTICS, ranks=0).unbind()


class _Normalize(torch.autograd.Function):
    """Also yields the mean, the variance and the number of elements in a channel."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, epsilon: float) -> Any:
        axes = [0, *range(2, input.dim())]
        own = torch.full((input.shape[1],), input.numel() // input.shape[1], dtype=torch.float64)
        # Deviations from the rank's own mean keep the variance exact where the mean is large.
        center = input.sum(axes) / own.clamp_min(1).to(input.dtype)
        squares = (input - _per_channel(center, input)).square().sum(axes)
        count, total, squares = _summed(own, center * own, squares + center.double().square() * own)
        mean = total / count
        variance = (squares / count - mean.square()).clamp_min(0)
        scale = _per_channel((variance + epsilon).rsqrt().to(input.dtype), input)
        normal = (input - _per_channel(mean.to(input.dtype), input)) * scale
        ctx.save_for_backward(input, mean.to(input.dtype), scale, count)
        ctx.mark_non_differentiable(mean, variance, count)
        return normal, mean, variance, count

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gradient, (input, mean, scale, count) = gradients[0], ctx.saved_tensors
        axes, normal = [0, *range(2, input.dim())], (input - _per_channel(mean, input)) * scale
        sums = _summed(gradient.sum(axes), (gradient * normal).sum(axes))
        shift, slope = (_per_channel((each / count).to(input.dtype), input) for each in sums)
        return (gradient - shift - normal * slope) * scale, None


def synchronized_batch_norm(module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """In training mode."""
    module._check_input_dim(input)
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    normal, mean, variance, count = _Normalize.apply(wide, module.eps)
    if module.track_running_stats:
        assert module.running_mean is not None
        assert module.running_var is not None
        assert module.num_batches_tracked is not None
        module.num_batches_tracked.add_(1)
        share = 1 / module.num_batches_tracked.double() if module.momentum is None else module.momentum
        for running, new in ((module.running_mean, mean), (module.running_var, variance * count / (count - 1))):
            running.copy_(running * (1 - share) + new * share)
    if module.weight is not None:
        normal = normal * _per_channel(module.weight, input)
    if module.bias is not None:
        normal = normal + _per_channel(module.bias, input)
    result: Tensor = normal.to(input.dtype)
    return result
