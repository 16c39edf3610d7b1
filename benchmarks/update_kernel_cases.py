"""The kernel that the compiler generates from `torch.optim.AdamW`, for instructions.py."""

from __future__ import annotations

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

import fsdpc
import triton_update
from fused_step import FusedStep
from kernel_cases import Case, triton_launch
from sass import Launch

ELEMENTS = 2048 * 2048
# Those of fsdpc/update_abi.h. A thread takes four elements in each trip.
THREADS, BLOCK_ELEMENTS = 256, 16384
# Triton's block of elements, and its warps.
CONFIGURATIONS = ((1024, 4), (2048, 4), (4096, 4), (4096, 8))


def our_launch(precision: str) -> Launch:
    model = torch.nn.Linear(8, 8, bias=False)
    optimizer, batch = torch.optim.AdamW(model.parameters()), {"x": torch.randn(2, 8)}
    with tempfile.TemporaryDirectory() as folder:
        fsdpc.export(model, optimizer, batch, folder, lambda model, batch: model(batch["x"]).sum(), precision=precision)
        ptx = FusedStep(Path(folder), precision).ptx
    [kernel] = re.findall(r"\.entry (update_\w+)", ptx)
    return Launch(ptx, kernel, ELEMENTS // BLOCK_ELEMENTS * THREADS, [BLOCK_ELEMENTS / THREADS / 4, 0])


def cases() -> Iterator[Case]:
    types = defaultdict(lambda: "*fp32", rounded="*bf16", count="i32")
    for precision, rounds in (("fp32", False), ("bf16-params", True)):
        peers = [
            [triton_launch(triton_update.adamw, types, {"ROUNDS": rounds, "BLOCK": block}, ELEMENTS // block, warps)]
            for block, warps in CONFIGURATIONS
        ]
        yield Case(f"AdamW, {precision}", ELEMENTS, [our_launch(precision)], peers, ELEMENTS * (14 if rounds else 12))
