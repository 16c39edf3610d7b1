"""A model's own code with made-up weights, which take next to no memory or time however large the model is."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Larger weights are views of a short vector.
_MAX_DENSE_ELEMENTS = 1 << 12
_RANK = 16


@contextlib.contextmanager
def stand_in(config: Any, dtype: torch.dtype = torch.float64) -> Iterator[Any]:
    """The model, in eval mode, to be called inside the block. Its buffers have their real values."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=False, experts_implementation="eager"
            )
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, nn.Parameter(_made_up(name, parameter), requires_grad=False))
        with _CheapMatmuls():
            yield model.eval()


def keep_first_logits(model: Any, count: int) -> None:
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear):
        for name, parameter in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(parameter[:count], requires_grad=False))


def skip_repeated_layers(model: Any) -> None:
    """From now on, a layer passes its input on if a layer like it has run with the same masks and positions."""
    seen: set[object] = set()
    latest: list[Any] = [None]
    model.register_forward_pre_hook(lambda *_: seen.clear())

    def run_once(kind: object, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key = kind, *(id(leaf) for leaf in tree_leaves((args[1:], kwargs)) if isinstance(leaf, Tensor))
        if key not in seen or not args:
            seen.add(key)
            latest[0] = forward(*args, **kwargs)
        return latest[0]

    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            settings = [
                (name, value)
                for module in layer.modules()
                for name, value in vars(module).items()
                if isinstance(value, int | float | str | None) and name != "layer_idx"
            ]
            layer.forward = functools.partial(run_once, (repr(layer), *settings), layer.forward)


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> Any:
    """The parameter to register instead, or None to keep this one."""
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _made_up(name: str, like: Tensor) -> Tensor:
    """Random and nowhere zero, so that no path through the model is switched off."""
    scale = 1 / math.sqrt(like.shape[-1]) if like.dim() > 1 else 0.1 if "bias" in name else 1.0
    if like.numel() <= _MAX_DENSE_ELEMENTS:
        return (torch.randn(like.shape) * scale).to(like.dtype)
    return (torch.randn(sum(like.shape)) * scale).to(like.dtype).as_strided(like.shape, [1] * like.dim())


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A large matrix acts as one of low rank. Each output still depends on each input of its token."""
    if weight.dim() != 2 or weight.numel() <= _MAX_DENSE_ELEMENTS or min(weight.shape) <= _RANK:
        return functional.linear(input, weight, bias)
    narrow = functional.linear(input, weight[:_RANK].contiguous()) * math.sqrt(weight.shape[1] / _RANK)
    return functional.linear(narrow, weight[:, :_RANK].contiguous(), bias)


class _CheapMatmuls(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear:
            return _linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs and isinstance(args[2], nn.Parameter):
            return _linear(args[1], args[2].T, args[0])
        if func is functional.scaled_dot_product_attention and len(args) == 3:
            return _attention(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Where all heads have the same mask, the first head's result stands for all."""
    attend = functional.scaled_dot_product_attention
    if query.dim() != 4 or (attn_mask is not None and attn_mask.dim() > 2 and attn_mask.shape[-3] > 1):
        return attend(query, key, value, attn_mask, **options)
    return attend(query[:, :1], key[:, :1], value[:, :1], attn_mask, **options).repeat(1, query.shape[1], 1, 1)
