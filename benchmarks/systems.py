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
from workloads import RANKS, Workload

Batch = dict[str, torch.Tensor]
# Trains on a batch, and returns this rank's loss or the mean over the ranks.
Step = Callable[[Batch], float]
# Sets a workload's model up, given an example batch.
System = Callable[[Workload, nn.Module, Batch], Step]


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)


def eager_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, max_grad_norm: float | None = None, autocast: bool = False
) -> Step:
    def step(batch: Batch) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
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


def with_fsdp2(workload: Workload, model: nn.Module, _example: Batch, compiled: bool) -> Step:
    shard_with_fsdp2(model, compiled, workload.bf16)
    return eager_step(model, adamw(model), workload.max_grad_norm)


def with_ddp(workload: Workload, model: nn.Module, _example: Batch, compiled: bool) -> Step:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if compiled:
        wrapped.compile()
    return eager_step(wrapped, adamw(model), workload.max_grad_norm, workload.bf16)


def with_torch(workload: Workload, model: nn.Module, _example: Batch, compiled: bool) -> Step:
    if compiled:
        model.compile()
    return eager_step(model, adamw(model), workload.max_grad_norm, workload.bf16)


def with_fsdpc(workload: Workload, model: nn.Module, example: Batch, **options: Any) -> Step:
    options |= workload.trainer_options()
    trainer = fsdpc.Trainer(model, adamw(model), example, threads=torch.get_num_threads(), **options)
    return lambda batch: float(trainer.step(batch).loss)


SYSTEMS: dict[str, System] = {
    "fsdpc": with_fsdpc,
    "fsdpc-aten-gemm": functools.partial(with_fsdpc, gemm="aten"),
    "fsdp2": functools.partial(with_fsdp2, compiled=False),
    "fsdp2-compiled": functools.partial(with_fsdp2, compiled=True),
    "ddp": functools.partial(with_ddp, compiled=False),
    "ddp-compiled": functools.partial(with_ddp, compiled=True),
}
ONE_RANK_SYSTEMS: dict[str, System] = {
    "fsdpc": SYSTEMS["fsdpc"],
    "fsdpc-aten-gemm": SYSTEMS["fsdpc-aten-gemm"],
    "eager": functools.partial(with_torch, compiled=False),
    "torch.compile": functools.partial(with_torch, compiled=True),
}
