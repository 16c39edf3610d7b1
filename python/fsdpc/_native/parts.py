"""What a rank holds of a tensor, wherever the runtime keeps it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .library import check

# What is written to the disk is converted in pieces of this size.
_PIECE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Part:
    """What a rank holds of a flattened parameter or of its state. `view` is the training storage itself.

    If that is on the disk, `disk` calls its trainer, and the methods go past the page cache, which the view cannot.
    """

    view: Tensor
    first_element: int
    disk: Callable[..., int] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    def _overlap(self, first: int, count: int) -> tuple[int, Tensor]:
        start = max(self.first_element, first)
        stop = max(min(self.first_element + len(self.view), first + count), start)
        return start, self.view[start - self.first_element : stop - self.first_element]

    def read(self, first: int, count: int) -> tuple[int, Tensor]:
        """Those of the tensor's `count` elements from `first` on that are here, and the index of the first of them."""
        start, stored = self._overlap(first, count)
        if self.disk is None:
            return start, stored
        values = torch.empty_like(stored)
        check(self.disk("read", stored.data_ptr(), values.data_ptr(), values.nbytes))
        return start, values

    def read_into(self, first: int, values: Tensor) -> None:
        """Fills what is here of a flat tensor that starts at element `first`."""
        start, own = self.read(first, len(values))
        values[start - first :][: len(own)].copy_(own)

    def write(self, first: int, values: Tensor) -> None:
        """The reverse."""
        start, stored = self._overlap(first, len(values))
        given = values[start - first :][: len(stored)]
        if self.disk is None:
            stored.copy_(given)
            return
        for place, piece in zip(stored.split(_PIECE_ELEMENTS), given.split(_PIECE_ELEMENTS), strict=True):
            converted = torch.empty_like(place).copy_(piece)
            check(self.disk("write", place.data_ptr(), converted.data_ptr(), converted.nbytes))
