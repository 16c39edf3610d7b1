"""What PEFT adds to a model, and how it gives those tensors their first values. PEFT itself is not imported."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

# The methods whose first values take only shapes from the base model. Any other is taken to read its weights.
_INDEPENDENT = frozenset(
    """ADALORA ADAPTION_PROMPT BEFT BOFT C3A FOURIERFT GLORA GRALORA HIRA HRA IA3 LILY LOHA LOKR MISS OFT PACA PEANUT
    POLY PREFIX_TUNING PVERA P_TUNING RANDLORA ROAD SHIRA UNILORA VBLORA VERA WAVEFT""".split()  # noqa: SIM905
)
_INDEPENDENT_LORA = (True, False, "gaussian", "orthogonal", "nora")
# For layers whose first values come from one call: its name, and the option that must be True for PEFT to make it.
_RESETS = {
    "IA3": ("reset_ia3_parameters", "init_ia3_weights"),
    "LOHA": ("reset_adapter_parameters", "init_weights"),
    "LOKR": ("reset_adapter_parameters", "init_weights"),
}
_COPY_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Start:
    """How some tensors that PEFT added to `module` get their first values.

    `bases` are the tensors that PEFT computes them from. `compute` writes them into the module as PEFT would, and is
    None where that cannot be done here.
    """

    method: str
    module: nn.Module
    tensors: Sequence[str]
    bases: Sequence[str] = ()
    compute: Callable[[], object] | None = None
    is_copy: bool = False
    # An adapter for inference is of use only with values that were trained.
    is_for_inference: bool = False


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = nn.Module.named_parameters(module, remove_duplicate=False)
    return {**dict(parameters), **dict(nn.Module.named_buffers(module, remove_duplicate=False))}


def _copy(copy: nn.Module, original: nn.Module, key: str) -> None:
    pieces = (_tensors(module)[key].view(-1).split(_COPY_ELEMENTS) for module in (copy, original))
    for target, source in zip(*pieces, strict=True):
        target.copy_(source)


def _compute_magnitude(layer: Any, adapter: str) -> None:
    if adapter in layer.lora_A:
        factors = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    else:
        factors = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    base = layer.get_base_layer()
    # PEFT widens the factors of a 16-bit layer only after it has computed the magnitude.
    first, second = (factor.to(base.weight.dtype) for factor in factors)
    layer.lora_magnitude_vector[adapter].update_layer(
        base_layer=base, lora_A=first, lora_B=second, scaling=layer.scaling[adapter]
    )


def _copy_rows(layer: Any, table: str, adapter: str) -> None:
    rows = torch.as_tensor(layer.token_indices[adapter])
    getattr(layer, table)[adapter].copy_(layer.get_base_layer().weight[rows])


def _reset_layers(encoder: nn.Module) -> None:
    for module in encoder.modules():
        getattr(module, "reset_parameters", lambda: None)()


def _method_of(config: Any) -> str:
    return str(getattr(getattr(config, "peft_type", None), "value", "PEFT"))


class _Finder:
    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names

    def _named(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return list(dict.fromkeys(self._names[id(tensor)] for tensor in tensors.values()))

    def walk(self, module: Any, configs: Mapping[str, Any], seen: set[nn.Module]) -> Iterator[Start]:
        if module in seen:
            return
        seen.add(module)
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or configs
        children = dict(module.named_children())
        is_layer = hasattr(type(module), "adapter_layer_names")
        if is_layer and "modules_to_save" in children:
            yield from self._copies(module, children["modules_to_save"], module.original_module)
        elif is_layer and "ln_tuning_layers" in children:
            yield from self._copies(module, children["ln_tuning_layers"], module.base_layer)
        elif is_layer and "trainable_tokens_delta" in children:
            yield from self._tokens(module, configs)
        elif is_layer and "base_layer" in children:
            yield from self._layer(module, configs)
        elif "prompt_encoder" in children and hasattr(type(module), "peft_config"):
            yield from (self._prompt(module, module.prompt_encoder[n], configs[n]) for n in module.prompt_encoder)
        elif type(module).__module__.startswith("peft.tuners.adaption_prompt."):
            yield Start("ADAPTION_PROMPT", module, self._named(dict(module.named_parameters(recurse=False))))
        for child in children.values():
            yield from self.walk(child, configs, seen)

    def _copies(self, wrapper: nn.Module, copies: nn.Module, original: nn.Module) -> Iterator[Start]:
        originals = _tensors(original)
        for copy in copies.children():
            for key, tensor in _tensors(copy).items():
                if key in originals and originals[key] is not tensor and originals[key].shape == tensor.shape:
                    own, base = self._names[id(tensor)], self._names[id(originals[key])]
                    compute = functools.partial(_copy, copy, original, key)
                    yield Start("modules_to_save", wrapper, [own], [base], compute, is_copy=True)

    def _tokens(self, layer: Any, configs: Mapping[str, Any]) -> Iterator[Start]:
        base = [self._names[id(layer.get_base_layer().weight)]]
        # A tied output layer uses the embedding's tensors.
        for adapter in () if layer.tied_adapter else layer.trainable_tokens_delta:
            config = configs.get(adapter)
            is_random = _method_of(config) == "TRAINABLE_TOKENS" and not getattr(config, "init_weights", True)
            for table in ("trainable_tokens_delta", "trainable_tokens_original"):
                start = Start("TRAINABLE_TOKENS", layer, [self._names[id(getattr(layer, table)[adapter])]])
                if not (is_random and table == "trainable_tokens_delta"):
                    start = replace(start, bases=base, compute=functools.partial(_copy_rows, layer, table, adapter))
                yield start

    def _layer(self, layer: Any, configs: Mapping[str, Any]) -> Iterator[Start]:
        base = self._named(_tensors(layer.get_base_layer()))
        added = {key: tensor for key, tensor in _tensors(layer).items() if not key.startswith("base_layer.")}
        for adapter, config in configs.items():
            # A tensor whose key names no adapter serves all of them.
            own = {k: t for k, t in added.items() if adapter in k.split(".") or configs.keys().isdisjoint(k.split("."))}
            magnitude = {key: own.pop(key) for key in list(own) if key.startswith("lora_magnitude_vector.")}
            method = _method_of(config)
            start = Start(method, layer, self._named(own), is_for_inference=config.inference_mode)
            if method == "LORA":
                yield _lora(start, layer, adapter, config, base)
            elif method in _RESETS and getattr(config, _RESETS[method][1]) is True:
                yield replace(start, compute=functools.partial(getattr(layer, _RESETS[method][0]), adapter))
            else:
                yield start if method in _INDEPENDENT else replace(start, bases=base)
            if magnitude:
                compute = functools.partial(_compute_magnitude, layer, adapter)
                yield Start("DoRA", layer, self._named(magnitude), [*base, *start.tensors], compute)

    def _prompt(self, model: Any, encoder: nn.Module, config: Any) -> Start:
        method = _method_of(config)
        start = Start(method, encoder, self._named(_tensors(encoder)), is_for_inference=config.inference_mode)
        is_random = getattr(config, "prompt_tuning_init", None) == "RANDOM"
        if method not in _INDEPENDENT and not is_random:
            return replace(start, bases=self._named(_tensors(model.word_embeddings or model.base_model)))
        is_plain = method != "MULTITASK_PROMPT_TUNING" and getattr(config, "init_weights", None) is None
        return replace(start, compute=functools.partial(_reset_layers, encoder)) if is_plain else start


def _lora(start: Start, layer: Any, adapter: str, config: Any, base: Sequence[str]) -> Start:
    kind = config.init_lora_weights
    if kind is not True:
        start = replace(start, method=f"LoRA with init_lora_weights={kind!r}")
    if kind not in _INDEPENDENT_LORA or getattr(config, "kasa_config", None):
        return replace(start, bases=base)
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    has_plain_factors = variant is None or type(variant).__name__.startswith(("Dora", "ALora", "QALora"))
    if kind in (True, "gaussian") and has_plain_factors:
        return replace(start, compute=functools.partial(layer.reset_lora_parameters, adapter, kind))
    return start


def adapter_starts(models: Sequence[nn.Module], names: Mapping[int, str]) -> list[Start]:
    """`names` has the name of each tensor of the models, by its id."""
    finder, seen = _Finder(names), set[nn.Module]()
    return [start for model in models for start in finder.walk(model, {}, seen) if start.tensors]
