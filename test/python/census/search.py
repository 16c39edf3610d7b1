"""Finds the form of batch that a model takes, by trying the forms that its signature allows."""

import copy
import inspect
import re
from contextlib import suppress

import torch


def parameters_of(function):
    return inspect.signature(function).parameters


def accepted(function, inputs):
    return {key: value for key, value in inputs.items() if key in parameters_of(function)}


def placeholder_token(config, modality):
    names = [f"{modality}_token_{suffix}" for suffix in ("id", "index")]
    return next((token for name in names if (token := getattr(config, name, None)) is not None), None)


def count_features(model, getter, inputs):
    """The number of embeddings that the model's method `getter` makes of `inputs`, or None if it cannot say."""
    for module in copy.deepcopy(model).modules():
        with suppress(Exception), torch.no_grad():
            function = getattr(module, getter)
            features = function(**accepted(function, inputs))
            features = getattr(features, "pooler_output", features)
            parts = features if isinstance(features, list | tuple) else [features]
            return sum(part.numel() // part.shape[-1] for part in parts)
    return None


def count_in_complaint(model, batch):
    """The number of embeddings that the model names when `batch` has another number of placeholders, or None."""
    try:
        with torch.no_grad():
            copy.deepcopy(model)(**batch)
    except Exception as error:
        if match := re.search(r"features: (\d+)", str(error)):
            return int(match[1])
    return None


def _loss(workload, batch):
    with torch.no_grad():
        return workload.loss(copy.deepcopy(workload.model), copy.deepcopy(batch)).item()


def _check(workload, batch):
    """Raises unless the model takes `batch`, and reads its image or audio."""
    loss = _loss(workload, batch)
    redrawn = {key: torch.rand_like(value) for key, value in batch.items() if value.is_floating_point()}
    if redrawn and _loss(workload, batch | redrawn) == loss:
        raise ValueError("the loss does not depend on the image or the audio")


def first_that_works(workloads):
    """The candidates differ in their batches. If none works, the first one's error is raised."""
    errors = []
    for workload in workloads:
        try:
            _check(workload, workload.batch(0))
            _loss(workload, workload.batch(1))
        except Exception as error:
            errors.append(error)
        else:
            return workload
    raise errors[0] if errors else ValueError("the forward signature has no image or audio input that the census knows")
