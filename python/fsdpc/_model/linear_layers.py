"""Finds the weights that a quantised format applies to by default."""

from __future__ import annotations

from typing import Any

from torch import nn

from .inventory import Inventory


def is_linear(module: nn.Module) -> bool:
    # GPT-2 and its relatives have the second, which is a linear layer with its weight transposed.
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _other_matrices(module: nn.Module) -> list[nn.Parameter]:
    """Those of linear maps that are no modules: attention's projections, and stacks of experts' weights."""
    own = list(module.parameters(recurse=False))
    if isinstance(module, nn.MultiheadAttention):
        return [each for each in own if each.dim() == 2]
    is_convolution = isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
    return [each for each in own if each.dim() == 3 and min(each.shape) > 1 and not is_convolution]


def _heads_of(model: nn.Module, layers: list[nn.Module]) -> list[Any]:
    """The output embeddings of a Hugging Face model and, of any model, the last linear layer."""
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    return [*filter(None, (owner.get_output_embeddings() for owner in owners)), *layers[-1:]]


def linear_weights(inventory: Inventory) -> set[str]:
    """The names of the linear layers' weights, but for output heads, adapters, and what is tied to anything else."""
    names = {id(entry.tensor): entry.name for entry in inventory.parameters}
    adapters = {name for start in inventory.adapters for name in start.tensors}
    found: set[str] = set()
    exempt = adapters | inventory.sharing_memory()
    for model in inventory.models.values():
        weights = {each: names.get(id(each._parameters.get("weight"))) for each in model.modules() if is_linear(each)}
        layers = {layer: name for layer, name in weights.items() if name is not None and name not in adapters}
        found.update(layers.values())
        others = {id(each) for module in model.modules() for each in _other_matrices(module)}
        found.update(names[key] for key in others if key in names)
        beside = (each for module in model.modules() if module not in layers for each in module.parameters(False))
        tied = (each for each in beside if id(each) not in others)
        in_heads = (each for head in _heads_of(model, list(layers)) for each in head.parameters())
        exempt.update(names.get(id(each), "") for each in (*tied, *in_heads))
    return found - exempt
