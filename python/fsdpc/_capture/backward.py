"""Runs the backward pass of a trace, and collects each parameter's gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from .._support.garbage import collector_paused
from ..errors import CaptureError


def gradient_dtype(weights: torch.dtype) -> torch.dtype:
    """Also that of the optimizer's state."""
    return torch.float32 if weights in (torch.bfloat16, torch.float16) else weights


def autograd_nodes(root: Tensor) -> dict[int, Node]:
    """Those that a backward pass from `root` runs, by their sequence numbers."""
    pending = [] if root.grad_fn is None else [root.grad_fn]
    seen = set(pending)
    while pending:
        following = {edge for edge, _ in pending.pop().next_functions if edge is not None} - seen
        seen.update(following)
        pending += following
    return {node._sequence_nr(): node for node in seen}


def is_custom_function(node: Node | None) -> bool:
    """Whether its backward is the user's own. Those that capture puts in are linear in the gradient."""
    return isinstance(node, BackwardCFunction) and not node._forward_cls.__module__.startswith("fsdpc.")


class Gradients:
    def __init__(self) -> None:
        self._gradients: dict[str, Tensor] = {}
        # An accumulator, and with it its hook, lives only while it is held.
        self._accumulators: list[Node] = []
        # By the ids of the leaves: their names, and the dtypes that their gradients are wanted in.
        self.names: dict[int, str] = {}
        self.dtypes: dict[int, torch.dtype] = {}

    def watch(self, name: str, leaf: Tensor, dtype: torch.dtype) -> None:
        self.names[id(leaf)], self.dtypes[id(leaf)] = name, dtype
        # PyTorch finds the accumulator through a view, which needs the fake mode only for symbolic sizes.
        with contextlib.nullcontext() if leaf._has_symbolic_sizes_strides else torch._C._DisableTorchDispatch():
            self._accumulators.append(get_gradient_edge(leaf).node)
        # The accumulator's hooks run after all of the tensor's own.
        self._accumulators[-1].register_prehook(functools.partial(self._collect, leaf))

    def _collect(self, leaf: Tensor, incoming: tuple[Tensor | None]) -> None:
        if incoming[0] is not None:
            self.add(leaf, self.cast(leaf, incoming[0]))

    def cast(self, leaf: Tensor, gradient: Tensor) -> Tensor:
        """At the end of backward, this would hold back the reduction of the leaf's segment until then."""
        return gradient.to(self.dtypes[id(leaf)])

    def add(self, leaf: Tensor, gradient: Tensor) -> None:
        name = self.names[id(leaf)]
        self._gradients[name] = self._gradients[name] + gradient if name in self._gradients else gradient

    def of(self, roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> dict[str, Tensor]:
        """By the names under which the leaves are watched."""
        if self._gradients:
            raise CaptureError("the loss function calls backward() itself; return the sum of its losses instead")
        # Autograd copies a leaf's gradient if anything else holds it, even garbage, and all ranks must trace alike.
        with collector_paused():
            # `Tensor.backward` would switch the rewrites off, and recomputed activations need them.
            torch.autograd.backward(list(map(get_gradient_edge, roots)), list(seeds))
        return dict(self._gradients)
