"""The loss kernel of runtime/device/cuda/Kernels.cu, forward and backward in one, for instructions.py."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import triton_loss
from kernel_cases import Case, triton_launch
from sass import Launch

IMAGE = Path(__file__).resolve().parents[1] / "build" / "runtime" / "Kernels.fatbin"
ROWS = 2048
VOCABULARIES = (32000, 50257, 128256)
# Triton's name for each dtype of logits, ours, and its bytes.
DTYPES = (("bf16", "bf16", 2), ("fp32", "f32", 4))
# Triton's block of logits, and its warps.
CONFIGURATIONS = ((4096, 4), (8192, 4), (8192, 8), (16384, 8), (16384, 32))


def read_ptx() -> str:
    if not IMAGE.exists():
        raise SystemExit(f"there is no {IMAGE}: build the CUDA back end")
    image = IMAGE.read_bytes()
    return image[image.index(b".version ") :].partition(b"\0")[0].decode()


def our_launch(ptx: str, dtype: str, row_bytes: int) -> Launch:
    """The block size is that of `Kernels::rowLoss`. A warp runs a loop for as long as any of its threads does."""
    vectors = row_bytes // 16
    threads = min(max(1 << (vectors // 4 - 1).bit_length(), 32), 1024)
    trips = [math.ceil((vectors - first) / (2 * threads)) for first in range(0, threads, 32)]
    return Launch(ptx, f"fsdpc_loss_{dtype}", ROWS * threads, [sum(trips) / len(trips)] * 2)


def cases() -> Iterator[Case]:
    ptx = read_ptx()
    for theirs, ours, size in DTYPES:
        types = {"logits": f"*{theirs}", "labels": "*i64", "losses": "*fp32", "pitch": "i32", "in_blocks": "i32"}
        for classes in VOCABULARIES:
            peers = []
            for block, warps in CONFIGURATIONS:
                constants, trips = {"CLASSES": classes, "BLOCK": block}, [classes // block] * 2
                peers.append([triton_launch(triton_loss.cross_entropy, types, constants, ROWS, warps, trips)])
            launch = our_launch(ptx, ours, classes * size)
            elements = ROWS * classes
            yield Case(f"Loss, {classes:,} classes, {theirs}", elements, [launch], peers, elements * size)
