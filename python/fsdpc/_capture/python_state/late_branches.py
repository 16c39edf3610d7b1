"""Lets a rehearsal run a branch that only later steps take, such as one that logs or saves every hundred steps."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from .numbers import Number, PlainNumbers
from .unknowns import Unknowns
from .watch import Watch

_CONVERSIONS = {Tensor.item: None, Tensor.__float__: float, Tensor.__int__: int, Tensor.__bool__: bool}
_CHANGE_FILES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace", "link", "symlink")


def _nested(item: object, shape: Sequence[int]) -> object:
    return [_nested(item, shape[1:])] * shape[0] if shape else item


class UnknownValues(PlainNumbers):
    """Reading a tensor's values gives an unknown, which the rehearsal then varies."""

    def __init__(self, unknowns: Unknowns) -> None:
        super().__init__()
        self._unknowns = unknowns

    def __enter__(self) -> UnknownValues:
        # No mode sees a fake tensor's `tolist`.
        real = FakeTensor.tolist
        self._patch = mock.patch.object(FakeTensor, "tolist", lambda tensor: self._list_of(tensor, real))
        self._patch.start()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._patch.stop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and type(args[0]) is FakeTensor:
            element = self._element_of(args[0]).fixed()
            with _disable_current_modes():
                return torch.full(args[0].shape, element).to(args[0].dtype).numpy()
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except DataDependentOutputException:
            if func not in _CONVERSIONS and func is not Tensor.__format__:
                raise
        value = self._element_of(args[0])
        if func is Tensor.__format__:
            return format(value.value, args[1])
        return value if (conversion := _CONVERSIONS[func]) is None else conversion(value)

    def _list_of(self, tensor: FakeTensor, real: Callable[[FakeTensor], object]) -> object:
        try:
            return real(tensor)
        except DataDependentOutputException:
            return _nested(self._element_of(tensor), tensor.shape)

    def _element_of(self, tensor: Tensor) -> Number:
        kind = float if tensor.is_floating_point() else int
        return self._unknowns.of_call(kind(1), lambda: [kind(each) for each in (-1e6, 0, 1e6)], "")


@contextlib.contextmanager
def without_output(watch: Watch) -> Iterator[None]:
    """Made-up values must not be printed, logged or saved, and no file may go because of them."""
    thread = threading.get_ident()

    def in_other_threads(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return None if threading.get_ident() == thread else function(*arguments, **options)

    silenced = [(builtins, "print"), (torch, "save"), (logging.Logger, "handle"), *((os, n) for n in _CHANGE_FILES)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(watch, "is_muted", True))
        for owner, name in silenced:
            binding = functools.partialmethod if isinstance(owner, type) else functools.partial
            real = getattr(owner, name)
            stack.enter_context(mock.patch.object(owner, name, binding(functools.partial(in_other_threads, real))))
        yield
