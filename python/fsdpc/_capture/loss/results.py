"""Reads what a loss function returned."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CaptureError

LossFn = Callable[[Any, Any], Any]


def default_loss(model: nn.Module, batch: Any) -> Any:
    if dataclasses.is_dataclass(batch):
        batch = {each.name: getattr(batch, each.name) for each in dataclasses.fields(batch)}
    output = (
        model(**batch)
        if isinstance(batch, Mapping)
        else model(*batch)
        if isinstance(batch, list | tuple)
        else model(batch)
    )
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        kind = "Tensor" if isinstance(output, Tensor) else type(output).__name__
        raise CaptureError(f"model(**batch) returned a {kind} without a loss; add labels to the batch, or pass loss_fn")
    return loss


@dataclass(frozen=True)
class Result:
    """A float64 scalar. It has a `count` if the user gave it as a sum and a count."""

    number: Tensor
    count: Tensor | None = None


def _scalar(value: object, what: str) -> Tensor:
    if isinstance(value, int | float | torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.float64)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
        raise CaptureError(f"{what} must be one number, but has {found}")
    return value.reshape(()).double()


def results_of(returned: object) -> dict[str, Result]:
    """By name, with "loss" first."""
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if "loss" not in named:
        raise CaptureError(f"the loss function returned the keys {list(named)}, but no 'loss'")
    results = {}
    for name, value in {"loss": None, **named}.items():
        if isinstance(value, tuple | list) and len(value) == 2:
            result = Result(_scalar(value[0], f"the sum of '{name}'"), _scalar(value[1], f"the count of '{name}'"))
        else:
            result = Result(_scalar(value, f"'{name}'"))
        if name == "loss" and result.count is not None and result.count.requires_grad:
            raise CaptureError("the count of 'loss' depends on the parameters; detach it, or return the mean")
        results[str(name)] = result
    return results
