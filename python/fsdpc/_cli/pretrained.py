"""Finds a Hugging Face language model, and builds it without weights. It runs none of the model's own code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
import xxhash

from ..errors import Error
from .explaining import explaining

# The configuration, the tokenizer, and the weights as `save_pretrained` names them.
_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "model*.safetensors"]
_BLOCK_BYTES = 4 << 20


def weights_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def find_model(name: str) -> Path:
    """A folder; the hub's models are downloaded into its cache."""
    folder = Path(name)
    if not folder.is_dir():
        with explaining(f"{name} is not a folder, and cannot be loaded from the Hugging Face hub"):
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"]))
    if not (folder / "config.json").is_file():
        raise Error(f"{name} has no config.json, so it is not a Hugging Face model")
    if not weights_files(folder):
        raise Error(f"{name} has no safetensors. Other weight files can run code; convert them with save_pretrained")
    return folder


def fingerprint(folder: Path) -> str:
    """Tells models apart, wherever they lie: a digest of every byte of the weights files."""
    digest = xxhash.xxh3_128()
    for path in weights_files(folder):
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def changed_settings(config: Any, earlier: dict[str, Any]) -> list[str]:
    """The keys in which a configuration differs from an earlier config.json, which this transformers reads anew."""
    now, then = (json.loads(each.to_json_string()) for each in (config, type(config).from_dict(earlier)))
    return sorted(key for key in {*now, *then} - {"architectures", "dtype"} if now.get(key) != then.get(key))


def load_tokenizer(folder: Path) -> Any:
    with explaining(f"cannot load the tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise Error(f"{folder} has no tokenizer files")
    return tokenizer


def quantized_layers(folder: Path) -> dict[str, str]:
    """The format of each layer whose weight bitsandbytes has quantised, by its name in the files."""
    keys: set[str] = set()
    for path in weights_files(folder):
        with explaining(f"cannot read {path}"), safetensors.safe_open(path, "pt") as file:
            keys.update(file.keys())
    layers = {key.removesuffix(".SCB"): "int8" for key in keys if key.endswith(".SCB")}
    for layer in (key.removesuffix(".weight.absmax") for key in keys if key.endswith(".weight.absmax")):
        layers[layer] = "nf4" if f"{layer}.weight.nested_absmax" in keys else "nf4-single"
    return dict(sorted(layers.items()))


def build_on_meta(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    transformers.logging.set_verbosity_error()
    with explaining(f"{folder} is not a causal language model that transformers knows"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # What is written of such a model holds plain values.
        if quantized_layers(folder):
            vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    # An encoder would see the very tokens that it is to predict.
    kind = config.model_type
    is_encoder = kind in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        raise Error(f"{folder} is a {kind} model, not a causal language model; train it with fsdpc.Trainer")
    return model.train()


def stop_token_ids(model: Any) -> list[int]:
    """The tokens at which `generate` stops."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
