"""Trains one subject for one step in PyTorch and in fsdpc, and judges the outcome."""

import copy
import traceback

import torch

from .compare import LEARNING_RATE, Step, differences, pytorch_step
from .subject import CRASHED, HOLDS, NOT_BUILT, REFUSED, WRONG, Finding


def prepare(subject):
    """Returns the workload, its two batches and PyTorch's step on the second. It raises if PyTorch gives no oracle."""
    torch.manual_seed(0)
    workload = subject.build()
    # A collator's tensors are contiguous, and share no memory.
    example, batch = (
        {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in workload.batch(variant).items()}
        for variant in (0, 1)
    )
    if {key: each.shape for key, each in example.items()} != {key: each.shape for key, each in batch.items()}:
        raise ValueError("the two batches differ in their shapes")
    expected, again = (pytorch_step(workload, batch, seed) for seed in (1, 2))
    if not all(tensor.isfinite().all() for tensor in (expected.loss, *expected.changes.values())):
        raise ValueError("the loss or a gradient is not finite")
    if not any(change.any() for change in expected.changes.values()):
        raise ValueError("no parameter has a gradient")
    for (name, first), second in zip(expected.tensors().items(), again.tensors().values(), strict=True):
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            raise ValueError(f"two identical runs differ in {name}")
    return workload, example, batch, expected


def fsdpc_step(workload, example, batch):
    import fsdpc  # Here, so that --pytorch-only needs no build.

    model = copy.deepcopy(workload.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    trainer = fsdpc.Trainer(model, optimizer, example, workload.loss_fn, threads=1)
    loss = trainer.step(copy.deepcopy(batch)).loss
    with trainer.gathered():
        return Step.between(workload.model, model, loss)


def _is_refusal(error):
    import fsdpc

    # A StepError that reports a failed operator is the program's fault, and not the batch's.
    failed = isinstance(error, fsdpc.StepError) and " failed: " in str(error)
    return isinstance(error, fsdpc.CaptureError | fsdpc.StepError) and not failed


def examine(subject, pytorch_only=False, on_built=lambda: None):
    """Returns a Finding. With `pytorch_only`, a subject holds if PyTorch can train it."""

    def failure(outcome, error):
        message = f"{type(error).__name__}: {str(error).strip()}"
        return Finding(subject.kind, subject.name, outcome, message, traceback.format_exc())

    try:
        workload, example, batch, expected = prepare(subject)
    except Exception as error:
        return failure(NOT_BUILT, error)
    on_built()
    if pytorch_only:
        return Finding(subject.kind, subject.name, HOLDS)
    try:
        actual = fsdpc_step(workload, example, batch)
    except Exception as error:
        return failure(REFUSED if _is_refusal(error) else CRASHED, error)
    found = differences(actual, expected, workload, batch)
    return Finding(subject.kind, subject.name, WRONG if found else HOLDS, "\n".join(found))
