"""PyTorch's step, and whether another step differs from it by more than rounding."""

import contextlib
import copy
import random
from dataclasses import dataclass, replace
from unittest import mock

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# At this rate even a small gradient outweighs the rounding of the weight from which it is subtracted.
LEARNING_RATE = 2.0**20
EPSILON = torch.finfo(torch.float32).eps
LOSS_TOLERANCE = 1e-5
TENSOR_TOLERANCE = 2e-4
NOISE_RUNS = 6
NOISE_MARGIN = 8


@dataclass(frozen=True)
class Step:
    loss: torch.Tensor
    # Parameter name -> its change over the learning rate, which is minus its gradient.
    changes: dict
    buffers: dict

    @classmethod
    def between(cls, before, after, loss):
        old, new = dict(before.named_parameters()), dict(after.named_parameters())
        changes = {name: (new[name].detach().double() - old[name].detach().double()) / LEARNING_RATE for name in old}
        buffers = {name: buffer.detach().double() for name, buffer in after.named_buffers() if not buffer.is_complex()}
        return cls(loss.detach().double(), changes, buffers)

    def tensors(self):
        return {
            "the loss": self.loss,
            **{f"the change of {name}": change for name, change in self.changes.items()},
            **{f"the buffer {name}": buffer for name, buffer in self.buffers.items()},
        }


def pytorch_step(workload, batch, seed, jitter=0.0):
    """One step of SGD on a copy of the model, whose weights first move by a relative `jitter`."""
    for seed_generator in (torch.manual_seed, random.seed, numpy.random.seed):
        seed_generator(seed)
    start = workload.model
    if jitter:
        start = copy.deepcopy(start)
        with torch.no_grad():
            for parameter in start.parameters():
                if parameter.is_floating_point():
                    parameter.addcmul_(parameter, torch.randn_like(parameter), value=jitter)
    model = copy.deepcopy(start)
    # Some models write to their inputs.
    loss = workload.loss(model, copy.deepcopy(batch))
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad.to_dense(), alpha=LEARNING_RATE)
    return Step.between(start, model, loss)


class _NarrowWhereNeeded(TorchFunctionMode):
    """An operator that has no float64 kernel, such as a grouped matmul, runs in float32."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def cast(tree, old, new):
            return tree_map_only(torch.Tensor, lambda each: each.to(new) if each.dtype == old else each, tree)

        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            args, kwargs = cast((args, kwargs or {}), torch.float64, torch.float)
            return cast(func(*args, **kwargs), torch.float, torch.float64)


def _wide_runs(workload, batch):
    """The step in float64, even where the model asks for float32; none, if it cannot run so."""
    wide = replace(workload, model=copy.deepcopy(workload.model).double())
    batch = {key: each.double() if each.is_floating_point() else each for key, each in batch.items()}
    with (
        contextlib.suppress(RuntimeError),
        _NarrowWhereNeeded(),
        mock.patch.object(torch, "float32", torch.float64),
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
    ):
        return [pytorch_step(wide, batch, seed=1).tensors()]
    return []


def _norm(tensor):
    return tensor.nan_to_num(0, 0, 0).norm().item()


def _distance(actual, expected):
    """Equal infinities, as in a buffer that holds a mask, are at distance 0."""
    if actual is None or actual.shape != expected.shape:
        return float("inf")
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).masked_fill(same, 0).norm().nan_to_num(float("inf")).item()


def differences(actual, expected, workload, batch):
    """A line for each tensor that differs by more than rounding explains, the worst first.

    Each tensor is held to a tolerance relative to its own norm. One that misses it is held to its rounding noise, which
    is how far it moves in PyTorch when the weights move by their last bits, or when it computes in float64. The
    first misses what a sum loses to much larger terms that cancel, and not all models can do the second.
    """
    actual_tensors, expected_tensors = actual.tensors(), expected.tensors()
    bounds = {name: TENSOR_TOLERANCE * _norm(tensor) for name, tensor in expected_tensors.items()}
    bounds["the loss"] = LOSS_TOLERANCE * _norm(expected.loss)
    for name, parameter in workload.model.named_parameters():
        bounds[f"the change of {name}"] += EPSILON * _norm(parameter.detach().double()) / LEARNING_RATE
    errors = {name: _distance(actual_tensors.get(name), tensor) for name, tensor in expected_tensors.items()}
    suspects = [name for name in errors if errors[name] > bounds[name]]
    if not suspects:
        return []

    runs = [pytorch_step(workload, batch, seed, jitter=2 * EPSILON).tensors() for seed in range(NOISE_RUNS)]
    runs += _wide_runs(workload, batch)
    gradient_norm = sum(_norm(change) ** 2 for change in expected.changes.values()) ** 0.5
    found = []
    for name in suspects:
        size = _norm(expected_tensors[name])
        noise = max(_distance(run[name], expected_tensors[name]) for run in runs)
        bound = bounds[name] + NOISE_MARGIN * noise
        # A gradient that is zero in exact arithmetic, as that of attention's key bias, is whatever the kernels leave.
        if name.startswith("the change") and noise >= size / NOISE_MARGIN:
            bound += EPSILON * gradient_norm
        if errors[name] > bound:
            line = f"{name} is off by {errors[name]:.2e}; its norm is {size:.2e} and its rounding noise {noise:.2e}"
            found.append((errors[name] / max(bound, 1e-300), line))
    return [line for _, line in sorted(found, reverse=True)]
