"""Embedding lookups with `sparse`, `max_norm` or `scale_grad_by_freq`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._model.tables import ROW_MARK, Table
from ..errors import CaptureError
from .graph import BackwardStart, Call, Graph, Node, Origin, Read, Value, View
from .recorder import Recorder

LOOKUPS = (functional.embedding, functional.embedding_bag)


def renormed(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    result: Tensor = rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1.0)
    return result


class _Renormed(torch.autograd.Function):
    """PyTorch changes the rows behind autograd's back."""

    @staticmethod
    def forward(_ctx: Any, rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
        return renormed(rows, max_norm, norm_type)

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> Any:
        return gradients[0], None, None


@dataclass
class Frequencies:
    """How often one call looks each row up: in the micro-batch, and in the global batch if that can be told."""

    indices: Value
    own: Value
    total: Value | None = None


class _ByFrequency(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor, counts: Callable[[], Tensor]) -> Tensor:
        ctx.indices, ctx.counts = indices, counts
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients[0] / ctx.counts().to(gradients[0].dtype)[ctx.indices].unsqueeze(-1), None, None


class Lookups:
    """`tables` is None where PyTorch's optimizer takes the step, and a rank's batch is all that a lookup sees."""

    def __init__(self, graph: Graph, recorder: Recorder, tables: Mapping[str, Table] | None) -> None:
        self._graph, self._recorder, self._tables = graph, recorder, tables
        self.frequencies: list[Frequencies] = []
        self._counts: dict[str, list[Tensor]] = {}
        self._own_nodes: set[Node] = set()

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = inspect.signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        given = {**bound.arguments, "sparse": False}
        if self._tables is None:
            return func(**given)
        start, source = len(self._graph.nodes), self._recorder.source_of(given["weight"])
        name = source.removeprefix("parameter ") if isinstance(source, str) else ""
        table, norm = self._tables.get(name), (given["max_norm"], given["norm_type"])
        if table is not None and given["weight"] is self._recorder.declared[source]:
            self._counts.setdefault(name, []).append(_histogram(given["input"], given["weight"]))
        else:
            table = None
        if table is not None and table.max_norm is not None and norm == (table.max_norm, table.norm_type):
            result = self._look_up(func, {**given, "max_norm": None}, norm)
            self._own_nodes.update(self._graph.nodes[start:])
            return result
        if norm[0] is not None and isinstance(source, str) and source.startswith("parameter "):
            raise CaptureError(
                f"{self._recorder.origin()}: max_norm changes '{name}', but the update does not know of it; look the "
                "rows up through an nn.Embedding or nn.EmbeddingBag that has this max_norm before the Trainer is made"
            )
        return self._look_up(func, given, None)

    def _look_up(self, func: Callable[..., Any], given: dict[str, Any], norm: tuple[float, float] | None) -> Any:
        if func is functional.embedding_bag:
            if given["scale_grad_by_freq"]:
                # PyTorch's kernels for bags disagree on what they count, so only their own result will do.
                self._recorder.needs_whole_batch(
                    "scale_grad_by_freq counts the indices of a bag", "use an nn.Embedding, and sum its rows"
                )
            return func(**{**given, "weight": _Renormed.apply(given["weight"], *norm) if norm else given["weight"]})
        rows = func(**{**given, "scale_grad_by_freq": False})
        rows = _Renormed.apply(rows, *norm) if norm else rows
        if given["scale_grad_by_freq"] and rows.requires_grad:
            return _ByFrequency.apply(rows, given["input"], self._counted(given["input"], given["weight"]))
        return rows

    def _counted(self, indices: Tensor, weight: Tensor) -> Callable[[], Tensor]:
        recorder, origin = self._recorder, self._recorder.origin()
        found = Frequencies(recorder.value_of(indices, origin), recorder.value_of(_histogram(indices, weight), origin))
        self.frequencies.append(found)

        def counts() -> Tensor:
            if found.total is None:
                self._graph.indivisible = self._graph.indivisible or (
                    f"{origin}: scale_grad_by_freq counts indices that the batch alone does not give, and would see "
                    "only one micro-batch of one rank; compute them in the collator"
                )
            return recorder.tensor_of(found.total or found.own)

        return counts

    def mark_rows(self) -> None:
        """After backward."""
        recorder, gradients = self._recorder, self._graph.gradients
        self._refuse_other_uses()
        for name, counts in self._counts.items():
            if name in gradients:
                gradient = recorder.tensor_of(gradients[name])
                marks = (torch.stack(counts).sum(0) > 0).to(gradient.dtype) * ROW_MARK
                gradients[name] = recorder.value_of(gradient + marks.unsqueeze(1), Origin())

    def _refuse_other_uses(self) -> None:
        renormed = {name for name in self._counts if self._tables and self._tables[name].max_norm is not None}
        names: dict[Value, str] = {}
        for node in self._graph.nodes if renormed else ():
            if isinstance(node, BackwardStart):
                break
            if isinstance(node, Read) and node.kind == "parameter" and node.name in renormed:
                names[node.result] = node.name
            elif isinstance(node, View) and node.source in names:
                names[node.result] = names[node.source]
            elif isinstance(node, Call) and (used := names.keys() & node.operands()) and node not in self._own_nodes:
                raise CaptureError(
                    f"{node.origin}: uses '{names[used.pop()]}', of which max_norm changes the rows that "
                    "any rank looks up, in the middle of the step; give this use a parameter of its own"
                )


def _histogram(indices: Tensor, weight: Tensor) -> Tensor:
    flat = indices.flatten().long()
    return flat.new_zeros(weight.shape[0]).scatter_add(0, flat, torch.ones_like(flat))
