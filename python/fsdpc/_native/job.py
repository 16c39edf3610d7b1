"""How the ranks of a script that has a process group find each other: through that group's store."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p

from torch import distributed

_Access = ctypes.CFUNCTYPE(c_int64, c_char_p, c_void_p, c_int64)


class _Store(ctypes.Structure):
    _fields_ = (("set", _Access), ("get", _Access))


class Job(ctypes.Structure):
    _fields_ = (("rank", c_int64), ("size", c_int64), ("store", POINTER(_Store)), ("timeout_seconds", c_double))


def current_job(timeout: float) -> Job:
    """Without a process group, the runtime reads the launcher's variables."""
    if not distributed.is_available() or not distributed.is_initialized():
        return Job(0, 0, None, timeout)
    # A collective would need the group's back end to be ready, which for NCCL means a chosen GPU.
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    prefix = f"fsdpc/{store.add(f'fsdpc/trainers/{rank}', 1)}/"

    def set_value(key: bytes, value: int, size: int) -> int:
        with contextlib.suppress(RuntimeError):
            store.set(prefix + key.decode(), ctypes.string_at(value, size))  # type: ignore[arg-type]
            return size
        return -1

    def get_value(key: bytes, value: int, room: int) -> int:
        with contextlib.suppress(RuntimeError):
            store.wait([prefix + key.decode()], datetime.timedelta(seconds=min(timeout, 1e8)))
            found = store.get(prefix + key.decode())
            ctypes.memmove(value, found, min(room, len(found)))
            return len(found)
        return -1

    return Job(
        rank, distributed.get_world_size(), ctypes.pointer(_Store(_Access(set_value), _Access(get_value))), timeout
    )
