"""Runs a trainer's step or evaluation, and runs it again where the ranks' refusal has a remedy."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from .._capture.batches import Flat, key_of, micro_batches_of
from .._capture.dims import shapes_of
from .._capture.program import Capture
from .._capture.settings import Guard
from .._compile.programs import Programs
from .._native.runtime import ErrorCode, NativeTrainer, message_of
from .._state.weights import Weights
from ..errors import StepError
from .prediction import Prediction

# Tensors and other values, in any containers.
Batch = Any


@dataclass(frozen=True)
class StepResult:
    """Over the global batch, and the same on all ranks. Every number is a 0-d tensor on the trainer's device.

    `grad_norm` is taken before clipping, and is 0 for an evaluation.
    """

    loss: Tensor
    count: Tensor
    metrics: dict[str, Tensor]
    grad_norm: Tensor
    skipped: Tensor

    @staticmethod
    def _of(numbers: Mapping[str, Tensor]) -> StepResult:
        zero = torch.zeros_like(numbers["loss"])
        return StepResult(
            loss=numbers["loss"].float(),
            count=numbers["count"],
            metrics={k.removeprefix("metrics/"): v.float() for k, v in numbers.items() if k.startswith("metrics/")},
            grad_norm=numbers.get("grad_norm", zero).float(),
            skipped=numbers.get("skipped", zero).bool(),
        )


def _dense(batch: Batch, device: torch.device) -> Flat:
    flat = Flat.of(batch, "a batch", StepError)
    for path, value in flat.tensors.items():
        if not (value.is_cpu or value.device == device) or value.layout != torch.strided:
            places = "the CPU" if device.type == "cpu" else f"the CPU or on {device}"
            raise StepError(f"the batch's {key_of(path)!r} must be a dense tensor on {places}")
        flat.tensors[path] = value.detach().resolve_conj().resolve_neg().contiguous()
    return flat


@contextlib.contextmanager
def own_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)


class Steps:
    def __init__(
        self,
        native: NativeTrainer,
        capture: Capture,
        programs: Programs,
        weights: Weights,
        prediction: Prediction,
        nesting: int | None,
        guard: Guard,
        threads: int,
    ) -> None:
        self._native, self._programs, self._weights, self._prediction = native, programs, weights, prediction
        self._optimizer, self._update = capture.optimizer, capture.update
        self._nesting, self._guard, self._threads = nesting, guard, threads

    # Memory that a call in inference mode had allocated could not be written by the next step.
    @torch.inference_mode(False)
    def run(
        self, batch: Batch | Sequence[Batch], evaluation: bool, hook_failure: Exception | None = None
    ) -> dict[str, Tensor]:
        """Collective. Returns the numbers of a `StepResult`."""
        flats: list[Flat] = []
        batches: list[dict[str, Tensor]] = []
        call, settings, failure = "evaluate" if evaluation else "step", None if evaluation else "", hook_failure
        try:
            given = (_dense(each, self._native.device) for each in micro_batches_of(batch, self._nesting))
            flats = [flat for flat in given if not flat.has_no_samples()]
        except Exception as error:
            failure = failure or error
        is_agreed = self._programs.follow_batches(flats, call, failure)
        try:
            if failure is not None:
                raise failure
            if self._prediction.is_gathered:
                raise StepError("the model has copies of its weights inside gathered(); leave that block first")
            if not evaluation:
                self._optimizer.check_state()
                settings = json.dumps({"groups": self._update.current().settings(), **asdict(self._guard)})
                if not self._programs.is_planned_for(len(flats)):
                    raise StepError(
                        "the step has more micro-batches than were planned for", ErrorCode.MORE_MICRO_BATCHES
                    )
            self._programs.follow_model(evaluation)
            batches = self._programs.inputs_for(flats, is_agreed)
            self._weights.share_buffers()
        except Exception as error:
            # The other ranks are in this call, so the refusal has to reach them through it.
            failure = error
        try:
            inputs = {} if failure else self._programs.agreed_inputs(call)
            with own_threads(self._threads), self._programs.running():
                whole = [{**each, **inputs} for each in batches]
                code = failure.code if isinstance(failure, StepError) else ErrorCode.NONE
                return self._native.run(whole, settings, message_of(failure) if failure else "", code)
        except StepError as agreed:
            if agreed.code == ErrorCode.MORE_MICRO_BATCHES:
                self._programs.plan_for(len(flats))
            elif agreed.code == ErrorCode.OTHER_FORM:
                self._programs.expect_other_forms()
            elif not (
                self._programs.widen([shapes_of(each) for each in batches], evaluation)
                if agreed.code == ErrorCode.TIED_DIMENSIONS
                else self._programs.reconcile(agreed) or (agreed.code == ErrorCode.NONE and self._programs.refit())
            ):
                raise agreed from failure
        return self.run(batch, evaluation, hook_failure)
