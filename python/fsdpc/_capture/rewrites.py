"""Intercepts, above autograd, the few functions whose meaning is lost below it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from .attention import scaled_dot_product_attention
from .label_means import classification_loss
from .outline import Outline

_READ_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One operator on every device, where the CPU's own dropout would be four."""
    if not training or not 0 < p < 1 or inplace:
        return functional.dropout(input, p, training, inplace)
    return torch.native_dropout(input, p, True)[0]


def _is_gpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def _without_gpus(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A trace is for any device, and runs on the CPU. So a step may name its GPU, which then means the same."""
    if torch.is_autocast_enabled("cuda"):
        raise RuntimeError("it uses CUDA's autocast; remove that, and pass precision='bf16'")
    if func is Tensor.cuda:
        return Tensor.cpu, args[:1], {}
    if func is Tensor.to:
        args = ["cpu" if _is_gpu(each) else each for each in args]
    return func, args, {**kwargs, "device": "cpu"} if _is_gpu(kwargs.get("device")) else kwargs


class Rewrites(TorchFunctionMode):
    """Replaces attention, dropout and means over labels.

    `fakes` maps the id of each real parameter and buffer to its stand-in, for code that holds one
    in a list or a closure. `frozen` has the ids of stand-ins that only pretend to need a gradient.
    """

    def __init__(self, fakes: Mapping[int, Tensor], frozen: Collection[int]) -> None:
        super().__init__()
        self.outline = Outline()
        self.saw_gradient_hook = False
        self._fakes = fakes
        self._frozen = frozen

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        leaves, structure = tree_flatten((args, kwargs or {}))
        if any(id(leaf) in self._fakes for leaf in leaves):
            leaves = [self._fakes.get(id(leaf), leaf) for leaf in leaves]
            args, kwargs = tree_unflatten(leaves, structure)
        if func == _READ_REQUIRES_GRAD and id(args[0]) in self._frozen:
            return False
        self.saw_gradient_hook |= func is Tensor.register_hook
        result = self._call(*_without_gpus(func, args, kwargs or {}))
        self.outline.add(func, leaves, result)
        return result

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is functional.scaled_dot_product_attention:
            return scaled_dot_product_attention(*args, **kwargs)
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        if func in (functional.cross_entropy, functional.nll_loss):
            return classification_loss(func, args, kwargs)
        return func(*args, **kwargs)
