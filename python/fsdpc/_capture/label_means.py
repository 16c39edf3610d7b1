"""Spells out a classification loss's mean as a sum over a count of labels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor


def classification_loss(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """`cross_entropy` or `nll_loss`. A micro-batch without labels has no mean, but it has a sum and a count."""
    call = inspect.signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    target, weight = given["target"], given["weight"]
    legacy = given["size_average"] is not None or given["reduce"] is not None
    if given["reduction"] != "mean" or legacy or target.is_floating_point():
        return func(**given)
    total = func(**{**given, "reduction": "sum"})
    counted = target != given["ignore_index"]
    count = counted.sum() if weight is None else (weight.take(target * counted) * counted).sum()
    mean: Tensor = total / count
    vars(mean)["sum_and_count"] = total, count
    return mean
