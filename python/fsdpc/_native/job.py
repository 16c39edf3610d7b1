"""How the ranks of a script that has a process group find each other: through that group's store."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import hashlib
from collections.abc import Sequence

from torch import distributed

from .bindings import fsdpc_job, fsdpc_store


def current_job(timeout: float, ranks: Sequence[int] | None = None) -> fsdpc_job:
    """Of these ranks of the process group, or of all. Without one, the runtime reads the launcher's variables."""
    if not distributed.is_available() or not distributed.is_initialized():
        return fsdpc_job(0, 0, None, timeout)
    # A collective would need the group's back end to be ready, which for NCCL means a chosen GPU.
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    members = list(range(distributed.get_world_size()) if ranks is None else ranks)
    name = f"fsdpc/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
    prefix = f"{name}/{store.add(f'{name}/trainers/{rank}', 1)}/"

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
    return fsdpc_job(members.index(rank), len(members), ctypes.pointer(functions), timeout)
