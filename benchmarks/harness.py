"""Runs a measurement in fresh processes, joined by Gloo."""

from __future__ import annotations

import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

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


def _join(rank: int, ranks: int, threads: int, store: str) -> None:
    torch.set_num_threads(threads)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)


class Job:
    """Ranks that stay alive between calls, so that jobs can take turns."""

    def __init__(self, ranks: int, threads: int = 1) -> None:
        os.environ.update(OMP_NUM_THREADS=str(threads), GLOO_SOCKET_IFNAME="lo", TRANSFORMERS_VERBOSITY="error")
        self._stack = ExitStack()
        store = f"{self._stack.enter_context(tempfile.TemporaryDirectory())}/store"
        context = multiprocessing.get_context("spawn")
        self._pools = [self._stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(ranks)]
        self.run(_join, ranks, threads, store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, work: Callable[..., Result], *arguments: Any) -> list[Result]:
        """What `work(rank, *arguments)` returns on each rank."""
        calls = [pool.submit(work, rank, *arguments) for rank, pool in enumerate(self._pools)]
        if failures := [error for call in wait(calls, return_when=FIRST_EXCEPTION).done if (error := call.exception())]:
            # The other ranks may be waiting for the one that failed.
            for process in multiprocessing.active_children():
                process.kill()
            raise failures[0]
        return [call.result() for call in calls]


def on_ranks(ranks: int, measure: Callable[..., Result], *arguments: Any) -> list[Result]:
    """What `measure(rank, *arguments)` returns on each rank of a fresh job."""
    with Job(ranks) as job:
        return job.run(measure, *arguments)
