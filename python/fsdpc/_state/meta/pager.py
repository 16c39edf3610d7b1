"""Lets code work on whole tensors of which only a few blocks are in memory at a time.

Each tensor is a range of addresses with no pages behind it. A dispatch mode brings in the blocks that an
operator is about to touch, and puts the least recently used ones away in the tensor's home. Code that asks for a
tensor's memory, as NumPy does, gets all of its blocks. Any other access to a block that is not there is refused.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..._capture.recorder import storage_key
from ..._native.runtime import Part
from ..._support.device import raw_bytes
from ...errors import CaptureError
from ..quantized import QuantizedWeight

aten = torch.ops.aten
_LIBC = ctypes.CDLL(None, use_errno=True)

BLOCK_ELEMENTS = 1 << 21
_MAX_RESIDENT_BYTES = 32 << 20
# These fill their first argument without reading it, and give the same values a piece at a time. For
# `normal_`, that holds for pieces that are multiples of 16 elements, and a last one that has at least so many.
_FILLS = (aten.normal_.default, aten.uniform_.default, aten.zero_.default, aten.fill_.Scalar)
_MIN_PIECE = 16
# The methods of a tensor that read its memory, or hand it out, without an operator.
_RAW_ACCESS = frozenset(
    "numpy __array__ __dlpack__ data_ptr storage untyped_storage tolist __deepcopy__ __reduce_ex__ __repr__ apply_ "  # noqa: SIM905
    "map_ map2_".split()
)

# Takes a name, the first element wanted, and a tensor for it and those that follow.
Gather = Callable[[str, int, Tensor], None]
Home = Part | QuantizedWeight


@dataclass(eq=False)
class Paged:
    """`home` is this process's part of the tensor. Unless it `is_open`, it has its values, and writes are dropped."""

    name: str
    shape: torch.Size
    home: Home
    is_open: bool
    # Blocks that have been put away; those of them with an element still unset; and those with newer values here.
    stored: set[int] = field(default_factory=set)
    unset: set[int] = field(default_factory=set)
    dirty: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        dtype, elements = self.home.dtype, self.shape.numel()
        self.memory = mmap.mmap(-1, max(elements, 1) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A huge page would reach into the next block, which would then seem to have been touched.
        with contextlib.suppress(OSError):
            self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.flat = torch.frombuffer(self.memory, dtype=dtype)[:elements]
        self.blocks = range(-(-elements // BLOCK_ELEMENTS))
        if not self.is_open:
            self.stored.update(self.blocks)

    def block(self, number: int) -> Tensor:
        return self.flat[number * BLOCK_ELEMENTS :][:BLOCK_ELEMENTS]

    @property
    def has_values(self) -> bool:
        return len(self.stored) == len(self.blocks) and not self.unset


def _has_pages(address: int, size: int) -> bool:
    """Whether anything has read or written this memory since it was mapped or given back."""
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    if _LIBC.mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages) != 0:
        raise OSError(ctypes.get_errno(), "mincore failed")
    return any(flags & 1 for flags in set(pages.raw))


def _reports_pages() -> bool:
    """Some sandboxes report every page as present, and so does a process that has locked its memory."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as untouched:
        return not _has_pages(ctypes.addressof(ctypes.c_char.from_buffer(untouched)), mmap.PAGESIZE)


class Pager(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Paged], gather: Gather) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = {storage_key(paged.flat): paged for paged in tensors}
        self._gather = gather
        # From the least recently used on, with their bytes.
        self._resident: dict[tuple[Paged, int], int] = {}
        # The blocks whose memory has been handed out. They stay until `end_call`.
        self._pinned: set[tuple[Paged, int]] = set()
        # The quantised homes that hold values in full precision, in the order of their writes.
        self._uncommitted: dict[QuantizedWeight, None] = {}
        self._reports_pages = _reports_pages()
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
            for piece in flat.tensor_split(list(range(BLOCK_ELEMENTS, len(flat) - _MIN_PIECE + 1, BLOCK_ELEMENTS))):
                self._run(func, (piece, *args[1:]), kwargs)
            return args[0]
        return self._run(func, args, kwargs)

    def pin(self, tensor: object) -> None:
        """Brings in the whole of the tensor that this is a view of, for code that works on its memory."""
        with _disable_current_modes():
            if paged := self._paged(tensor):
                for number in paged.blocks:
                    if (paged, number) not in self._resident:
                        self._bring_in(paged, number)
                        self._resident[paged, number] = paged.block(number).nbytes
                    paged.dirty.add(number)
                    self._pinned.add((paged, number))

    def end_call(self) -> None:
        """From now on, tensors that are not open show their own values again, and pinned blocks may be put away."""
        self._pinned.clear()
        with _disable_current_modes():
            for paged, number in [key for key in self._resident if not key[0].is_open and key[1] in key[0].dirty]:
                self._put_away(paged, number)
            for paged, number in [key for key in self._resident if isinstance(key[0].home, QuantizedWeight)]:
                self._put_away(paged, number)
            self._make_room(())
            self._commit()

    def _commit(self) -> None:
        for home in self._uncommitted:
            home.commit()
        self._uncommitted.clear()

    def flush(self) -> None:
        for key in list(self._resident):
            self._put_away(*key)
        self._commit()
        for paged in self._by_storage.values():
            for number in paged.blocks:
                self._check_untouched(paged, number)

    def _check_untouched(self, paged: Paged, number: int) -> None:
        block = paged.block(number)
        if _has_pages(block.data_ptr(), block.nbytes) if self._reports_pages else block.view(torch.uint8).any():
            raise CaptureError(
                f"init reaches the memory of '{paged.name}' without PyTorch, as from another thread, an extension or "
                "an array that an earlier call made. Only a part of the model is in memory at a time, so compute the "
                "values apart and write them with tensor.copy_(...)"
            )

    def _make_room(self, needed: Collection[tuple[Paged, int]]) -> None:
        excess = sum(self._resident.values()) - _MAX_RESIDENT_BYTES
        for key in list(self._resident) if excess > 0 else ():
            if excess > 0 and key not in needed and key not in self._pinned:
                excess -= self._resident[key]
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
        self._make_room(needed)
        return result

    def _bring_in(self, paged: Paged, number: int) -> None:
        self._check_untouched(paged, number)
        block = paged.block(number)
        if number in paged.stored:
            self._gather(paged.name, number * BLOCK_ELEMENTS, block)
        else:
            block.fill_(float("nan") if block.is_floating_point() else 0)

    def _put_away(self, paged: Paged, number: int) -> None:
        block = paged.block(number)
        # A block may have been written without an operator while it was here. Among floats, NaN marks what is unset.
        if paged.is_open and (
            number in paged.dirty or number in paged.stored or block.is_floating_point() or block.any()
        ):
            paged.home.write(number * BLOCK_ELEMENTS, block)
            if isinstance(paged.home, QuantizedWeight):
                self._uncommitted[paged.home] = None
            paged.stored.add(number)
            (paged.unset.add if block.isnan().any() else paged.unset.discard)(number)
            sample = raw_bytes(block[:: -(-len(block) // 64)])
            self.digests[paged.name] = zlib.crc32(sample, self.digests.get(paged.name, 0))
        paged.dirty.discard(number)
        paged.memory.madvise(mmap.MADV_DONTNEED, number * BLOCK_ELEMENTS * block.itemsize, block.nbytes)
        del self._resident[paged, number]


class RawAccess(TorchFunctionMode):
    """Has the pager bring in a tensor before a method reaches its memory directly."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for argument in args if getattr(func, "__name__", "") in _RAW_ACCESS else ():
            self._pager.pin(argument)
        return func(*args, **(kwargs or {}))


def _blocks_under(tensor: Tensor, paged: Paged) -> dict[int, bool]:
    """The blocks between a view's first element and its last, and whether each lies there whole."""
    ratio = tensor.itemsize / paged.flat.itemsize
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, end = int(tensor.storage_offset()) * ratio, int(tensor.storage_offset() + extent) * ratio
    return {
        number: start <= number * BLOCK_ELEMENTS and min((number + 1) * BLOCK_ELEMENTS, len(paged.flat)) <= end
        for number in range(int(start // BLOCK_ELEMENTS), int(-(-end // BLOCK_ELEMENTS)))
    }
