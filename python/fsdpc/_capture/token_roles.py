"""Says how an executable fills each batch key from a file of tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import CaptureError
from .indices import IndexRange

_LABEL_ROLES = {"unshifted": "tokens", "shifted": "next_tokens"}


def default_labels(model: Any) -> str | None:
    """Hugging Face language models shift labels inside; other models expect them shifted."""
    if not hasattr(model, "can_generate"):
        return "shifted"
    return "unshifted" if model.can_generate() and not model.config.is_encoder_decoder else None


def token_roles(
    batch: Mapping[str, torch.Tensor], ranges: Mapping[str, IndexRange], labels: str | None, *_: object
) -> dict[str, str]:
    """Key -> role. A key without a role makes the program refuse token files."""
    if labels is not None and labels not in _LABEL_ROLES:
        raise CaptureError(f"labels must be 'shifted' or 'unshifted', not {labels!r}")
    integers = [k for k, t in batch.items() if t.dim() == 2 and t.dtype in (torch.int64, torch.int32)]
    embedded = [key for key in integers if key in ranges and not ranges[key].is_label]
    if len(embedded) != 1:
        return {}
    shape = batch[embedded[0]].shape
    roles = {embedded[0]: "tokens"}
    if "attention_mask" in batch and batch["attention_mask"].shape == shape:
        roles["attention_mask"] = "ones"
    others = [key for key in integers if key not in roles and batch[key].shape == shape]
    if len(others) == 1 and labels is not None:
        roles[others[0]] = _LABEL_ROLES[labels]
    return roles
