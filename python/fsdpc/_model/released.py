"""What a model's parameter turns into once its values have been sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._support.torch_functions import used_name
from ..errors import Error

_ATTRIBUTES = "device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_sparse layout ndim requires_grad shape"
_METHODS = (
    "__hash__ __len__ dim element_size is_complex is_floating_point nelement numel register_hook requires_grad_ size"
)
METADATA = frozenset(f"{_ATTRIBUTES} {_METHODS}".split())


class ReleasedParameter(nn.Parameter):
    """Keeps its identity, shape, dtype and `requires_grad`. Reading its values is an error."""

    _readable = METADATA
    _remedy = (
        "get them from trainer.state_dict(), and set them with trainer.load_state_dict(state, strict=False); "
        "or use the model inside `with trainer.gathered():`"
    )

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if used_name(func) not in cls._readable:
            raise Error(f"this parameter is sharded, and the model no longer holds its values; {cls._remedy}")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReleasedParameter(shape={list(self.shape)}, dtype={self.dtype})"


class ReplacedParameter(ReleasedParameter):
    """The model has a shard in its place. An optimizer that still holds it would train nothing, so `grad` fails too."""

    _readable = METADATA - {"grad"}
    _remedy = "take it from the model again, and hand each optimizer to the framework that has sharded it"


def release(parameter: torch.Tensor, device: torch.device, kind: type[ReleasedParameter] = ReleasedParameter) -> None:
    """Frees a parameter's memory. The optimizer and the model keep the same object."""
    # Code that gets past `__torch_function__` sees NaN, not plausible numbers.
    filler = float("nan") if parameter.is_floating_point() else 0
    parameter.grad = None
    blank = torch.full((), filler, dtype=parameter.dtype, device=device).expand(parameter.shape)
    if parameter.is_meta:
        # So that `model.device` says where batches belong. It fails, harmlessly, if something holds a view.
        other = nn.Parameter(blank, parameter.requires_grad)
        vars(other).update(vars(parameter))
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(parameter, other)
    else:
        parameter.data = blank
    parameter.__class__ = kind


def restore(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """Makes a released parameter a plain one again."""
    parameter.__class__ = nn.Parameter
    parameter.data = values
