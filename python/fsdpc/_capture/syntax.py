"""MLIR's spelling of strings, numbers, dtypes and locations."""

from __future__ import annotations

import functools
import math
import struct

import torch

from .._native.dtypes import ELEMENT_TYPES
from .._support.device import raw_bytes
from ..errors import CaptureError
from .graph import Origin
from .origins import portable_path


@functools.lru_cache(maxsize=1024)
def quoted(text: str) -> str:
    """A string literal. Whatever a user put into a name stays text."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in encoded) + '"'


def symbol(name: str) -> str:
    return "@" + quoted(name)


def real(number: float) -> str:
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()} : f64"
    digits, _, exponent = repr(float(number)).partition("e")
    return (digits if "." in digits else digits + ".0") + (f"e{exponent}" if exponent else "")


def literal(value: bool | int | float | str) -> str:
    if isinstance(value, str):
        return quoted(value)
    return real(value) if isinstance(value, float) else str(value).lower()


def element_type(dtype: torch.dtype) -> str:
    if dtype not in ELEMENT_TYPES:
        raise CaptureError(f"tensors of {dtype} are not supported")
    return ELEMENT_TYPES[dtype]


def tensor_bytes(tensor: torch.Tensor) -> str:
    return f'"0x{raw_bytes(tensor).hex().upper()}"'


def location(origin: Origin) -> str:
    line = f"{quoted(portable_path(origin.file))}:{origin.line}:0" if origin.file else "unknown"
    return f"loc({quoted(origin.module)}({line}))" if origin.module else f"loc({line})"
