"""`fsdpc.export`: the files from which `fsdp-compile` makes a training executable."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from ._capture.dims import MaxShapes
from ._capture.loss import LossFn
from ._capture.program import Capture
from ._capture.token_roles import default_labels
from ._files import replacing
from ._optimizer import Optimizers


def export(
    model: nn.Module,
    optimizer: Optimizers,
    example_batch: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    loss_fn: LossFn | None = None,
    *,
    max_shapes: MaxShapes | None = None,
    labels: str | None = None,
) -> None:
    """Writes `model.mlir` and `weights.safetensors` into `directory`. The model is left as it is.

    Args:
        model: Traced in its present mode, so call `model.train()` first for dropout.
        optimizer: A `torch.optim.AdamW`, or a list of them. Its settings go into the program.
        example_batch: One rank's batch. It gives the keys, dtypes and shapes.
        directory: Created if it is missing.
        loss_fn: `(model, batch) -> loss`. By default, `model(**batch).loss`.
        max_shapes: Key -> the largest shape, for dimensions that vary besides the first.
        labels: For training from a token file: "shifted" if the loss expects each label to be
            the next token, "unshifted" if it shifts them itself. Needed with a `loss_fn`.

    Raises:
        CaptureError: The step cannot be compiled. The message names the model's file and line.
    """
    capture = Capture(model, optimizer, example_batch, loss_fn, max_shapes)
    program = capture.program(labels or (None if loss_fn else default_labels(model)), standalone=True)
    tensors = {entry.name: entry.tensor.detach().contiguous() for entry in capture.inventory.saved()}
    folder = Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "model.mlir") as text, replacing(folder / "weights.safetensors") as weights:
        text.write_text(program, encoding="ascii")
        save_file(_unshared(tensors), weights, metadata={"format": "pt"})


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that are views of a larger storage."""
    return {k: t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for k, t in tensors.items()}
