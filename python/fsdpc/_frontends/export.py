"""`fsdpc.export`: the files from which `fsdp-compile` makes a training executable."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from .._capture.dims import MaxShapes
from .._capture.graph import Variant
from .._capture.loss import LossFn
from .._capture.optimizer import Optimizers
from .._capture.program import Capture, Example
from .._capture.settings import Guard, check_precision
from .._model.inventory import Entry, Inventory
from .._native.runtime import Part
from .._state.meta.initialise import Init, Initialiser, check_init, fresh_adapters, listed
from .._support.files import replacing
from ..errors import CaptureError, StateError


def export(
    model: nn.Module,
    optimizer: Optimizers,
    example_batch: Any,
    directory: str | os.PathLike[str],
    loss_fn: LossFn | None = None,
    *,
    max_shapes: MaxShapes | None = None,
    labels: str | None = None,
    precision: str | None = None,
    max_grad_norm: float | None = None,
    skip_nonfinite: bool = False,
    frozen: Mapping[str, nn.Module] | None = None,
    init: Init | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Writes `model.mlir` and `weights.safetensors` into `directory`. The model is left as it is.

    Args:
        model: Traced in its present mode, so call `model.train()` first for dropout.
        optimizer: As for `Trainer`. Its settings go into the program.
        example_batch: One rank's batch. It gives the keys, dtypes and shapes.
        directory: Created if it is missing.
        loss_fn: `(model, batch) -> loss`. By default, `model(**batch).loss`.
        max_shapes: Key -> the largest shape, for dimensions that vary besides the first.
        labels: For training from a token file: "shifted" if the loss expects each label to be
            the next token, "unshifted" if it shifts them itself. By default it is derived from the
            traced step; where it cannot be, the executable refuses token files.
        precision: As for `Trainer`, and then the only one that is traced. By default, `fsdp-compile` can choose
            between "fp32" and "bf16".
        max_grad_norm, skip_nonfinite: The executable's defaults.
        frozen: As for `Trainer`. Their weights go into the same file.
        init, seed: As for `Trainer`. Without `init`, the file lacks what is on meta, and the
            executable needs that from a further `--weights`.
        overwrite: Replaces the two files even if they are not an earlier export of this model.

    Raises:
        CaptureError: The step cannot be compiled. The message names the model's file and line.
        StateError: The directory holds another model's files.
    """
    check_init(init)
    guard = Guard.checked(max_grad_norm, skip_nonfinite)
    precisions = ("fp32", "bf16") if precision is None else (precision,)
    check_precision(precisions[0])
    variants = [Variant(each, evaluation) for each in precisions for evaluation in (False, True)]
    inventory = Inventory(model, frozen)
    capture = Capture(inventory, optimizer, Example.fixed(example_batch), loss_fn, max_shapes, is_export=True)
    folder = Path(directory)
    if not overwrite:
        unread = _left_to_files(inventory, init)
        stored = (entry for entry in inventory.stored() if entry.name not in unread)
        _refuse_other_files(folder, {entry.name: list(entry.tensor.shape) for entry in stored})
    values = _values_of(inventory, init, seed, folder)
    program = capture.export(variants, guard, labels, values)
    tensors = {entry.name: values[entry.name] for entry in inventory.stored() if entry.name in values}
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "model.mlir") as text, replacing(folder / "weights.safetensors") as weights:
        text.write_text(program, encoding="ascii")
        save_file(_unshared(tensors), weights, metadata={"format": "pt"})


def _refuse_other_files(folder: Path, shapes: Mapping[str, list[int]]) -> None:
    """An export replaces only an earlier export, and only if it has a new value for each of that one's tensors."""
    text, weights = folder / "model.mlir", folder / "weights.safetensors"

    def refusal(path: Path, reason: str) -> StateError:
        return StateError(
            f"the export would replace {path}, {reason}; choose another directory, or pass overwrite=True"
        )

    if text.is_file():
        with text.open("rb") as file:
            if b"fsdp.format" not in file.read(256):
                raise refusal(text, "which fsdpc.export did not write")
    if not weights.is_file():
        return
    if not text.is_file():
        raise refusal(weights, "which is not part of an earlier export")
    try:
        with safe_open(weights, "pt") as stored:
            lost = [name for name in stored.keys() if stored.get_slice(name).get_shape() != shapes.get(name)]  # noqa: SIM118
    except SafetensorError as error:
        raise refusal(weights, "which is not a safetensors file") from error
    if lost:
        raise refusal(weights, f"which is another model's: this one has no values of the shape of its {lost[0]!r}")


def _left_to_files(inventory: Inventory, init: Init | None) -> set[str]:
    """The tensors that the executable must get from a further `--weights`. No pretrained file holds a new adapter."""
    on_meta = {entry.name for entry in inventory.stored() if entry.tensor.is_meta}
    return on_meta - fresh_adapters(inventory) if init is None else set()


def _values_of(inventory: Inventory, init: Init | None, seed: int, folder: Path) -> dict[str, Tensor]:
    """Of every tensor that has or gets some."""
    entries = inventory.parameters + inventory.buffers
    values = {entry.name: entry.tensor.detach().cpu().contiguous() for entry in entries if not entry.tensor.is_meta}
    unread = _left_to_files(inventory, init)
    lacking = [entry for entry in entries if entry.tensor.is_meta and entry.name not in unread]
    if not lacking:
        return values
    values.update({entry.name: _on_disk(entry, folder) for entry in lacking})
    homes = {
        e.name: Part(values.get(e.name, torch.empty(0, dtype=e.tensor.dtype, device="cpu")).view(-1), 0)
        for e in entries
    }

    def gather(name: str, first: int, block: Tensor) -> None:
        block.fill_(float("nan") if block.is_floating_point() else 0)
        homes[name].read_into(first, block)

    if left := Initialiser(inventory, homes, gather, seed).fill({entry.name for entry in lacking}, init):
        raise CaptureError(
            f"the model is on meta, and init= left without values {listed([e.name for e in lacking if e.name in left])}"
        )
    return values


def _on_disk(entry: Entry, folder: Path) -> Tensor:
    """A tensor in a nameless file, so that the model need not fit in memory."""
    if not entry.tensor.numel():
        return torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype, device="cpu")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # A full disk is an error here, and would be a crash at the first write to the mapping.
        os.posix_fallocate(file.fileno(), 0, entry.tensor.nbytes)
        flat = torch.from_file(file.name, shared=True, size=entry.tensor.numel(), dtype=entry.tensor.dtype)
    return flat.view(entry.tensor.shape)


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that are views of a larger storage."""
    return {k: t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for k, t in tensors.items()}
