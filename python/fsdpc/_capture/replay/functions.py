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


def has_foreign_parts() -> bool:
    """Whether other code has been put inside PyTorch's functions, where it would run without a call in any log."""
    namespaces = (vars(torch), vars(torch.nn.functional), vars(Tensor), vars(torch._C._nn))
    functions = (each for names in namespaces for each in names.values() if type(each) is types.FunctionType)
    is_patched = any(each.__code__.co_filename.rpartition("/")[0] and not _is_pytorchs(each) for each in functions)
    keys = (key.split("/") for key in torch.library._impls)
    above_recorder = ("Auto", "CompositeImplicit", "ADInplaceOrView")
    return is_patched or any(key[0] == "aten" and key[-1].startswith(above_recorder) for key in keys)


def _is_pytorchs(function: types.FunctionType) -> bool:
    home = str(function.__globals__.get("__name__")).partition(".")[0]
    return home in ("torch", "typing", "typing_extensions", "contextlib", "warnings")
