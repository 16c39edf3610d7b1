"""Where a trainer computes, and tensors over the memory that it has there."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import CaptureError

Device = str | torch.device


@dataclass(frozen=True)
class DeviceRequest:
    """A GPU without an index stands for the one that the rank's place on its host gives."""

    device: torch.device
    gemm: str
    share_gpus: bool
    cuda_graphs: bool
    stress: bool


def choose_device(asked: Device | None, models: Iterable[object]) -> torch.device:
    """The one asked for or, without that, the GPU that a model is on, or the CPU."""
    modules = [model for model in models if isinstance(model, nn.Module)]
    gpus = sorted({t.device.index for m in modules for t in (*m.parameters(), *m.buffers()) if t.is_cuda})
    if len(gpus) > 1:
        raise CaptureError(f"the model is on the GPUs {gpus}; a rank trains on one")
    if asked is None:
        return torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {asked!r}")
    return torch.device("cuda", gpus[0]) if gpus and device == torch.device("cuda") else device


class _CudaBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def tensor_over(address: int, elements: int, dtype: torch.dtype, device: torch.device, owner: object) -> torch.Tensor:
    """A flat tensor that keeps `owner` alive, and so never dangles."""
    size = elements * dtype.itemsize
    if size == 0:
        return torch.empty(0, dtype=dtype, device=device)
    if device.type == "cuda":
        return torch.as_tensor(_CudaBytes(address, size, owner), device=device).view(dtype)
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["owner"] = owner
    return torch.frombuffer(memory, dtype=dtype)


def raw_bytes(tensor: torch.Tensor) -> bytes:
    """Its elements in row-major order."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else b""
