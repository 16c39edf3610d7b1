"""The embedding tables whose update depends on which rows a step has looked up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

# A step adds it to the gradient of each row that it looks up, so that the reduction tells the row's owner.
# It is lost in the rounding of any real gradient, and stays a normal float32 after averaging and clipping.
ROW_MARK = 1e-24
# Before the update, a gradient below it is taken for marks alone.
MARKS_AT_MOST = 1e-20


@dataclass(frozen=True)
class Table:
    max_norm: float | None
    norm_type: float
    is_sparse: bool


def marked_tables(modules: Iterable[tuple[str, nn.Module]], names: Mapping[int, str]) -> dict[str, Table]:
    """By the names of their parameters, which `names` has by their ids."""
    return {
        names[id(module.weight)]: Table(module.max_norm, module.norm_type, module.sparse)
        for _, module in modules
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and (module.sparse or module.max_norm is not None)
        and id(module._parameters.get("weight")) in names
    }
