"""One rank's trainer in the runtime, on top of `fsdpc/trainer.h`."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._support.device import DeviceRequest, tensor_over
from .._support.memory import spare_bytes, spare_host_bytes
from ..errors import CaptureError, DeviceError, Error, StateError, StepError
from .bindings import ErrorCode as ErrorCode
from .bindings import (
    Space,
    State,
    fsdpc_blob_fn,
    fsdpc_device,
    fsdpc_fact,
    fsdpc_part,
    fsdpc_report_fn,
    fsdpc_state_fn,
    fsdpc_tensors,
)
from .forward import Forward
from .job import current_job
from .library import (
    NamedTensors,
    check,
    decode_settings,
    describe,
    encode,
    encode_settings,
    is_known_to_all_ranks,
    library,
)
from .parts import Part as Part


@dataclass(frozen=True)
class StateInfo:
    """Something that the optimizer keeps for a parameter, as a program has declared it."""

    parameter: int
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Whether it is the one number in `value`, and takes no device memory.
    on_host: bool
    # Whether the optimizer keeps it as a Python number, and not as a tensor.
    is_number: bool
    is_present: bool
    value: float


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _destroy(handle: c_void_p, owner: int) -> None:
    # A forked child, such as a data loader's worker, has none of the trainer's threads to join.
    if os.getpid() == owner:
        library().fsdpc_trainer_destroy(handle)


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
    """One rank's trainer in the runtime. Creating it waits for the other ranks: those in `ranks`, or all."""

    def __init__(self, request: DeviceRequest, timeout: float, seed: int, ranks: Sequence[int] | None = None) -> None:
        kind, index = request.device.type, request.device.index
        flags = request.share_gpus, not request.cuda_graphs, request.stress
        device = fsdpc_device(encode(kind), -1 if index is None else index, encode(request.gemm), *flags)
        self._handle = c_void_p()
        check(
            library().fsdpc_trainer_create(current_job(timeout, ranks), device, seed, ctypes.byref(self._handle)),
            DeviceError,
        )
        weakref.finalize(self, _destroy, self._handle, os.getpid())
        self.rank: int = self.call("rank")
        self.size: int = self.call("size")
        self.threads: int = self.call("threads")
        self.device = torch.device(kind, self.call("device_index")) if kind == "cuda" else torch.device(kind)
        if kind == "cuda":
            torch.cuda.init()
        self._buffers: NamedTensors = {}
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        # Whether the runtime has given out weights since it was last told that all have been returned.
        self._has_lent = False
        # The runtime's number for each parameter's number and key, as far as it has been asked.
        self._state_numbers: dict[tuple[int, str], int] = {}

    def call(self, name: str, *arguments: object) -> Any:
        """Calls `fsdpc_trainer_NAME`."""
        return getattr(library(), f"fsdpc_trainer_{name}")(self._handle, *arguments)

    @contextlib.contextmanager
    def together(self, call: str, agreed: type[Error] = StateError) -> Iterator[None]:
        """If the block raises on one rank, the others raise `agreed`, and do not wait for it."""
        try:
            yield
        except Exception as error:
            if not is_known_to_all_ranks(error):
                self.call("agree", encode(call), encode(message_of(error)), 0, None)
            raise
        self.agree(call, {}, agreed)

    def agree(
        self,
        call: str,
        facts: Mapping[str, object],
        agreed: type[Error] = StateError,
        codes: Mapping[str, ErrorCode] | None = None,
    ) -> None:
        """Raises on all ranks, naming the difference, unless all have the same values. The keys describe them.

        The error's code is DISAGREEMENT, unless `codes` has another for that key.
        """
        items = [fsdpc_fact(encode(key), encode(str(value)), (codes or {}).get(key, 0)) for key, value in facts.items()]
        described = (fsdpc_fact * len(items))(*items)
        check(self.call("agree", encode(call), b"", len(facts), described), agreed)

    def require_same(self, what: str, value: object) -> None:
        """The same for a value that is too long to show."""
        self.agree("a comparison", {what: f"digest {hashlib.sha256(repr(value).encode()).hexdigest()[:8]}"})

    def _collect(self, name: str, *arguments: object) -> list[tuple[str, bytes]]:
        """Calls a function that hands out blobs."""
        received: list[tuple[str, bytes]] = []
        receive = fsdpc_blob_fn(
            lambda key, data, size: received.append((key.decode(errors="replace"), ctypes.string_at(data, size)))
        )
        check(self.call(name, *arguments, receive))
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
        names = (c_char_p * len(reshaped))(*map(encode, reshaped))
        received = self._collect("load_fitting_weights", path, encode(frozen_model), len(reshaped), names)
        missing, unused = (
            [n.decode(errors="replace") for kind, n in received if kind == k] for k in ("missing", "unused")
        )
        return missing, unused

    def follow_rank_zero(self, tensors: NamedTensors) -> None:
        check(self.call("follow_rank_zero", describe(tensors)), CaptureError)

    def use(self, library: Path) -> None:
        self._return_parts()
        check(self.call("use", os.fsencode(library)))

    def part(self, parameter: int, dtype: torch.dtype, key: str | None = None) -> Part:
        """Of the weights or, with a key, of that state, which must be present and on the device."""
        part, owner = fsdpc_part(), _Loan(self)
        check(self.call("part", parameter, State.WEIGHTS if key is None else self._number_of((parameter, key)), part))
        if key is None:
            self._has_lent = True
            self._loans.add(owner)
        return self._part_of(part, dtype, owner)

    def _part_of(self, part: fsdpc_part, dtype: torch.dtype, owner: object) -> Part:
        space = self.call("space_of", part.data)
        device = self.device if space == Space.DEVICE else torch.device("cpu")
        with torch.inference_mode(False):
            view = tensor_over(part.data, part.elements, dtype, device, owner)
        return Part(view, part.first_element, self.call if space == Space.DISK else None)

    def quantized_bytes(self, parameter: int) -> int:
        """The size of the whole parameter if it is quantised, and otherwise 0."""
        size = c_int64()
        check(self.call("quantized_bytes", parameter, ctypes.byref(size)))
        return size.value

    def spare_bytes(self, of_host: bool = False) -> int:
        """Collective. The least memory that any rank has to spare, on its device or on its host."""
        ranks = self.call("ranks_on_host")
        return int(min(self.exchange_json(spare_host_bytes(ranks) if of_host else spare_bytes(self.device, ranks))))

    def optimizer_states(self) -> list[StateInfo]:
        """All state that programs have declared so far, as the last step has left it."""
        states: list[StateInfo] = []

        def receive(pointer: Any) -> None:
            info, tensor = pointer.contents, pointer.contents.tensor
            key, dtype, shape = tensor.name.decode(), getattr(torch, tensor.dtype.decode()), tensor.shape[: tensor.rank]
            flags = bool(info.on_host), bool(info.is_number), bool(info.is_present)
            states.append(StateInfo(info.parameter, key, dtype, tuple(shape), *flags, info.value))
            self._state_numbers[info.parameter, key] = info.number

        check(self.call("optimizer_states", fsdpc_state_fn(receive)))
        return states

    def _number_of(self, state: tuple[int, str]) -> int:
        """For state that is not declared it is -1, which the runtime refuses on all ranks."""
        if state not in self._state_numbers:
            self.optimizer_states()
        return self._state_numbers.get(state, -1)

    def replace_optimizer_state(self, present: Mapping[tuple[int, str], float]) -> None:
        """Makes exactly this state present, that on the host with its value. The caller fills the others' parts."""
        numbers = (c_int64 * len(present))(*map(self._number_of, present))
        check(self.call("replace_optimizer_state", len(present), numbers, (c_double * len(present))(*present.values())))

    def get_optimizer_state(self, wholes: Mapping[tuple[int, str], torch.Tensor]) -> None:
        """Fills tensors on the CPU with the whole of present device state. All ranks call it, perhaps with none."""
        numbers = (c_int64 * len(wholes))(*map(self._number_of, wholes))
        tensors = {str(index): whole for index, whole in enumerate(wholes.values())}
        check(self.call("get_optimizer_state", numbers, describe(tensors)))

    def settings(self) -> list[dict[str, Any]]:
        """Each group's present settings, with what the optimizer's steps have assigned."""
        return list(decode_settings(dict(self._collect("settings"))["groups"]))

    def share_buffers(self, tensors: NamedTensors) -> None:
        check(self.call("share_buffers", describe(tensors)))
        self._buffers = {name: tensor.detach() for name, tensor in tensors.items()}

    def get_weights(self, tensors: NamedTensors) -> None:
        check(self.call("get_weights", describe(tensors)))

    def run(
        self, batches: Sequence[NamedTensors], settings: str | None, refusal: str, code: int = ErrorCode.NONE
    ) -> dict[str, torch.Tensor]:
        """A step with these settings or, without any, an evaluation. A GPU may still be working on the results.

        A `refusal` fails the call on all ranks, with this code.
        """
        if refusal:
            self.refuse("evaluate" if settings is None else "step", refusal, code)
        self._return_parts()
        described = (fsdpc_tensors * len(batches))(*map(describe, batches))
        name, *rest = ("evaluate",) if settings is None else ("step", encode_settings(settings))
        check(self.call(name, len(batches), described, *rest, b"", fsdpc_report_fn()), StepError)
        return self._numbers()

    def refuse(self, call: str, message: str, code: int = ErrorCode.NONE) -> None:
        """Takes this rank's place in the `call` that the others are in, and raises a StepError on all ranks."""
        check(self.call("refuse", encode(call), encode(message), code), StepError)

    def _return_parts(self) -> None:
        if self._has_lent and not self._loans:
            check(self.call("return_parts"))
            self._has_lent = False

    def _numbers(self) -> dict[str, torch.Tensor]:
        addresses: dict[str, int] = {}
        check(self.call("numbers", fsdpc_blob_fn(lambda key, address, _: addresses.update({key.decode(): address}))))
        first, size = min(addresses.values()), torch.float64.itemsize
        copy = tensor_over(
            first, (max(addresses.values()) - first) // size + 1, torch.float64, self.device, self
        ).clone()
        return {key: copy[(address - first) // size] for key, address in addresses.items()}

    def forward(self, batch: NamedTensors | None) -> Forward:
        """Needs a program that was compiled with `--split-backward`. A rank without a batch passes None."""
        self._return_parts()
        handle = c_void_p()
        check(self.call("forward", None if batch is None else describe(batch), ctypes.byref(handle)), StepError)
        return Forward(handle, self.device)

    def backward(self, forward: Forward, gradient: torch.Tensor | float = 1.0) -> None:
        """Adds the gradients of `gradient` times the loss's sum to the shards. A tensor may be on the device."""
        number = torch.as_tensor(gradient, dtype=torch.float64).reshape(())
        check(self.call("backward", forward.handle, ctypes.cast(number.data_ptr(), POINTER(c_double))), StepError)

    def gradient_part(self, parameter: int, dtype: torch.dtype) -> Part:
        """`dtype` is the parameter's, but at least float32."""
        part = fsdpc_part()
        check(self.call("gradient_part", parameter, part))
        return self._part_of(part, dtype, self)

    def clear_gradients(self) -> None:
        self.call("clear_gradients")

    def update(self, settings: str) -> dict[str, torch.Tensor]:
        """Ends a step whose micro-batches are the backwards so far, and returns what `run` does."""
        check(self.call("update", encode_settings(settings), fsdpc_report_fn()), StepError)
        return self._numbers()

    def take_warnings(self) -> list[str]:
        return [text.decode() for _, text in self._collect("warnings")]

    def counters(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        check(self.call("counters", fsdpc_report_fn(lambda name, value: counts.update({name.decode(): int(value)}))))
        return counts

    @contextlib.contextmanager
    def profiling(self) -> Iterator[dict[str, bytes]]:
        """What it yields gets the table and the trace, once the block has ended without an error."""
        results: dict[str, bytes] = {}
        check(self.call("start_profile"))
        try:
            yield results
        except BaseException:
            self.call("end_profile", fsdpc_blob_fn())
            raise
        results.update(self._collect("end_profile"))

    def save(
        self, folder: bytes, groups: str, blobs: NamedTensors, keep: int, wait: bool, omits_frozen: bool = False
    ) -> None:
        self.call("omit_frozen", omits_frozen)
        check(self.call("save", folder, encode_settings(groups), describe(blobs), keep, wait))

    def finish_save(self) -> None:
        check(self.call("finish_save"))

    def find_checkpoint(self, folder: bytes, step: int, groups: str) -> list[tuple[str, bytes]]:
        received = self._collect("find_checkpoint", folder, step, encode_settings(groups))
        return [
            (name, json.dumps(decode_settings(data)).encode() if name == "groups" else data) for name, data in received
        ]

    def restore(self) -> None:
        check(self.call("restore"))
