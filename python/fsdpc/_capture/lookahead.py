"""Tells a bidirectional model, such as a masked language model, from a causal one, by its attention mask."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from .elements import Sizes, name_of, overload_of
from .graph import Call, Graph, Read, Value, View

# A mask adds at most this to the score of a key that it hides.
_HIDDEN_SCORE = -50
# No larger tensor is computed.
_MAX_ELEMENTS = 1 << 27


class _UnknownError(Exception):
    """The mask needs a value that cannot be computed here."""


class _Masks:
    """Computes values for a batch of ones, as if every matmul and every parameter were zero. That leaves the masks."""

    def __init__(self, graph: Graph, sizes: Sizes, buffers: Mapping[str, Tensor]) -> None:
        self._sizes = sizes
        self._buffers = {**buffers, **graph.constants}
        self._makers = _makers_in(graph)
        self._values: dict[Value, Tensor] = {}

    def value(self, value: Value) -> Tensor:
        if value not in self._values:
            shape, strides, maker = self._sizes.shape(value), self._sizes.strides(value), self._makers[value]
            if isinstance(maker, View):
                self._values[value] = self.value(maker.source).as_strided(
                    shape, strides, self.value(maker.source).storage_offset() + self._sizes.number(maker.offset)
                )
            elif math.prod(shape) > _MAX_ELEMENTS:
                raise _UnknownError
            else:
                made = torch.empty_strided(shape, strides, dtype=value.type.dtype, device="cpu")
                self._values[value] = made.copy_(self._contents(maker, value))
        return self._values[value]

    def _contents(self, maker: Read | Call, value: Value) -> Tensor:
        if isinstance(maker, Read) and maker.kind == "buffer":
            if maker.name not in self._buffers:
                raise _UnknownError
            return self._buffers[maker.name]
        if isinstance(maker, Read) or name_of(maker) in ("mm", "bmm", "embedding") or maker.random_key is not None:
            return torch.tensor(int(isinstance(maker, Read) and maker.kind == "batch"))
        overload = overload_of(maker)
        positional, named = [], {}
        for declared, argument in zip(overload._schema.arguments, maker.arguments, strict=False):
            given = torch.utils._pytree.tree_map(self._argument, argument)
            given = given.clone() if declared.is_write and isinstance(given, Tensor) else given
            if declared.kwarg_only:
                named[declared.name] = given
            else:
                positional.append(given)
        result: Tensor = torch.utils._pytree.tree_leaves(overload(*positional, **named))[maker.results.index(value)]
        return result

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.value(argument)
        return self._sizes.number(argument) if isinstance(argument, sympy.Expr) else argument


def _makers_in(graph: Graph) -> dict[Value, Read | View | Call]:
    """Value -> the node that yields it."""
    makers: dict[Value, Read | View | Call] = {}
    for node in graph.nodes:
        if isinstance(node, Read | View | Call):
            makers.update(dict.fromkeys(node.results if isinstance(node, Call) else [node.result], node))
    return makers


def attends_ahead(graph: Graph, sizes: Sizes, buffers: Mapping[str, Tensor], length: int) -> bool:
    """Whether the first self-attention over `length` tokens is known to let each token see the next."""
    for call in (node for node in graph.nodes if isinstance(node, Call)):
        arguments: list[Any] = call.arguments
        if name_of(call) == "attention" and any(each is not None for each in arguments[7:]):
            # Attention within groups is over the patches of images, and says nothing about the text.
            continue
        if name_of(call) == "attention" and sizes.shape(arguments[0])[2] == sizes.shape(arguments[1])[2] == length:
            scores, is_causal = arguments[3], arguments[5]
            if is_causal or scores is None:
                return not is_causal
        elif name_of(call) in ("_softmax", "_safe_softmax") and sizes.shape(arguments[0])[-2:] == (length, length):
            scores = arguments[0]
            # Scores have a batch axis, and come from a matmul of two activations.
            if len(scores.type.sizes) < 3 or not _follows_bmm(graph, call):
                continue
        else:
            continue
        try:
            with torch.no_grad(), torch.device("cpu"):
                mask = _Masks(graph, sizes, buffers).value(scores)
        except (_UnknownError, IndexError, RuntimeError):
            return False
        ahead = mask.diagonal(1, -2, -1)
        return length > 1 and bool((ahead if ahead.dtype == torch.bool else ahead > _HIDDEN_SCORE).all())
    return False


def _follows_bmm(graph: Graph, softmax: Call) -> bool:
    before = (name_of(node) for node in reversed(graph.nodes[: graph.nodes.index(softmax)]) if isinstance(node, Call))
    return any(name in ("bmm", "baddbmm") for name in before)
