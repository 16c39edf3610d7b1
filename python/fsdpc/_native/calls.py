"""Module calls in the runtime, and the collectives for modules that run in PyTorch."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_int64
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import StepError
from .bindings import fsdpc_part, fsdpc_run, fsdpc_whole
from .library import NamedTensors, check, describe, encode, library
from .runtime import NativeTrainer


@dataclass(frozen=True)
class Run:
    """One rank's part in one run of a program. The fields are those of `fsdpc_run`."""

    program: int
    dims: Sequence[int] = ()
    is_idle: bool = False
    seed: int = 0

    def with_saved(self, saved: Tensor | None) -> fsdpc_run:
        dims = (c_int64 * len(self.dims))(*self.dims)
        address, size = (None, 0) if saved is None else (saved.data_ptr(), saved.nbytes)
        return fsdpc_run(self.program, len(dims), dims, self.is_idle, self.seed, address, size)


@dataclass(frozen=True)
class Whole:
    """The fields are those of `fsdpc_whole`. The tensor is contiguous."""

    parameter: int
    dtype: torch.dtype
    tensor: Tensor | None
    adds: bool = False


def move_memory(storage: torch.UntypedStorage, target: Tensor) -> None:
    """Has every tensor over `storage` lie in the memory of `target`, which is of the same size and is used up."""
    check(library().fsdpc_swap_storages(storage._cdata, target.untyped_storage()._cdata))


class NativeCalls:
    """The caller keeps all tensors alive until a method has returned, or until it has waited for its ticket."""

    def __init__(self, trainer: NativeTrainer) -> None:
        self.trainer = trainer

    def _call(self, name: str, *arguments: object) -> None:
        # The runtime's threads could not write a tensor that it has wrapped in inference mode.
        with torch.inference_mode(False):
            check(self.trainer.call(name, *arguments), StepError)

    def _number(self, name: str, *arguments: object) -> int:
        number = c_int64()
        self._call(name, *arguments, ctypes.byref(number))
        return number.value

    def load(self, path: Path) -> int:
        return self._number("load_call", os.fsencode(path))

    def saved_bytes(self, run: Run) -> int:
        return self._number("saved_bytes", run.with_saved(None))

    def forward(self, run: Run, saved: Tensor | None, inputs: NamedTensors, outputs: NamedTensors) -> None:
        self._call("call_forward", run.with_saved(saved), describe(inputs), describe(outputs))

    def backward(
        self, run: Run, saved: Tensor | None, adds: bool, of_outputs: NamedTensors, of_inputs: NamedTensors
    ) -> None:
        self._call("call_backward", run.with_saved(saved), adds, describe(of_outputs), describe(of_inputs))

    def gradient_address(self, parameter: int) -> int:
        part = fsdpc_part()
        self._call("gradient_memory", parameter, part)
        return int(part.data or 0)

    def gather(self, wholes: Sequence[Whole]) -> int:
        return self._start("gather", wholes)

    def reduce(self, wholes: Sequence[Whole]) -> int:
        return self._start("reduce", wholes)

    def _start(self, name: str, wholes: Sequence[Whole]) -> int:
        items = [
            fsdpc_whole(
                whole.parameter,
                encode(str(whole.dtype).removeprefix("torch.")),
                None if whole.tensor is None else whole.tensor.data_ptr(),
                whole.adds,
            )
            for whole in wholes
        ]
        return self._number(name, len(items), (fsdpc_whole * len(items))(*items))

    def wait(self, ticket: int) -> None:
        self._call("wait", ticket)
