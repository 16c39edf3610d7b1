"""Makes fake tensors of known layouts, in a small part of the time that PyTorch's factories take under a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from .data.env import Env
from .graph import Size, to_size

CPU, META = torch.device("cpu"), torch.device("meta")


class Layout(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        if not tensor._has_symbolic_sizes_strides:
            return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        sizes, strides = tuple(map(to_size, tensor.shape)), tuple(map(to_size, tensor.stride()))
        return Layout(tensor.dtype, sizes, strides, to_size(tensor.storage_offset()))


def is_ordinary(tensor: object) -> bool:
    """Whether it is a fake tensor about which its layout and its storage say all."""
    return (
        type(tensor) is FakeTensor
        and tensor.fake_device == CPU
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
    )


class Blanks:
    def __init__(self, mode: FakeTensorMode, env: Env) -> None:
        self._env = env
        self._shared: dict[Layout, Tensor] = {}
        with torch._C._DisableTorchDispatch():
            self._attributes = dict(vars(FakeTensor(mode, torch.empty((), device=META), CPU)))

    def around(self, meta: Tensor) -> Tensor:
        """It has the storage and the layout of a meta tensor."""
        fake: Tensor = Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=CPU)
        vars(fake).update(self._attributes)
        return fake

    def dense(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self.around(guarded(torch.empty(shape, dtype=dtype, device=META)))

    def new(self, layout: Layout) -> Tensor:
        """It has a storage of its own."""
        return self.around(self._meta(layout))

    def placeholder(self, layout: Layout) -> Tensor:
        """It answers questions about its layout, and no operator may use it."""
        if layout not in self._shared:
            self._shared[layout] = self._meta(layout)
        return self.around(self._shared[layout])

    def _meta(self, layout: Layout) -> Tensor:
        sizes, strides = list(map(self._env.symint, layout.sizes)), list(map(self._env.symint, layout.strides))
        with torch._C._DisableTorchDispatch(), self._env.suppress_guards():
            if layout.offset == 0:
                return guarded(torch.empty_strided(sizes, strides, dtype=layout.dtype, device=META))
            offset = self._env.symint(layout.offset)
            extent = sum(((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)), offset + 1)
            storage = torch.empty(0 if 0 in layout.sizes else extent, dtype=layout.dtype, device=META)
            return guarded(storage.as_strided(sizes, strides, offset))


def guarded(meta: Tensor) -> Tensor:
    """A kernel that asks for its memory gets an error, as from any fake tensor."""
    torch._C._set_throw_on_mutable_data_ptr(meta)
    return meta
