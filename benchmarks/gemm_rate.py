"""The best rate of fp32 matrix multiplication on one thread, from which the matmul floor follows."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import time
from collections.abc import Callable
from ctypes import c_char, c_float, c_int64, c_void_p
from typing import Any

import torch

# Rows, columns and depth of the matmuls in the workloads.
_SHAPES = ((256, 1408, 512), (1024, 1408, 512), (256, 3072, 768), (1024, 1024, 1024))
_REPEATS = 20

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


def _onednn() -> Multiply:
    sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl"), os.RTLD_DEEPBIND).dnnl_sgemm
    matrix: list[Any] = [c_void_p, c_int64]
    sgemm.argtypes = [c_char, c_char, c_int64, c_int64, c_int64, c_float, *matrix, *matrix, c_float, *matrix]

    def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        (m, k), n = a.shape, b.shape[1]
        if sgemm(b"N", b"N", m, n, k, 1, a.data_ptr(), k, b.data_ptr(), n, 0, out.data_ptr(), n) != 0:
            raise RuntimeError("dnnl_sgemm failed")

    return multiply


def _best_rate(multiply: Multiply) -> float:
    best = 0.0
    for m, n, k in _SHAPES:
        a, b, out = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
        for _ in range(_REPEATS):
            start = time.perf_counter()
            multiply(a, b, out)
            best = max(best, 2 * m * n * k / (time.perf_counter() - start))
    return best


def gemm_rates(_rank: int) -> dict[str, float]:
    """Library -> FLOP/s."""
    return {"oneDNN": _best_rate(_onednn()), "ATen": _best_rate(lambda a, b, out: torch.mm(a, b, out=out))}
