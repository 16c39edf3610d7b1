"""The best rate of matrix multiplication on a rank's threads, from which the matmul floor follows."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import os
import statistics
import timeit
from collections.abc import Callable
from ctypes import c_char, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import distributed

# Rows, columns and depth of the matmuls in the workloads.
_SHAPES = ((256, 1408, 512), (1024, 1408, 512), (256, 3072, 768), (1024, 1024, 1024))
_REPEATS = 5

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


def _aten(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(a, b, out=out)


def _best_rate(multiply: Multiply, dtype: torch.dtype = torch.float32) -> float:
    """Of the shape on which the library is fastest. A shape's time is the median of its calls."""
    rates = []
    for m, n, k in _SHAPES:
        a, b, out = (torch.randn(shape).to(dtype) for shape in ((m, k), (k, n), (m, n)))
        seconds = timeit.repeat(functools.partial(multiply, a, b, out), number=1, repeat=_REPEATS)
        rates.append(2 * m * n * k / statistics.median(seconds))
    return max(rates)


def gemm_rates(_rank: int, bf16: bool) -> dict[str, float]:
    """Library -> FLOP/s. With `bf16` the float32 rates count too: they are the best where bf16 has no instructions."""
    distributed.barrier()
    rates = {"oneDNN": _best_rate(_onednn()), "ATen": _best_rate(_aten)}
    return rates | ({"ATen in bf16": _best_rate(_aten, torch.bfloat16)} if bf16 else {})
