"""Brings each form of loss to a sum and a count, whose ratio is taken over the global batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CaptureError
from .backward import Gradients
from .graph import BackwardStart, Graph, Origin
from .probe import Probe
from .recorder import Recorder

LossFn = Callable[[Any, Any], Any]


def default_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Any:
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise CaptureError(
            f"model(**batch) returned a {type(output).__name__} without a loss; "
            "add labels to the batch, or pass loss_fn"
        )
    return loss


def _scalar(value: object, what: str) -> Tensor:
    if isinstance(value, int | float | torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.float64)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
        raise CaptureError(f"{what} must be one number, but has {found}")
    return value.reshape(()).double()


def tallies_of(result: object, samples: int | torch.SymInt) -> dict[str, tuple[Tensor, Tensor]]:
    """Name -> (sum, count) for what a loss function returned, with "loss" first."""
    named = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in named:
        raise CaptureError(f"the loss function returned the keys {list(named)}, but no 'loss'")
    tallies = {}
    for name, value in {"loss": None, **named}.items():
        parts = getattr(value, "sum_and_count", None)
        if isinstance(value, tuple | list) and len(value) == 2:
            parts = value[0], value[1]
        if parts is None:
            count = _scalar(samples, "the batch size")
            total = _scalar(value, f"'{name}'") * count
        else:
            total, count = _scalar(parts[0], f"the sum of '{name}'"), _scalar(parts[1], f"the count of '{name}'")
        if count.requires_grad and name == "loss":
            raise CaptureError("the count of 'loss' depends on the parameters; detach it, or return the mean")
        tallies[str(name)] = total, count
    return tallies


class Loss:
    """What a loss function returned."""

    def __init__(self, result: object, graph: Graph, recorder: Recorder) -> None:
        self._graph, self._recorder = graph, recorder
        self._result = result
        for leaf in torch.utils._pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                leaf.detach()

    def finish(self, probe: Probe, gradients: Gradients | None, has_hooks: bool) -> None:
        """Adds the tallies to the graph and, with `gradients`, the backward pass."""
        graph, recorder = self._graph, self._recorder
        self._tallies = tallies_of(self._result, probe.samples)
        for name, (total, count) in self._tallies.items():
            graph.tallies[name] = recorder.value_of(total, Origin()), recorder.value_of(count, Origin())
        graph.nodes.append(BackwardStart())
        if gradients is not None:
            found = gradients.of_sum(*self._tallies["loss"], has_hooks)
            graph.gradients = {name: recorder.value_of(g, Origin()) for name, g in found.items()}
