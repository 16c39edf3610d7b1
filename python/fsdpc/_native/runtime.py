"""Binds the runtime's C interface, `fsdpc/trainer.h`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._support import install
from .._support.device import DeviceRequest, tensor_over
from ..errors import CaptureError, CommunicationError, DeviceError, Error, StateError, StepError
from .job import Job, current_job

NamedTensors = Mapping[str, torch.Tensor]


class _Device(ctypes.Structure):
    _fields_ = (
        ("target", c_char_p),
        ("index", c_int64),
        ("gemm", c_char_p),
        *((name, c_int64) for name in ("share_gpus", "no_cuda_graphs", "stress")),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class _Tensors(ctypes.Structure):
    _fields_ = (("count", c_int64), ("items", POINTER(_Tensor)))


class _Fact(ctypes.Structure):
    _fields_ = (("description", c_char_p), ("value", c_char_p))


class _Part(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("first_element", "elements", "steps", "states")))


_Report = ctypes.CFUNCTYPE(None, c_char_p, c_double)
_Receive = ctypes.CFUNCTYPE(None, c_char_p, c_void_p, c_int64)

# In the order of `fsdpc_state`.
STATES = ("weights", "exp_avg", "exp_avg_sq", "momentum_buffer", "master")


@dataclass(frozen=True)
class Part:
    """What a rank holds of a flattened parameter. `view` is the training storage itself."""

    view: torch.Tensor
    first_element: int


@dataclass(frozen=True)
class Record:
    """How often a parameter has been updated, and which of `STATES` the optimizer keeps for it."""

    steps: int
    states: list[str]


# Name -> the result, and the arguments after the trainer.
_METHODS: dict[str, tuple[Any, list[Any]]] = {
    "destroy": (None, []),
    "rank": (c_int64, []),
    "size": (c_int64, []),
    "threads": (c_int64, []),
    "device_index": (c_int64, []),
    "numbers": (c_int, [_Receive]),
    "warnings": (c_int, [_Receive]),
    "agree": (c_int, [c_char_p, c_char_p, c_int64, POINTER(_Fact)]),
    "exchange": (c_int, [c_char_p, c_int64, _Receive]),
    "follow_rank_zero": (c_int, [POINTER(_Tensors)]),
    "use": (c_int, [c_char_p]),
    "part": (c_int, [c_int64, c_int64, POINTER(_Part)]),
    "return_parts": (c_int, []),
    "set_record": (c_int, [c_int64, c_int64, c_int64]),
    "load_fitting_weights": (c_int, [c_char_p, c_char_p, c_int64, POINTER(c_char_p), _Receive]),
    "get_optimizer_state": (c_int, [c_int64, POINTER(_Tensors)]),
    "counters": (c_int, [_Report]),
    "start_profile": (c_int, []),
    "end_profile": (c_int, [_Receive]),
    "save": (c_int, [c_char_p, c_char_p, POINTER(_Tensors), c_int64, c_int64]),
    "finish_save": (c_int, []),
    "find_checkpoint": (c_int, [c_char_p, c_int64, c_char_p, _Receive]),
    "restore": (c_int, []),
    "share_buffers": (c_int, [POINTER(_Tensors)]),
    "get_weights": (c_int, [POINTER(_Tensors)]),
    "step": (c_int, [c_int64, POINTER(_Tensors), c_char_p, c_char_p, _Report]),
    "evaluate": (c_int, [c_int64, POINTER(_Tensors), c_char_p, _Report]),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(install.runtime_library()))
    library.fsdpc_last_error.restype = c_char_p
    library.fsdpc_trainer_create.argtypes = [POINTER(Job), POINTER(_Device), c_uint64, POINTER(c_void_p)]
    for name, (result, arguments) in _METHODS.items():
        function = getattr(library, f"fsdpc_trainer_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return library


# Marks an error that the other ranks need not be told of.
_KNOWN_TO_ALL = "_is_known_to_all_ranks"


def _check(status: int, agreed: type[Error] = StateError) -> None:
    """`agreed` is the class of an error that all ranks raise."""
    if status != 0:
        kind = {2: agreed, 3: CommunicationError}.get(status, Error)
        error = kind(_library().fsdpc_last_error().decode(errors="replace"))
        vars(error)[_KNOWN_TO_ALL] = kind is not Error
        raise error


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _text(text: str) -> bytes:
    return text.encode(errors="replace")


def _describe(tensors: NamedTensors) -> _Tensors:
    """Points at contiguous tensors, which the caller keeps alive."""
    items = [
        _Tensor(
            _text(name),
            _text(str(tensor.dtype).removeprefix("torch.")),
            tensor.dim(),
            (c_int64 * tensor.dim())(*tensor.shape),
            tensor.data_ptr(),
        )
        for name, tensor in tensors.items()
    ]
    return _Tensors(len(items), (_Tensor * len(items))(*items))


def _destroy(handle: c_void_p, owner: int) -> None:
    # A forked child, such as a data loader's worker, has none of the trainer's threads to join.
    if os.getpid() == owner:
        _library().fsdpc_trainer_destroy(handle)


def return_freed_memory() -> None:
    """Has glibc give back to the system what it has kept of freed tensors."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


