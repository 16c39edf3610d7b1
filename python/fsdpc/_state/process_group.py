"""The process group that DTensors need, for a script that has started none."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch._C._distributed_c10d import HashStore, TCPStore

from .._native.runtime import NativeTrainer
from ..errors import StateError

_LOOPBACK = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def _is_on_one_host(native: NativeTrainer) -> bool:
    host = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return len(set(native.exchange(host.encode()))) == 1


def _loopback_store(native: NativeTrainer) -> TCPStore:
    """By itself, PyTorch's store would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0)) if native.rank == 0 else None
    port = native.exchange_json(listener and listener.getsockname()[1])[0]
    descriptor = listener.detach() if listener else None
    return TCPStore(_LOOPBACK, port, native.size, native.rank == 0, master_listen_fd=descriptor)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    with mock.patch.dict(os.environ, dict.fromkeys(set(_INTERFACE_VARIABLES) - set(os.environ), "lo")):
        yield


def ensure_process_group(device: torch.device) -> None:
    """Starts one for a process that trains alone."""
    if not distributed.is_initialized():
        with _on_loopback():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


@contextlib.contextmanager
def process_group(native: NativeTrainer, backend: str) -> Iterator[None]:
    """Collective, if there is no group yet. On one host, it and those made in the block listen on loopback only."""
    with contextlib.ExitStack() as stack:
        if distributed.is_initialized():
            pass
        elif _is_on_one_host(native):
            stack.enter_context(_on_loopback())
            store = _loopback_store(native)
            distributed.init_process_group(backend, store=store, rank=native.rank, world_size=native.size)
        elif "RANK" in os.environ:
            distributed.init_process_group(backend)
        else:
            raise StateError("DTensors need a process group; under mpirun or srun, call init_process_group first")
        yield
