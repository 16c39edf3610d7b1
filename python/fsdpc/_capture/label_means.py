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


def classification_loss(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """`cross_entropy` or `nll_loss`. A micro-batch without labels has no mean, but it has a sum and a count."""
    call = inspect.signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    legacy = given.pop("size_average"), given.pop("reduce")
    if legacy != (None, None):
        given["reduction"] = _reduction.legacy_get_string(*legacy)
    scores, target, weight = given["input"], given["target"], given["weight"]
    if given["reduction"] != "mean":
        return func(**given)
    if target.is_floating_point():
        # Older PyTorch's own mean over class probabilities fixes the number of samples.
        return func(**{**given, "reduction": "none"}).mean()
    given["reduction"] = "sum"
    is_widened = scores.dtype == torch.float16 and not torch.is_autocast_enabled("cpu")
    total = _sum_in_float32(func, given) if is_widened else func(**given)
    counted = target != given["ignore_index"]
    count = counted.sum() if weight is None else (weight.take(target * counted).to(total.dtype) * counted).sum()
    mean: Tensor = total / count
    return mean.to(scores.dtype) if is_widened else mean
