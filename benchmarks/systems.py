"""fsdpc and its peers, each set up as its documentation advises."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fsdpc
from workloads import RANKS

Batch = dict[str, torch.Tensor]
# Trains on a batch, and returns this rank's loss or the mean over the ranks.
Step = Callable[[Batch], float]
# Sets a model up, given an example batch.
System = Callable[[nn.Module, Batch], Step]


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def eager_step(model: nn.Module, optimizer: torch.optim.Optimizer, max_grad_norm: float | None = None) -> Step:
    def step(batch: Batch) -> float:
        loss = model(**batch).loss
        loss.backward()
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def shard_with_fsdp2(
    model: nn.Module, compiled: bool, bf16: bool = False, shard: Callable[..., object] = fully_shard
) -> None:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
        if compiled:
            block.compile()
        shard(block, mesh=mesh, mp_policy=policy)
    shard(model, mesh=mesh, mp_policy=policy)


def with_fsdp2(model: nn.Module, _example: Batch, compiled: bool, bf16: bool = False) -> Step:
    shard_with_fsdp2(model, compiled, bf16)
    return eager_step(model, adamw(model))


def with_ddp(model: nn.Module, _example: Batch) -> Step:
    return eager_step(DistributedDataParallel(model, gradient_as_bucket_view=True), adamw(model))


def with_fsdpc(model: nn.Module, example: Batch, **options: Any) -> Step:
    trainer = fsdpc.Trainer(model, adamw(model), example, **options)
    return lambda batch: float(trainer.step(batch).loss)


SYSTEMS: dict[str, System] = {
    "fsdpc": functools.partial(with_fsdpc, gemm="onednn"),
    "fsdpc-aten-gemm": functools.partial(with_fsdpc, gemm="aten"),
    "fsdp2": functools.partial(with_fsdp2, compiled=False),
    "fsdp2-compiled": functools.partial(with_fsdp2, compiled=True),
    "ddp": with_ddp,
}
BF16_SYSTEMS: dict[str, System] = {
    "fsdpc-bf16": functools.partial(with_fsdpc, precision="bf16"),
    "fsdp2-bf16": functools.partial(with_fsdp2, compiled=False, bf16=True),
    "fsdp2-compiled-bf16": functools.partial(with_fsdp2, compiled=True, bf16=True),
}