class _Loan:
    """Lives as long as any tensor over one part of the weights, and keeps the trainer alive."""

    def __init__(self, trainer: NativeTrainer) -> None:
        self.trainer = trainer


class NativeTrainer:
    """One rank's trainer in the runtime. Creating it waits for the other ranks."""

    def __init__(self, request: DeviceRequest, timeout: float, seed: int) -> None:
        kind, index = request.device.type, request.device.index
        flags = request.share_gpus, not request.cuda_graphs, request.stress
        device = _Device(_text(kind), -1 if index is None else index, _text(request.gemm), *flags)
        self._handle = c_void_p()
        _check(
            _library().fsdpc_trainer_create(current_job(timeout), device, seed, ctypes.byref(self._handle)), DeviceError
        )
        weakref.finalize(self, _destroy, self._handle, os.getpid())
        self.rank: int = self._call("rank")
        self.size: int = self._call("size")
        self.threads: int = self._call("threads")
        self.device = torch.device(kind, self._call("device_index")) if kind == "cuda" else torch.device(kind)
        if kind == "cuda":
            torch.cuda.init()
        self._buffers: NamedTensors = {}
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        # Whether the runtime has given out weights since it was last told that all have been returned.
        self._has_lent = False

    def _call(self, name: str, *arguments: object) -> Any:
        return getattr(_library(), f"fsdpc_trainer_{name}")(self._handle, *arguments)

    @contextlib.contextmanager
    def together(self, call: str, agreed: type[Error] = StateError) -> Iterator[None]:
        """If the block raises on one rank, the others raise `agreed`, and do not wait for it."""
        try:
            yield
        except Exception as error:
            if not vars(error).get(_KNOWN_TO_ALL):
                self._call("agree", _text(call), _text(message_of(error)), 0, None)
            raise
        self.agree(call, {}, agreed)

    def agree(self, call: str, facts: Mapping[str, object], agreed: type[Error] = StateError) -> None:
        """Raises on all ranks, naming the difference, unless all have the same values. The keys describe them."""
        described = (_Fact * len(facts))(*(_Fact(_text(key), _text(str(value))) for key, value in facts.items()))
        _check(self._call("agree", _text(call), b"", len(facts), described), agreed)

    def require_same(self, what: str, value: object) -> None:
        """The same for a value that is too long to show."""
        self.agree("a comparison", {what: f"digest {hashlib.sha256(repr(value).encode()).hexdigest()[:8]}"})

    def _collect(self, name: str, *arguments: object) -> list[tuple[str, bytes]]:
        """Calls a function that hands out blobs."""
        received: list[tuple[str, bytes]] = []
        receive = _Receive(
            lambda key, data, size: received.append((key.decode(errors="replace"), ctypes.string_at(data, size)))
        )
        _check(self._call(name, *arguments, receive))
        return received

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message."""
        return [each for _, each in self._collect("exchange", message, len(message))]

    def exchange_json(self, value: object) -> list[Any]:
        return [json.loads(each) for each in self.exchange(json.dumps(value).encode())]

    def load_weights(self, path: bytes, frozen_model: str, reshaped: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """Returns the names that are missing from the files, and those that the model has no use for.

        A tensor in `reshaped` counts as missing if the files have it in another shape.
        """
        names = (c_char_p * len(reshaped))(*map(_text, reshaped))
        received = self._collect("load_fitting_weights", path, _text(frozen_model), len(reshaped), names)
        missing, unused = (
            [n.decode(errors="replace") for kind, n in received if kind == k] for k in ("missing", "unused")
        )
        return missing, unused

    def follow_rank_zero(self, tensors: NamedTensors) -> None:
        _check(self._call("follow_rank_zero", _describe(tensors)), CaptureError)

    def use(self, library: Path) -> None:
        _check(self._call("use", os.fsencode(library)))

    def _part(self, parameter: int, state: str) -> _Part:
        part = _Part()
        _check(self._call("part", parameter, STATES.index(state), part))
        self._has_lent |= state == "weights"
        return part

    def part(self, parameter: int, dtype: torch.dtype, state: str = "weights") -> Part:
        part, owner = self._part(parameter, state), _Loan(self)
        if state == "weights":
            self._loans.add(owner)
        with torch.inference_mode(False):
            return Part(tensor_over(part.data, part.elements, dtype, self.device, owner), part.first_element)

    def record_of(self, parameter: int) -> Record:
        part = self._part(parameter, "weights")
        return Record(part.steps, [state for bit, state in enumerate(STATES) if part.states >> bit & 1])

    def set_record(self, parameter: int, record: Record) -> None:
        _check(self._call("set_record", parameter, record.steps, sum(1 << STATES.index(s) for s in record.states)))

    def share_buffers(self, tensors: NamedTensors) -> None:
        _check(self._call("share_buffers", _describe(tensors)))
        self._buffers = {name: tensor.detach() for name, tensor in tensors.items()}

    def get_weights(self, tensors: NamedTensors) -> None:
        _check(self._call("get_weights", _describe(tensors)))

    def run(self, batches: Sequence[NamedTensors], settings: str | None, refusal: str) -> dict[str, torch.Tensor]:
        """A step with these settings or, without any, an evaluation. A GPU may still be working on the results."""
        if self._has_lent and not self._loans:
            _check(self._call("return_parts"))
            self._has_lent = False
        described = (_Tensors * len(batches))(*map(_describe, batches))
        name, *rest = ("evaluate",) if settings is None else ("step", _text(settings))
        _check(self._call(name, len(batches), described, *rest, _text(refusal), _Report()), StepError)
        addresses: dict[str, int] = {}
        _check(self._call("numbers", _Receive(lambda key, address, _: addresses.update({key.decode(): address}))))
        first, size = min(addresses.values()), torch.float64.itemsize
        copy = tensor_over(
            first, (max(addresses.values()) - first) // size + 1, torch.float64, self.device, self
        ).clone()
        return {key: copy[(address - first) // size] for key, address in addresses.items()}

    def take_warnings(self) -> list[str]:
        return [text.decode() for _, text in self._collect("warnings")]

    def get_optimizer_state(self, targets: Mapping[str, NamedTensors]) -> None:
        """`targets` has, for each of `STATES`, the tensors to fill."""
        described = (_Tensors * len(STATES))(*(_describe(targets[state]) for state in STATES))
        _check(self._call("get_optimizer_state", len(STATES), described))

    def counters(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        _check(self._call("counters", _Report(lambda name, value: counts.update({name.decode(): int(value)}))))
        return counts

    @contextlib.contextmanager
    def profiling(self) -> Iterator[dict[str, bytes]]:
        """What it yields gets the table and the trace, once the block has ended without an error."""
        results: dict[str, bytes] = {}
        _check(self._call("start_profile"))
        try:
            yield results
        except BaseException:
            self._call("end_profile", _Receive())
            raise
        results.update(self._collect("end_profile"))

    def save(self, folder: bytes, groups: str, blobs: NamedTensors, keep: int, wait: bool) -> None:
        _check(self._call("save", folder, _text(groups), _describe(blobs), keep, wait))

    def finish_save(self) -> None:
        _check(self._call("finish_save"))

    def find_checkpoint(self, folder: bytes, step: int, groups: str) -> list[tuple[str, bytes]]:
        return self._collect("find_checkpoint", folder, step, _text(groups))

    def restore(self) -> None:
        _check(self._call("restore"))
