"""What the files of a Hugging Face model hold besides, or instead of, its state dict."""

from __future__ import annotations

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .state_keys import WRAPPED, as_pretrained

Parts = list[tuple[str, int]]


def is_pretrained_model(module: object) -> bool:
    return all(hasattr(type(module), name) for name in ("config_class", "save_pretrained", "_init_weights"))


def configuration_files(model: Any) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights, if this is a Hugging Face model."""
    while WRAPPED in model._modules:
        model = model._modules[WRAPPED]
    if not is_pretrained_model(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {"config.json": config.to_json_string()}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def is_uninitialised(model: nn.Module) -> bool:
    """Whether transformers has neither initialised nor loaded this model of its own, as when it is built on meta."""
    return is_pretrained_model(model) and not any(vars(m).get("_is_hf_initialized") for m in model.modules())


def ignored_keys(model: nn.Module, rules: str) -> Callable[[str], bool]:
    """Tells the keys that a Hugging Face model in `model` lists in `rules`, an attribute with regular expressions."""
    patterns = {p for m in model.modules() if is_pretrained_model(m) for p in getattr(m, rules, None) or ()}
    return lambda key: any(re.search(pattern, key) for pattern in patterns)


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return args[0] if func in (torch.Tensor.contiguous, torch.Tensor.clone) else func(*args, **(kwargs or {}))


def stored_parts(module: nn.Module, prefix: str = "") -> dict[str, Parts]:
    """For the tensors that `save_pretrained` renames or cuts up: the keys, each with the element that it starts at.

    A tensor that it rearranges in any other way is left out, and so cannot be read from such files.
    """
    if not is_pretrained_model(module):
        children = ((prefix if name == WRAPPED else f"{prefix}{name}.", c) for name, c in module.named_children())
        return {k: v for path, child in children for k, v in stored_parts(child, path).items()}
    state = module.state_dict(keep_vars=True)
    blanks = {name: torch.empty(t.shape, device="meta") for name, t in state.items() if isinstance(t, torch.Tensor)}
    try:
        from transformers.core_model_loading import revert_weight_conversion

        with _WithoutCopies():
            stored = revert_weight_conversion(module, {as_pretrained(name): t for name, t in blanks.items()})
    except Exception:
        # An older release renames nothing, and a conversion that needs values is more than a cut.
        return {}

    views = defaultdict(list)
    for key, view in stored.items():
        if view.is_contiguous():
            views[view.untyped_storage()._cdata].append((int(view.storage_offset()), view.numel(), key))
    parts = {}
    for name, blank in blanks.items():
        found = sorted(views[blank.untyped_storage()._cdata])
        ends = list(itertools.accumulate((elements for _, elements, _ in found), initial=0))
        if found and as_pretrained(name) not in stored and ends == [*(start for start, *_ in found), blank.numel()]:
            parts[prefix + name] = [(prefix + key, start) for start, _, key in found]
    return parts
