"""An output that is computed only if the script reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._support.torch_functions import used_name

_METADATA = frozenset(
    [
        "__hash__",
        "__len__",
        "device",
        "dim",
        "dtype",
        "element_size",
        "is_complex",
        "is_cpu",
        "is_cuda",
        "is_floating_point",
        "is_meta",
        "is_nested",
        "is_sparse",
        "layout",
        "ndim",
        "nelement",
        "numel",
        "register_hook",
        "requires_grad",
        "shape",
        "size",
    ]
)
_NOT_COMPUTED = "this output has no memory until an operator has read it; call .contiguous() on it first"


class _Read(torch.autograd.Function):
    """Gives the values the place in the autograd graph that their stand-in has."""

    @staticmethod
    def forward(ctx: Any, deferred: Deferred) -> Tensor:
        return deferred.computed().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Deferred(Tensor):
    """Any use of it but a look at its shape or dtype computes it, and goes on with a plain tensor."""

    _compute: Callable[[], Tensor] | None
    _computed: Tensor
    _plain: Tensor | None

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor]
    ) -> Any:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute, self._plain = compute, None
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, _NOT_COMPUTED)
        return self

    def __init__(self, *_: object) -> None:
        pass

    def computed(self) -> Tensor:
        if self._compute is not None:
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                self._computed, self._compute = self._compute().contiguous(), None
        return self._computed

    def plain(self) -> Tensor:
        if self._plain is None:
            with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.enable_grad():
                self._plain = _Read.apply(self) if self.requires_grad else self.computed()
            # Unless a custom function or a hook holds it, the script's object becomes the plain tensor for good.
            values = self._plain
            with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
                if not self._backward_hooks:
                    torch.utils.swap_tensors(self, values)
                    vars(values).clear()
                    return self
        assert self._plain is not None
        return self._plain

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_look = func.__name__ != "__set__" and used_name(func) in _METADATA
        if is_look and isinstance(args[0], Deferred) and args[0]._plain is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, Deferred) else tensor
