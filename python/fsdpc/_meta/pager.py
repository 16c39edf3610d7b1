"""Lets code work on whole tensors of which only a few blocks are in memory at a time.

Each tensor is a range of addresses with no pages behind it. A dispatch mode brings in the blocks that an
operator is about to touch, and puts the least recently used ones away in the tensor's home.
"""

from __future__ import annotations

import mmap
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._capture.recorder import storage_key
from .._device import raw_bytes
from .._runtime import Part

aten = torch.ops.aten

BLOCK_ELEMENTS = 1 << 21
_MOST_RESIDENT_BYTES = 32 << 20
# These fill their first argument without reading it, and give the same values a piece at a time. For
# `normal_`, that holds for pieces that are multiples of 16 elements, and a last one that has at least so many.
_FILLS = (aten.normal_.default, aten.uniform_.default, aten.zero_.default, aten.fill_.Scalar)
_LEAST_PIECE = 16

# Takes a name, the first element wanted, and a tensor for it and those that follow.
Gather = Callable[[str, int, Tensor], None]


@dataclass(eq=False)
class Paged:
    """`home` is this process's part of the tensor. Unless it `is_open`, it has its values, and writes are dropped."""

    name: str
    shape: torch.Size
    home: Part
    is_open: bool
    # Blocks that have been put away; those of them with an element still unset; and those with newer values here.
    stored: set[int] = field(default_factory=set)
    unset: set[int] = field(default_factory=set)
    dirty: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        dtype, elements = self.home.view.dtype, self.shape.numel()
        self.memory = mmap.mmap(-1, max(elements, 1) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.flat = torch.frombuffer(self.memory, dtype=dtype)[:elements]
        self.blocks = range(-(-elements // BLOCK_ELEMENTS))
        if not self.is_open:
            self.stored.update(self.blocks)

    def block(self, number: int) -> Tensor:
        return self.flat[number * BLOCK_ELEMENTS :][:BLOCK_ELEMENTS]

    @property
    def has_values(self) -> bool:
        return len(self.stored) == len(self.blocks) and not self.unset


def overlap(part: Part, first: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """The same elements in a part, and in `values`, which starts at element `first`."""
    start = max(part.first_element, first)
    count = max(min(part.first_element + len(part.view), first + len(values)) - start, 0)
    return part.view[start - part.first_element :][:count], values[start - first :][:count]


class Pager(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Paged], gather: Gather) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = {storage_key(paged.flat): paged for paged in tensors}
        self._gather = gather
        # From the least recently used on, with their bytes.
        self._resident: dict[tuple[Paged, int], int] = {}
        # Of a sample of each tensor's values, for ranks to compare.
        self.digests: dict[str, int] = {}

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func in _FILLS and args[0].is_contiguous() and self._paged(args[0]):
            flat = args[0].view(-1)
            for piece in flat.tensor_split(list(range(BLOCK_ELEMENTS, len(flat) - _LEAST_PIECE + 1, BLOCK_ELEMENTS))):
                self._run(func, (piece, *args[1:]), kwargs)
            return args[0]
        return self._run(func, args, kwargs)

    def drop_unwanted_writes(self) -> None:
        """From now on, tensors that are not open show their own values again."""
        for paged, number in [key for key in self._resident if not key[0].is_open and key[1] in key[0].dirty]:
            self._put_away(paged, number)

    def flush(self) -> None:
        for key in list(self._resident):
            self._put_away(*key)

    def _paged(self, value: object) -> Paged | None:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0
        return self._by_storage.get(storage_key(value)) if is_dense and isinstance(value, Tensor) else None

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Block -> whether the operator needs its present values.
        needed: dict[tuple[Paged, int], bool] = {}
        written = []
        for position, declared in enumerate(func._schema.arguments):
            for tensor in tree_leaves(args[position] if position < len(args) else kwargs.get(declared.name)):
                if paged := self._paged(tensor):
                    is_filled = position == 0 and func in (*_FILLS, aten.copy_.default) and tensor.is_contiguous()
                    for number, is_covered in _blocks_under(tensor, paged).items():
                        needed[paged, number] = needed.get((paged, number), False) or not (is_filled and is_covered)
                        written += [(paged, number)] if declared.is_write else []
        for (paged, number), is_read in needed.items():
            if is_read and (paged, number) not in self._resident:
                self._bring_in(paged, number)
            self._resident.pop((paged, number), None)
            self._resident[paged, number] = paged.block(number).nbytes
        result = func(*args, **kwargs)
        for paged, number in written:
            paged.dirty.add(number)
        while sum(self._resident.values()) > _MOST_RESIDENT_BYTES and next(iter(self._resident)) not in needed:
            self._put_away(*next(iter(self._resident)))
        return result

    def _bring_in(self, paged: Paged, number: int) -> None:
        block = paged.block(number)
        if number in paged.stored:
            self._gather(paged.name, number * BLOCK_ELEMENTS, block)
        else:
            block.fill_(float("nan") if block.is_floating_point() else 0)

    def _put_away(self, paged: Paged, number: int) -> None:
        block = paged.block(number)
        if number in paged.dirty and paged.is_open:
            home, values = overlap(paged.home, number * BLOCK_ELEMENTS, block)
            home.copy_(values)
            paged.stored.add(number)
            (paged.unset.add if block.isnan().any() else paged.unset.discard)(number)
            sample = raw_bytes(block[:: -(-len(block) // 64)])
            self.digests[paged.name] = zlib.crc32(sample, self.digests.get(paged.name, 0))
        paged.dirty.discard(number)
        paged.memory.madvise(mmap.MADV_DONTNEED, number * BLOCK_ELEMENTS * block.itemsize, block.nbytes)
        del self._resident[paged, number]


def _blocks_under(tensor: Tensor, paged: Paged) -> dict[int, bool]:
    """The blocks between a view's first element and its last, and whether each lies there whole."""
    ratio = tensor.itemsize / paged.flat.itemsize
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, end = int(tensor.storage_offset()) * ratio, int(tensor.storage_offset() + extent) * ratio
    return {
        number: start <= number * BLOCK_ELEMENTS and min((number + 1) * BLOCK_ELEMENTS, len(paged.flat)) <= end
        for number in range(int(start // BLOCK_ELEMENTS), int(-(-end // BLOCK_ELEMENTS)))
    }
