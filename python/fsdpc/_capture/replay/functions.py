"""Tells which torch functions a log can stand for: those whose arguments and modes say all about what they do."""

from __future__ import annotations

import enum
import functools
import types
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from ..._support.torch_functions import used_name
from ..origins import is_framework

_LAYOUT = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "stride", "storage_offset", "is_contiguous", "layout"}
    | {"dtype", "is_floating_point", "is_complex", "element_size", "itemsize"}
    | {"device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized"}
)
_WITHOUT_TENSORS = frozenset({"_assert", "_set_grad_enabled", "finfo", "iinfo", "promote_types"})
_TENSOR_ATTRIBUTES = frozenset({"T", "mT", "data"})
_WITHOUT_RESULT = frozenset({"__setitem__", "_assert_async"})
_REACH_BACKWARD = frozenset({"grad_fn", "register_hook", "retain_grad", "backward", "grad"})
# What these do outlasts their calls in more than the graph.
_NOT_IN_COPIES = frozenset({"embedding", "embedding_bag", "requires_grad_", "detach_"})
_ABOVE_RECORDER = ("Auto", "CompositeImplicit", "ADInplaceOrView")


class Kind(enum.Enum):
    # It runs as it is, on placeholders too, and is not logged.
    QUERY = enum.auto()
    # It returns tensors.
    OPERATOR = enum.auto()
    # It returns a truth value or nothing.
    PLAIN = enum.auto()
    # It can be logged for a whole step, but not for a block.
    UNCOPIED = enum.auto()
    # It lets the model's code take part in backward, or run it.
    BACKWARD = enum.auto()
    UNKNOWN = enum.auto()


def _home_of(func: Any) -> str:
    """The module or the class that defines a function of PyTorch's or ours; or ""."""
    if type(func) is types.MethodWrapperType:
        owner = getattr(func.__self__, "__objclass__", None)
        return "Tensor" if func.__name__ == "__get__" and owner in Tensor.__mro__ else ""
    if type(func) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return "Tensor" if func.__objclass__ in Tensor.__mro__ else ""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return "aten" if str(func).startswith("aten.") else ""
    is_python = type(func) is types.FunctionType and is_framework(func.__code__.co_filename)
    module = str(getattr(func, "__module__", ""))
    is_own = module.partition(".")[0] in ("torch", "fsdpc") and "distributed" not in module
    return module if is_own and (is_python or isinstance(func, types.BuiltinFunctionType | type)) else ""


@functools.lru_cache(maxsize=4096)
def classify(func: Any) -> tuple[Kind, str]:
    """Also gives a name that means the same function in every process."""
    if isinstance(func, OpOverload | OpOverloadPacket) and str(func).startswith("profiler."):
        return Kind.QUERY, ""
    if not (home := _home_of(func)):
        return Kind.UNKNOWN, ""
    name, is_attribute = used_name(func), func.__name__ == "__get__"
    if name in _LAYOUT or name in _WITHOUT_TENSORS:
        kind = Kind.QUERY
    elif name in _REACH_BACKWARD:
        kind = Kind.BACKWARD
    elif name in _WITHOUT_RESULT or name == "requires_grad":
        kind = Kind.PLAIN
    elif is_attribute and name not in _TENSOR_ATTRIBUTES:
        kind = Kind.UNKNOWN
    else:
        kind = Kind.UNCOPIED if name.partition(".")[0] in _NOT_IN_COPIES else Kind.OPERATOR
    return kind, f"{home} {getattr(func, '__qualname__', '')} {name}"


def pytorchs_parts() -> list[tuple[str, str]] | None:
    """What the names mean by which PyTorch's functions call each other, where no log would see it.

    It is None if other code stands behind any, or has been put into the dispatcher above the recorder.
    """
    namespaces = (vars(torch), vars(torch.nn.functional), vars(Tensor), vars(torch._C._nn))
    # Lightning wraps `torch.compile`, which no other function calls.
    items = (item for names in namespaces for item in names.items() if item[0] != "compile")
    parts = [(name, each) for name, each in items if callable(each) and not isinstance(each, type)]
    keys = (key.split("/") for key in torch.library._impls)
    is_overridden = any(key[0] == "aten" and key[-1].startswith(_ABOVE_RECORDER) for key in keys)
    if is_overridden or not all(_is_pytorchs(each) for _, each in parts):
        return None
    return sorted((name, str(getattr(each, "__qualname__", ""))) for name, each in parts)


def _is_pytorchs(function: Any) -> bool:
    if isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType):
        return True
    if hasattr(function, "__wrapped__") and not _is_pytorchs(function.__wrapped__):
        return False
    is_function = type(function) is types.FunctionType
    module = function.__globals__.get("__name__") if is_function else type(function).__module__
    is_wrapper = module in ("contextlib", "functools", "warnings", "builtins") and hasattr(function, "__wrapped__")
    return is_wrapper or str(module).partition(".")[0] in ("torch", "typing", "typing_extensions")
