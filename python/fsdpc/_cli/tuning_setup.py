"""Builds the trainer of `fsdpc finetune` for the memory that there is, or finds the flags that would make it fit."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._capture.loss import LossFn
from .._compile.compiler import BudgetError
from .._frontends.trainer import Trainer
from ..errors import Error
from ..optim import AdamW8bit
from .lora import PREFIX, Lora
from .pretrained import build_on_meta, quantized_layers

OPTIMIZERS = {"adamw": torch.optim.AdamW, "adamw8bit": AdamW8bit}
_SUGGESTED_RANK = 16
_SHORTEST_SUGGESTED_LENGTH = 128


@dataclass(frozen=True)
class Setup:
    """The flags that decide how much memory a job needs."""

    batch: int
    length: int
    optimizer: str
    strategy: str
    lora: Lora | None
    quantize_frozen: str | None
    offload_to: tuple[str, ...]
    memory_budget: int | str | None


@dataclass(frozen=True)
class Started:
    trainer: Trainer
    model: Any
    optimizer: torch.optim.Optimizer


class _TooLargeError(Exception):
    def __init__(self, spare_bytes: int) -> None:
        self.spare_bytes = spare_bytes


class _FitsError(Exception):
    pass


class _CheckedTrainer(Trainer):
    """It does not start a job that has no budget and needs more memory than there is."""

    def _before_allocating(self) -> None:
        spare = self._native.spare_bytes()
        with self._native.together("finetune"):
            memory = self.plan().data["memory"] if self.rank == 0 else None
        memory = self._native.exchange_json(memory)[0]
        # Without a budget, a save in the background copies the state.
        copied = memory["parts"]["weights"] + memory["parts"]["optimizer state"] if self.device.type == "cpu" else 0
        if memory["peak_bytes"] + copied > spare:
            raise _TooLargeError(spare)


class _TrialTrainer(Trainer):
    """It stops once a plan has been found."""

    def _before_allocating(self) -> None:
        raise _FitsError


@dataclass(frozen=True)
class Starter:
    """All methods are collective. `options` are further keywords of the trainer."""

    source: Path
    # A micro-batch of so many samples.
    example: Callable[[int], Mapping[str, Tensor]]
    loss_fn: LossFn | None
    lr: float
    samples_of_rank: float
    options: Mapping[str, Any]
    say: Callable[[str], None]

    def model(self, setup: Setup) -> Any:
        """On meta. A frozen base is held in the dtype that it is computed in."""
        is_narrow = setup.lora is not None and self.options["precision"] != "fp32"
        base = build_on_meta(self.source, torch.bfloat16 if is_narrow else torch.float32)
        return setup.lora.add_to(base) if setup.lora else base

    def _quantizing(self, setup: Setup) -> str | dict[str, str] | None:
        """A frozen base that comes quantised stays as it is."""
        stored = quantized_layers(self.source) if setup.lora else {}
        if stored and setup.quantize_frozen not in (None, *stored.values()):
            raise Error(f"{self.source} is quantised already, to {min(stored.values())}; leave --quantize-frozen out")
        # A file may leave out the name of the model's body.
        return {f"{PREFIX[:-1]}*.{layer}": each for layer, each in stored.items()} or setup.quantize_frozen

    def _build(self, setup: Setup, kind: type[Trainer]) -> Started:
        model = self.model(setup)
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [p for p in trained if (p.dim() > 1) == is_matrix]} for is_matrix in (True, False)]
        optimizer = OPTIMIZERS[setup.optimizer](groups, self.lr)
        trainer = kind(
            model,
            optimizer,
            {key: tensor[:, : setup.length] for key, tensor in self.example(setup.batch).items()},
            self.loss_fn,
            weights=self.source,
            strategy=setup.strategy,
            micro_batches=math.ceil(self.samples_of_rank / setup.batch),
            memory_budget=setup.memory_budget,
            offload_to=setup.offload_to or None,
            quantize_frozen=self._quantizing(setup),
            **self.options,
        )
        return Started(trainer, model, optimizer)

    def start(self, setup: Setup) -> Started:
        # With a place to offload to or a mesh to choose, the trainer itself plans for the memory that there is.
        is_planned = setup.memory_budget is not None or bool(setup.offload_to) or self.options["mesh"] == "auto"
        try:
            return self._build(setup, Trainer if is_planned else _CheckedTrainer)
        except _TooLargeError as error:
            budget = error.spare_bytes
        except BudgetError as error:
            self.say("the job does not fit; looking for flags with which it does")
            # The last line is the compiler's own advice.
            raise Error("\n".join([*str(error).splitlines()[:-1], self._advice(setup)])) from None
        self.say(f"planning for the {budget / 2**30:.1f} GiB that a rank has to spare")
        return self.start(replace(setup, memory_budget=budget))

    def _fits(self, setup: Setup) -> bool:
        try:
            # A model may also be unable to do what the flags ask.
            with contextlib.suppress(Error):
                self._build(setup, _TrialTrainer)
        except _FitsError:
            return True
        return False

    def _savings(self, setup: Setup) -> Iterator[tuple[str, Setup]]:
        """The flags that save memory and leave the result as it is."""
        if setup.strategy != "full_shard":
            yield "--strategy full_shard", replace(setup, strategy="full_shard")
        if setup.batch > 1:
            yield "--batch 1", replace(setup, batch=1)
        if self.options["device"] == "cuda" and "host" not in setup.offload_to:
            yield "--offload-to host", replace(setup, offload_to=(*setup.offload_to, "host"))
        if set(setup.offload_to) <= {"host"}:
            yield "--offload-to DIR", replace(setup, offload_to=(*setup.offload_to, "."))

    def _other_methods(self, setup: Setup) -> Iterator[tuple[str, Setup]]:
        flags = ""
        if not setup.lora:
            if setup.optimizer != "adamw8bit":
                yield "--optimizer adamw8bit", replace(setup, optimizer="adamw8bit")
            flags, setup = f"--lora {_SUGGESTED_RANK}", replace(setup, lora=Lora(_SUGGESTED_RANK, _SUGGESTED_RANK))
            yield flags, setup
        if not setup.quantize_frozen and not quantized_layers(self.source):
            yield f"{flags} --quantize-frozen nf4".strip(), replace(setup, quantize_frozen="nf4")

    def _advice(self, setup: Setup) -> str:
        """Each set of flags that it names has been planned."""
        remedies = [*self._savings(setup), *self._other_methods(setup)]
        if alone := [flags for flags, changed in remedies if self._fits(changed)]:
            return "\n  ".join(["It fits with any one of these:", *alone])
        flags = []
        while saving := next(self._savings(setup), None):
            flags.append(saving[0])
            setup = saving[1]
            if len(flags) > 1 and self._fits(setup):
                return f"It fits with {' '.join(flags)}"
        # Once a folder takes the state, only the activations and the largest layer are left.
        while (setup := replace(setup, length=setup.length // 2)).length >= _SHORTEST_SUGGESTED_LENGTH:
            if self._fits(setup):
                return f"It fits with {' '.join([*flags, '--length'])} {setup.length}"
        return "No flag makes it fit: each rank needs more memory"
