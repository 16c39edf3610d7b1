"""`fsdpc.Trainer`: sharded training from Python, on the same compiled code as executables."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from ._capture.dims import MaxShapes
from ._capture.loss import LossFn
from ._capture.program import Capture
from ._compile import compile_library
from ._optimizer import Optimizers
from ._released import release
from ._runtime import NativeTrainer, return_freed_memory
from .errors import Error, StepError

Batch = Mapping[str, Tensor]


@dataclass(frozen=True)
class StepResult:
    """Over the global batch, and the same on all ranks. Every number is a 0-d tensor."""

    loss: Tensor
    count: Tensor
    metrics: dict[str, Tensor]
    grad_norm: Tensor
    skipped: Tensor


def _place_in_process_group() -> tuple[int, int, str] | None:
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    name = [uuid.uuid4().hex]
    distributed.broadcast_object_list(name)
    return distributed.get_rank(), distributed.get_world_size(), name[0]


def _refuse_unsupported(**options: tuple[object, object]) -> None:
    for name, (value, only) in options.items():
        if value is not only and value != only:
            raise ValueError(f"{name}={value!r} is not supported; the only choice is {only!r}")


def _dense(batch: object) -> Batch:
    if not isinstance(batch, Mapping):
        raise StepError(f"a batch must be a mapping of tensors, not a {type(batch).__name__}")
    for key, value in batch.items():
        if not isinstance(value, Tensor):
            raise StepError(f"the batch's {key!r} is a {type(value).__name__}, not a tensor")
        if not value.is_cpu or value.layout != torch.strided:
            raise StepError(f"the batch's {key!r} must be a dense tensor on the CPU")
    return {str(key): value.detach().resolve_conj().resolve_neg().contiguous() for key, value in batch.items()}


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


class Trainer:
    """Trains a model with its parameters, gradients and optimizer state sharded over the ranks.

    All ranks create it, with the same model, and make the same calls. It runs under `torchrun`,
    with or without a process group, and alone as one rank. It takes the parameters' values from
    the model, after which only `state_dict` gives them.

    Args:
        model: Any module on the CPU whose step does not branch on its data.
        optimizer: A `torch.optim.AdamW` that has not stepped, or a list of them.
        example_batch: Gives the keys, dtypes and shapes. Dimension 0 may later be smaller.
        loss_fn: `(model, batch) -> loss`; by default `model(**batch).loss`. A loss is a mean, a
            `(sum, count)`, or a dict of those whose "loss" is trained.
        max_shapes: Key -> the largest shape, for dimensions that vary besides the first.
        seed: Seeds dropout, together with the step and the rank.
        threads: For each rank. By default OMP_NUM_THREADS, or the cores divided among the ranks.
        bucket_bytes: The most bytes of small segments that travel in one collective.
        timeout: Seconds to wait for a rank that is alive but does not answer.
        gemm: "onednn", or "aten" for the library that PyTorch was built with.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        example_batch: Batch,
        loss_fn: LossFn | None = None,
        *,
        strategy: str = "full_shard",
        layout: str = "flat",
        precision: str = "fp32",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        max_shapes: MaxShapes | None = None,
        memory_budget: int | str | None = None,
        frozen: Mapping[str, nn.Module] | None = None,
        weights: object = None,
        init: object = None,
        seed: int = 0,
        threads: int | None = None,
        bucket_bytes: int | None = None,
        timeout: float = 1800,
        gemm: str = "onednn",
    ) -> None:
        _refuse_unsupported(
            strategy=(strategy, "full_shard"),
            layout=(layout, "flat"),
            precision=(precision, "fp32"),
            max_grad_norm=(max_grad_norm, None),
            skip_nonfinite=(skip_nonfinite, False),
            memory_budget=(memory_budget, None),
            frozen=(frozen, None),
            weights=(weights, None),
            init=(init, None),
        )
        if not timeout > 0 or (threads is not None and threads < 1):
            raise ValueError(f"timeout and threads must be positive, not {timeout} and {threads}")
        self._native = NativeTrainer(_place_in_process_group(), timeout, seed, gemm)
        self._threads = threads or self._native.threads
        self._compiler_flags = [f"--world-size={self._native.size}"]
        if bucket_bytes is not None:
            self._compiler_flags.append(f"--bucket-bytes={bucket_bytes}")
        self._libraries: dict[tuple[object, ...], Path] = {}
        self._library: Path | None = None

        with self._together("Trainer()"):
            self._capture = Capture(model, optimizer, example_batch, loss_fn, max_shapes)
            self._follow_model()
            parameters = self._capture.inventory.parameters
            for entry in parameters:
                self._native.set_weights({entry.name: entry.tensor.detach().contiguous()})
        for entry in parameters:
            release(entry.tensor)
        return_freed_memory()

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def world_size(self) -> int:
        return self._native.size

    def step(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """Trains on this rank's batch, or accumulates over a list of them, which may be empty.

        It reads the optimizer's groups, each `requires_grad` and each module's mode anew.

        Raises:
            StepError: On all ranks, if any has a bad batch. No weight has changed.
            CommunicationError: Another rank died or does not answer.
        """
        try:
            batches = [_dense(each) for each in (batch if isinstance(batch, list | tuple) else [batch])]
            settings = self._capture.optimizer.settings()
            self._follow_model()
        except Exception as error:
            # The other ranks are in this step, so the refusal has to reach them through it.
            try:
                self._native.step([], [], _message(error))
            except StepError as agreed:
                raise agreed from error
            raise
        with self._own_threads():
            reports = self._native.step(batches, settings, "")
        self._capture.optimizer.mark_stepped()
        numbers = {name: torch.tensor(value, dtype=torch.float32) for name, value in reports.items()}
        return StepResult(
            loss=numbers["loss"],
            count=torch.tensor(reports["count"], dtype=torch.float64),
            metrics={k.removeprefix("metrics/"): v for k, v in numbers.items() if k.startswith("metrics/")},
            grad_norm=numbers["grad_norm"],
            skipped=torch.tensor(False),
        )

    def state_dict(self, *, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, Tensor]:
        """Whole tensors under the model's keys, as copies. Tied keys share one, and buffers are rank 0's.

        Args:
            rank0_only: The other ranks take part, but get an empty dict and never hold the model.
            trainable_only: Only the parameters that now require a gradient.
        """
        inventory = self._capture.inventory
        with self._together("state_dict"):
            self._share_buffers()
            entries = [e for e in inventory.saved() if e.tensor.requires_grad or not trainable_only]
            if rank0_only and self.rank != 0:
                entries = []
            wholes = {e.name: torch.empty(e.tensor.shape, dtype=e.tensor.dtype) for e in entries}
        self._native.get_weights(wholes)
        by_key = {key: wholes[entry.name] for entry in entries for key in entry.names}
        return {key: by_key[key] for key in inventory.state_keys if key in by_key}

    def _follow_model(self) -> None:
        """Selects the program for the model's present flags, compiling it if they are new."""
        self._capture.inventory.refresh_buffers()
        flags = self._capture.flags()
        if flags not in self._libraries:
            self._libraries[flags] = compile_library(self._capture.program(), self._compiler_flags)
        if self._library != self._libraries[flags]:
            self._native.use(self._libraries[flags])
            self._library = self._libraries[flags]
        self._share_buffers()

    def _share_buffers(self) -> None:
        """The program works on the model's own buffers, so neither side has stale ones."""
        inventory = self._capture.inventory
        inventory.refresh_buffers()
        self._native.share_buffers({entry.name: entry.tensor for entry in inventory.buffers})

    @contextlib.contextmanager
    def _together(self, call: str) -> Iterator[None]:
        """If the block raises on one rank, the others raise too, and do not wait for it."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):
                self._native.agree(call, _message(error))
            raise
        self._native.agree(call, "")

    @contextlib.contextmanager
    def _own_threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        if before != self._threads:
            torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            if before != self._threads:
                torch.set_num_threads(before)
