"""Spells out a classification loss's mean as a sum over a count of labels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional


def _sum_in_float32(func: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
    """In float16, a sum overflows long before the mean does."""
    scores, weight = given["input"], given["weight"]
    if func is functional.cross_entropy and not given["label_smoothing"]:
        func, scores = functional.nll_loss, scores.log_softmax(min(1, scores.dim() - 1))
        given = {key: value for key, value in given.items() if key != "label_smoothing"}
    return func(**{**given, "input": scores.float(), "weight": None if weight is None else weight.float()})


def _against_probabilities(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    """Cross-entropy with class probabilities. Older PyTorch's own reads the sizes, and so fixes them in a trace."""
    if input.shape != target.shape or ignore_index >= 0 or not 0 <= label_smoothing <= 1:
        return functional.cross_entropy(
            input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
    if torch.is_autocast_enabled("cpu"):
        input, target = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (input, target))
    classes = min(1, input.dim() - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[classes]
    terms = input.log_softmax(classes) * target
    if weight is not None:
        terms = terms * weight.view(input.shape[classes], *[1] * (input.dim() - classes - 1))
    losses = -terms.sum(classes)
    return (Tensor.clone, Tensor.mean, Tensor.sum)[_reduction.get_enum(reduction)](losses)


def classification_loss(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """`cross_entropy` or `nll_loss`. A micro-batch without labels has no mean, but it has a sum and a count."""
    call = inspect.signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    legacy = given.pop("size_average"), given.pop("reduce")
    if legacy != (None, None):
        given["reduction"] = _reduction.legacy_get_string(*legacy)
    scores, target, weight = given["input"], given["target"], given["weight"]
    if func is functional.cross_entropy and target.is_floating_point() and torch.__version__ < "2.16":
        return _against_probabilities(**given)
    if given["reduction"] != "mean" or target.is_floating_point():
        return func(**given)
    given["reduction"] = "sum"
    is_widened = scores.dtype == torch.float16 and not torch.is_autocast_enabled("cpu")
    total = _sum_in_float32(func, given) if is_widened else func(**given)
    counted = target != given["ignore_index"]
    count = counted.sum() if weight is None else (weight.take(target * counted).to(total.dtype) * counted).sum()
    mean: Tensor = total / count
    return mean.to(scores.dtype) if is_widened else mean
