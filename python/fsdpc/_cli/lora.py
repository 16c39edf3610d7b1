"""Adds LoRA to a model that is to be fine-tuned, and writes what has been trained."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .._model.linear_layers import is_linear
from .explaining import explaining

ALL_LINEAR = "all-linear"
ADAPTER_FILE = "adapter_model.safetensors"
# What the base model's names start with, once PEFT has wrapped it.
PREFIX = "base_model.model."
# A file of the merged model ends with the tensor that takes it over this size. A rank holds one such file at a time.
_FILE_BYTES = 128 << 20


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: str = ALL_LINEAR

    def add_to(self, model: Any) -> Any:
        """The base becomes frozen. The adapter is on meta, as the base is."""
        import peft  # Here, because it takes seconds.

        targets = self.targets.split(",")
        if self.targets == ALL_LINEAR:
            # PEFT's own choice includes routers and stacks of experts, whose adapters cannot be captured.
            head = model.get_output_embeddings()
            targets = [name for name, module in model.named_modules() if is_linear(module) and module is not head]
        config = peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=targets, task_type="CAUSAL_LM")
        # PEFT warns when it sets `fan_in_fan_out` for a model that needs it.
        with explaining(f"cannot add LoRA to {self.targets}"), warnings.catch_warnings(action="ignore"):
            with torch.device("meta"):
                wrapped = peft.get_peft_model(model, config)
            # It passes over a name that matches nothing, as long as another one matches.
            found = [f".{name}" for name, _ in wrapped.named_modules() if name.endswith(".base_layer")]
            for target in targets:
                if not any(name.endswith(f".{target}.base_layer") for name in found):
                    raise ValueError(f"the model has no layer named {target!r}")
        return wrapped


def write_adapter(model: Any, trained: Mapping[str, Tensor], base: str, folder: Path, marks: dict[str, str]) -> None:
    """`base` is the name under which PEFT finds the base model. `marks` become the metadata of the weights file."""
    import peft

    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base, True
    config.save_pretrained(folder)
    state = peft.get_peft_model_state_dict(model, dict(trained), save_embedding_layers=False)
    safetensors.torch.save_file(state, folder / ADAPTER_FILE, marks)


class Merger:
    """Adds a trained adapter to its base, one tensor at a time. `model` is a new one on meta, with the same LoRA."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers: dict[tuple[Any, str], Any] = {}
        for layer in model.modules():
            if hasattr(type(layer), "get_delta_weight"):
                self._layers[layer.get_base_layer(), "weight"] = layer
        added = {id(each) for each in model.parameters() if each.requires_grad}
        self._aliases: dict[int, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) not in added:
                self._aliases.setdefault(id(tensor), []).append(name)

    def names(self) -> list[str]:
        """The first name of each of the base's tensors."""
        return [names[0] for names in self._aliases.values()]

    def _merged(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        state = self._model.state_dict(keep_vars=True)
        for names in self._aliases.values():
            base = read(names[0]).view(state[names[0]].shape)
            places = (name.rpartition(".") for name in names)
            layers = [self._layers.get((self._model.get_submodule(path), key)) for path, _, key in places]
            # An adapter on one of the names of a tied tensor parts them.
            if len(names) > 1 and any(layers):
                self._model.config.tie_word_embeddings = False
            for name, own in zip(names if any(layers) else names[:1], layers, strict=False):
                merged = base.float() + own.get_delta_weight("default").detach() if own else base.clone()
                key = name.removeprefix(PREFIX).replace(".base_layer", "")
                yield key, merged.to(base.dtype).contiguous()

    def write(
        self, trained: Mapping[str, Tensor], read: Callable[[str], Tensor], folder: Path, marks: dict[str, str]
    ) -> None:
        """`read` gives each of `names` in turn."""
        self._model.load_state_dict(trained, strict=False, assign=True)
        files: dict[str, str] = {}
        held: dict[str, Tensor] = {}
        total = 0

        def flush() -> None:
            name = f"model-{len(set(files.values())) + 1:05d}.safetensors"
            safetensors.torch.save_file(held, folder / name, marks)
            files.update(dict.fromkeys(held, name))
            held.clear()

        for key, tensor in self._merged(read):
            held[key], total = tensor, total + tensor.nbytes
            if sum(each.nbytes for each in held.values()) >= _FILE_BYTES:
                flush()
        if held:
            flush()
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        base = self._model.get_base_model()
        base.config.architectures = [type(base).__name__]
        base.config.save_pretrained(folder)
        base.generation_config.save_pretrained(folder)
