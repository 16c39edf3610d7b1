"""What a separate forward leaves for its backward."""

from __future__ import annotations

import math
import weakref
from ctypes import c_void_p
from typing import Any

import torch

from .._support.device import tensor_over
from .bindings import fsdpc_tensor_fn
from .library import library


class Forward:
    """Owns the saved tensors, which are freed with it.

    `results` are copies of the named results on this rank's batch, such as "loss/sum" and "loss/count".
    """

    def __init__(self, handle: c_void_p, device: torch.device) -> None:
        self.handle = handle
        weakref.finalize(self, library().fsdpc_forward_destroy, handle)
        found: list[tuple[str, int, torch.dtype, list[int]]] = []

        def receive(pointer: Any) -> None:
            tensor = pointer.contents
            dtype = getattr(torch, tensor.dtype.decode())
            found.append((tensor.name.decode(), tensor.data, dtype, tensor.shape[: tensor.rank]))

        library().fsdpc_forward_results(handle, fsdpc_tensor_fn(receive))
        self.results = {
            name: tensor_over(address, math.prod(shape), dtype, device, None).view(shape).clone()
            for name, address, dtype, shape in found
        }
