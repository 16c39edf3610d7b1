"""Runs a trainer's model for its outputs: compiled on the shards, or in PyTorch on gathered weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._capture.calls.packing import Arguments
from .._capture.calls.step import Sharded
from .._capture.calls.trace import Callee, Invocation
from .._capture.calls.writer import Declarations
from .._capture.input_casts import InputCasts
from .._capture.program import Capture
from .._compile.call_cache import CallCache, Offer, Refusal
from .._compile.call_programs import Choice
from .._model.inventory import Entry
from .._model.released import release, restore
from .._native.calls import NativeCalls
from .._native.runtime import NativeTrainer
from .._support.trees import map_tensors
from ..errors import CaptureError, StepError

PredictFn = Callable[[Any, Any], Any]


def _call_model(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(batch)


def _mark_of(weights: Tensor) -> tuple[int, str]:
    """It changes with a write, even with one through `.data`, which leaves the version alone."""
    return weights._version, repr(weights.detach().sum().item())


class Prediction:
    """With the compiler's `flags`, a call lays out the state as training does."""

    def __init__(self, native: NativeTrainer, capture: Capture, precision: str, flags: Sequence[str]) -> None:
        self._native, self._capture, self._precision = native, capture, precision
        self._inventory = capture.inventory
        self._cache = CallCache(NativeCalls(native), flags, {}, defers=False)
        self._warned: set[str] = set()
        self.is_gathered = False

    def _dtype_of(self, entry: Entry) -> torch.dtype:
        is_cast = self._precision == "bf16-params" and entry.tensor.is_floating_point()
        return torch.bfloat16 if is_cast else entry.tensor.dtype

    @contextlib.contextmanager
    def gathered(self, in_precision: bool = False) -> Iterator[None]:
        """Collective. The frozen models stay sharded."""
        if self.is_gathered:
            yield
            return
        entries = [entry for entry in self._inventory.parameters if not entry.frozen_model]
        dtypes = [entry.tensor.dtype for entry in entries]
        with torch.inference_mode(False):
            with self._native.together("gathered()", StepError):
                wholes = {e.name: torch.empty(e.tensor.shape, dtype=e.tensor.dtype, device="cpu") for e in entries}
            self._native.get_weights(wholes)
            for entry in entries:
                dtype = self._dtype_of(entry) if in_precision else None
                restore(entry.tensor, wholes.pop(entry.name).to(self._native.device, dtype))
        marks, self.is_gathered = [_mark_of(entry.tensor) for entry in entries], True
        try:
            yield
            for entry in (e for e, mark in zip(entries, marks, strict=True) if _mark_of(e.tensor) != mark):
                raise StepError(f"'{entry.name}' was written inside gathered(), which is lost; use load_state_dict")
        finally:
            self.is_gathered = False
            for entry, dtype in zip(entries, dtypes, strict=True):
                entry.tensor.data = entry.tensor.new_empty((), dtype=dtype).expand(entry.tensor.shape)
                release(entry.tensor, self._native.device)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for _, module in self._inventory.modules()]
        try:
            for model in self._inventory.models.values():
                model.eval()
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _callee(self) -> Callee:
        entries = self._inventory.parameters
        sharded = {
            id(e.tensor): Sharded(e.name, e.tensor.dtype, self._dtype_of(e), tuple(e.tensor.shape)) for e in entries
        }
        lines = dict(zip((entry.name for entry in entries), self._capture.parameter_lines(), strict=True))
        return Callee(
            self._inventory,
            lambda args, _: args[0](self._inventory.model, args[1]),
            sharded,
            lambda _: Declarations(lines, self._precision),
            self._native.device.type,
            casts_inputs=self._precision == "bf16-params",
        )

    def predict(self, batch: Any, fn: PredictFn | None) -> Any:
        """Collective."""
        fn, device = fn or _call_model, self._native.device
        autocast = torch.bfloat16 if self._precision == "bf16" else None
        with self._evaluating():
            with self._native.together("predict()", StepError):
                self._inventory.refresh_buffers()
                batch = map_tensors(lambda tensor: tensor.to(device), batch)
            outcome, inputs = self._choose(batch, fn, autocast)
            if isinstance(outcome, Choice):
                inputs = [*inputs, *outcome.trace.held_tensors()]
                results = outcome.forward(inputs, outcome.draw_seed(), None)
                outcome.update_buffers(results, len(inputs) - len(outcome.trace.held))
                return outcome.result(
                    inputs, {int(key[1]): each for key, each in results.items() if key[0] == "output"}
                )
            if outcome.is_final and outcome.cause() not in self._warned:
                self._warned.add(outcome.cause())
                message = (
                    f"fsdpc cannot compile this prediction: {outcome.reason}. Each such call gathers the whole model"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            casts = (
                InputCasts(self._inventory).applied() if self._precision == "bf16-params" else contextlib.nullcontext()
            )
            with self.gathered(in_precision=True), casts, torch.autocast(device.type, autocast, autocast is not None):
                return None if batch is None else fn(self._inventory.model, batch)

    def _choose(self, batch: Any, fn: PredictFn, autocast: torch.dtype | None) -> tuple[Choice | Refusal, list[Tensor]]:
        invocation, trace = None, None
        try:
            invocation = Invocation(Arguments((fn, batch), {}, self._native.device), False, autocast)
            offer, trace = self._cache.offer(invocation, mode=False)
        except CaptureError as error:
            offer = Offer(refusal=str(error))
        if batch is None or self.is_gathered:
            offer = Offer(refusal="a rank has no batch, or has the weights already", is_final=False)
        offers = self._cache.exchange(offer)
        if invocation is None:
            return Refusal(offer.refusal), []
        return self._cache.choose(invocation, False, trace, offers, self._callee), invocation.arguments.tensors
