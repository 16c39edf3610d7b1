"""The parts of an update that concern only the rows of a table which the step has looked up."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._model.tables import MARKS_AT_MOST, Table
from ..data.intercept import intercepted
from ..lookups import renormed


@torch.no_grad()
def take_marks(weight: Tensor, table: Table) -> Tensor:
    """Says which elements were looked up, and does to them what `max_norm` has done in PyTorch's forward."""
    assert weight.grad is not None
    is_looked_up = weight.grad != 0
    weight.grad = torch.where(weight.grad.abs() < MARKS_AT_MOST, 0.0, weight.grad)
    if table.max_norm is not None:
        weight.copy_(torch.where(is_looked_up, renormed(weight, table.max_norm, table.norm_type), weight))
    return is_looked_up


def sparse_adam_on_rows(looked_up: Mapping[int, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Has `SparseAdam` take dense gradients. `looked_up` has the masks of the sparse tables, by their ids."""

    def step(optimizer: torch.optim.Optimizer, _closure: None = None) -> None:
        for group in optimizer.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if id(weight) not in looked_up:
                    raise RuntimeError(
                        "it takes only the weights of an nn.Embedding or nn.EmbeddingBag with sparse=True"
                    )
                _step(weight, looked_up[id(weight)], optimizer.state[weight], group)

    return intercepted(inspect.unwrap(torch.optim.SparseAdam.step), step)


def _step(weight: Tensor, mask: Tensor, state: dict[str, Any], group: Mapping[str, Any]) -> None:
    assert weight.grad is not None
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    gradient = -weight.grad if group["maximize"] else weight.grad
    mean, square, (first, second) = state["exp_avg"], state["exp_avg_sq"], group["betas"]
    mean.add_(torch.where(mask, (gradient - mean) * (1 - first), 0.0))
    square.add_(torch.where(mask, (gradient * gradient - square) * (1 - second), 0.0))
    rate = group["lr"] * (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
    weight.sub_(torch.where(mask, mean / (square.sqrt() + group["eps"]) * rate, 0.0))
