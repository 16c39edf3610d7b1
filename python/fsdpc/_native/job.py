"""How the ranks of a script that has a process group find each other: through that group's store."""

from __future__ import annotations

import contextlib
import ctypes
import datetime

from torch import distributed

from .bindings import fsdpc_job, fsdpc_store


def current_job(timeout: float) -> fsdpc_job:
    """Without a process group, the runtime reads the launcher's variables."""
    if not distributed.is_available() or not distributed.is_initialized():
        return fsdpc_job(0, 0, None, timeout)
    # A collective would need the group's back end to be ready, which for NCCL means a chosen GPU.
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    prefix = f"fsdpc/{store.add(f'fsdpc/trainers/{rank}', 1)}/"

    def set_value(key: bytes, value: int, size: int) -> int:
        with contextlib.suppress(RuntimeError):
            store.set(prefix + key.decode(), ctypes.string_at(value, size))  # type: ignore[arg-type]
            return size
        return -1

    def get_value(key: bytes, value: int, capacity: int) -> int:
        with contextlib.suppress(RuntimeError):
            store.wait([prefix + key.decode()], datetime.timedelta(seconds=min(timeout, 1e8)))
            found = store.get(prefix + key.decode())
            ctypes.memmove(value, found, min(capacity, len(found)))
            return len(found)
        return -1

    functions = fsdpc_store()
    functions.set, functions.get = type(functions.set)(set_value), type(functions.get)(get_value)
    return fsdpc_job(rank, distributed.get_world_size(), ctypes.pointer(functions), timeout)
