"""Stands in, during a trace, for the parts of `torch.nn` that ask about devices, ranks or values, or lose arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function

from .collectives import Collectives
from .collectives.batch_norm import synchronized_batch_norm

_encoder_forward = nn.TransformerEncoder.forward
_sync_batch_norm_forward = nn.SyncBatchNorm.forward


def _never() -> bool:
    return False


def _hand_to_modes(function: Callable[..., Any], tensors: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """`l1_loss` lists its weight among its tensors, but leaves it out of the arguments that a function mode gets."""
    if function.__name__ == "l1_loss" and len(tensors) == 3:
        kwargs.setdefault("weight", tensors[2])
    return handle_torch_function(function, tensors, *args, **kwargs)


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether PyTorch would pack the tokens into a nested tensor, given a padding mask that allows it."""
    layer = encoder.layers[0]
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not layer.training
        and src.dim() == 3
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *layer.parameters())))
    )


def _encode(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Takes the dense path, since the nested one reads the mask's values. The nested path leaves zeros as padding."""
    with mock.patch.object(torch.backends.mha, "get_fastpath_enabled", _never):
        output = _encoder_forward(self, src, mask, src_key_padding_mask, is_causal)
    if mask is not None or src_key_padding_mask is None or not _drops_padding(self, src):
        return output
    is_padding = src_key_padding_mask != 0
    if getattr(self, "mask_check", True):
        is_at_the_end = (is_padding.cumsum(1) > 0) == is_padding
        is_padding = is_padding & is_at_the_end.all()
    zeros = output.new_zeros(1, 1, output.shape[2])
    return torch.where(is_padding[..., None], zeros if self.norm is None else self.norm(zeros), output)


def _convert(self: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Routers call `to` on their layers in each forward, with the dtype that those have."""
    if any(fn(each) is not each for each in self.parameters(recurse)):
        raise RuntimeError(
            "it converts a module's parameters; do that before training, or cast them where they are used"
        )
    for module in self.modules() if recurse else [self]:
        module._buffers.update({name: fn(each) for name, each in module._buffers.items() if each is not None})
    return self


@contextlib.contextmanager
def traceable_modules(collectives: Collectives) -> Iterator[None]:
    def normalize(self: nn.SyncBatchNorm, input: Tensor) -> Any:
        if self.training and collectives.admits(self.process_group):
            return synchronized_batch_norm(self, input)
        with mock.patch.object(torch.distributed, "is_initialized", _never):
            return _sync_batch_norm_forward(self, input)

    with (
        mock.patch.object(nn.TransformerEncoder, "forward", _encode),
        mock.patch.object(nn.Module, "_apply", _convert),
        mock.patch.object(nn.SyncBatchNorm, "forward", normalize),
        mock.patch.object(functional, "handle_torch_function", _hand_to_modes),
    ):
        yield
