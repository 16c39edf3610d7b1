"""Runs a measurement in fresh processes: one thread to a rank, joined by Gloo."""

from __future__ import annotations

import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

Result = TypeVar("Result")


def memory_bytes(field: str) -> int:
    """This process's resident size: "VmRSS" now, or "VmHWM" at its peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) << 10


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def _as_rank(rank: int, ranks: int, store: str, measure: Callable[..., Result], *arguments: Any) -> Result:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    try:
        return measure(rank, *arguments)
    finally:
        distributed.destroy_process_group()


def on_ranks(ranks: int, measure: Callable[..., Result], *arguments: Any) -> list[Result]:
    """What `measure(rank, *arguments)` returns on each rank."""
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TRANSFORMERS_VERBOSITY="error")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [pool.submit(_as_rank, rank, ranks, f"{folder}/store", measure, *arguments) for rank in range(ranks)]
        return [job.result() for job in jobs]
