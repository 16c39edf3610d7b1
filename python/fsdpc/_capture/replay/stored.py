"""Keeps what a trace has come to, with the logs of its passes, for later processes."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import sympy
import torch

from ..._model.inventory import Inventory
from ..dims import Settled
from ..summary import Summary
from ..writer import Functions
from .passes import Pass

_PACKAGE = Path(__file__).parents[2]


class Store(Protocol):
    """It must give back only what this user has put in, undamaged, since that is unpickled."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class StoredTrace:
    passes: Sequence[Pass]
    functions: Functions
    summary: Summary
    settled: Settled

    @staticmethod
    def read(store: Store, key: str) -> StoredTrace | None:
        data = store.read(key)
        return None if data is None else pickle.loads(zlib.decompress(data))

    def write(self, store: Store, key: str) -> None:
        store.write(key, zlib.compress(pickle.dumps(self), level=1))


@functools.cache
def _installation() -> object:
    stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in _PACKAGE.rglob("*.py")]
    return sorted(stamps), sys.version, torch.__version__, torch.version.git_version, sympy.__version__


def key_of_trace(inventory: Inventory, question: object) -> str:
    """With `question`, it covers all that a trace depends on besides the calls of the model's code."""
    with torch._C.DisableTorchFunction():
        tensors = [
            (entry.name, entry.frozen_model, entry.tensor.dtype, tuple(entry.tensor.shape), entry.tensor.requires_grad)
            for entry in inventory.parameters + inventory.buffers
        ]
    # These only keep models apart that would replace each other's entries.
    modules = [(type(module).__qualname__, module.training) for _, module in inventory.modules()]
    switches = sorted((name, value) for name, value in os.environ.items() if name.startswith("TORCH_"))
    state = torch.get_default_dtype(), torch.is_anomaly_enabled(), switches
    facts = _installation(), state, len(inventory.parameters), tensors, inventory.tables, modules, question
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()
