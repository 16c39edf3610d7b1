"""Runs the backward pass of a trace, and collects each parameter's gradient."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ..errors import CaptureError
from .attention import Attention


def gradient_dtype(weights: torch.dtype) -> torch.dtype:
    """Also that of the optimizer's state."""
    return torch.float32 if weights in (torch.bfloat16, torch.float16) else weights


def _has_custom_function(root: Node) -> bool:
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction) and node._forward_cls is not Attention:
            return True
        following = [edge for edge, _ in node.next_functions if edge is not None and edge not in seen]
        seen.update(following)
        pending += following
    return False


class Gradients:
    def __init__(self) -> None:
        self._gradients: dict[str, Tensor] = {}
        # An accumulator, and with it its hook, lives only while it is held.
        self._accumulators: list[Node] = []

    def watch(self, name: str, parameter: Tensor) -> None:
        # The accumulator's hooks run after all of the tensor's own.
        self._accumulators.append(get_gradient_edge(parameter).node)
        self._accumulators[-1].register_prehook(functools.partial(self._collect, name))

    def _collect(self, name: str, incoming: tuple[Tensor | None]) -> None:
        if incoming[0] is not None:
            self._gradients[name] = self._gradients[name] + incoming[0] if name in self._gradients else incoming[0]

    def of_sum(self, total: Tensor, count: Tensor, from_mean: bool) -> dict[str, Tensor]:
        """The gradients of the mean `total / count`, times `count`, in at least float32.

        With `from_mean`, backward sees what it would in PyTorch.
        """
        if self._gradients:
            raise CaptureError("the loss function calls backward() itself; return the sum of its losses instead")
        if not total.requires_grad:
            raise CaptureError("the loss does not depend on any parameter that is trained")
        edge = get_gradient_edge(total)
        # PyTorch's own derivatives are linear, so starting from the sum saves a pass over every
        # gradient. A user's hook or function may clip or add, and must see the mean's gradient.
        is_linear = not from_mean and not _has_custom_function(edge.node)
        seed = torch.ones_like(total) if is_linear else torch.where(count != 0, 1 / count, 0)
        # `Tensor.backward` would switch the rewrites off, and recomputed activations need them.
        torch.autograd.backward([edge], [seed])
        wide = {name: g.to(gradient_dtype(g.dtype)) for name, g in self._gradients.items()}
        return wide if is_linear else {name: g * count.to(g.dtype) for name, g in wide.items()}
