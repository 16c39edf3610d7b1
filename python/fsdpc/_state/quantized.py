"""Reads and writes the values of a weight that the ranks hold as quantised bytes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._model.inventory import Entry
from .._native.library import check
from .._native.runtime import NativeTrainer


class QuantizedWeight:
    """Its scales depend on all of its values, so it is converted as a whole, on every rank that takes part.

    `gather` is collective, and fills a tensor with all of the weight's bytes.
    """

    def __init__(self, native: NativeTrainer, number: int, entry: Entry, gather: Callable[[Tensor], None]) -> None:
        self._native, self._number, self._gather = native, number, gather
        self.dtype, self._elements = entry.tensor.dtype, entry.tensor.numel()
        # The values that have been written since the last commit, with NaN where there are none yet.
        self._pending: Tensor | None = None
        self._is_committed = False

    def _empty(self, dtype: torch.dtype) -> Tensor:
        size = self._native.quantized_bytes(self._number) if dtype == torch.uint8 else self._elements
        return torch.empty(size, dtype=dtype, device="cpu")

    def values(self) -> Tensor:
        """Collective. All of them, flat."""
        if self._pending is not None:
            return self._pending
        stored, values = self._empty(torch.uint8), self._empty(self.dtype)
        self._gather(stored)
        check(self._native.call("dequantize", self._number, stored.data_ptr(), values.data_ptr()))
        return values

    def assign(self, whole: Tensor) -> None:
        values, stored = whole.detach().to("cpu", self.dtype).contiguous(), self._empty(torch.uint8)
        check(self._native.call("quantize", self._number, values.data_ptr(), stored.data_ptr()))
        self._native.part(self._number, torch.uint8).write(0, stored)
        self._pending, self._is_committed = None, True

    def write(self, first: int, values: Tensor) -> None:
        """Collective. The values stay as they are until `commit`, so that an initialiser can work on them in steps."""
        if self._pending is None:
            self._pending = self.values() if self._is_committed else self._empty(self.dtype).fill_(torch.nan)
        self._pending[first:][: len(values)] = values

    def commit(self) -> None:
        if self._pending is not None and not self._pending.isnan().any():
            self.assign(self._pending)
