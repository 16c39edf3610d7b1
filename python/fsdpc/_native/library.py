"""Loads the runtime's library, and converts what crosses its C interface."""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch

from .._support import install
from ..errors import CommunicationError, Error, StateError
from .bindings import FUNCTIONS, ErrorCode, Status, fsdpc_tensor, fsdpc_tensors

NamedTensors = Mapping[str, torch.Tensor]

# Marks an error that the other ranks need not be told of.
_KNOWN_TO_ALL = "_is_known_to_all_ranks"


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(install.runtime_library()))
    for name, (result, *arguments) in FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def check(status: int, agreed: type[Error] = StateError) -> None:
    """`agreed` is the class of an error that all ranks raise."""
    if status != Status.OK:
        kind = {Status.AGREED_ERROR: agreed, Status.COMMUNICATION_ERROR: CommunicationError}.get(Status(status), Error)
        message = library().fsdpc_last_error().decode(errors="replace")
        error = kind(message, ErrorCode(library().fsdpc_last_error_code()))
        vars(error)[_KNOWN_TO_ALL] = kind is not Error
        raise error


def is_known_to_all_ranks(error: Exception) -> bool:
    return bool(vars(error).get(_KNOWN_TO_ALL))


def encode(text: str) -> bytes:
    return text.encode(errors="replace")


def describe(tensors: NamedTensors) -> fsdpc_tensors:
    """Points at contiguous tensors, which the caller keeps alive."""
    items = [
        fsdpc_tensor(
            encode(name),
            encode(str(tensor.dtype).removeprefix("torch.")),
            tensor.dim(),
            (ctypes.c_int64 * tensor.dim())(*tensor.shape),
            tensor.data_ptr(),
        )
        for name, tensor in tensors.items()
    ]
    return fsdpc_tensors(len(items), (fsdpc_tensor * len(items))(*items))


def encode_settings(text: str) -> bytes:
    """Python's JSON may have `Infinity` and `NaN`, for which the runtime's has objects."""
    if "Infinity" in text or "NaN" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda constant: {"real": str(float(constant))}))
    return encode(text)


def decode_settings(data: bytes) -> Any:
    return json.loads(data, object_hook=lambda entry: float(entry["real"]) if list(entry) == ["real"] else entry)
