"""The models and batches of the race on a GPU. The first two need no transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plain_llama import Llama, Sizes

Batch = dict[str, Tensor]

MIN_DOCUMENT, MAX_DOCUMENT = 64, 2048
# The sizes of Llama 3.2 1B.
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_QWEN_MOE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}


def hugging_face(name: str, **options: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    model: nn.Module = kind(kind.config_class(use_cache=False, **options))
    return model


_llama = partial(hugging_face, "LlamaForCausalLM", **LLAMA_1B, max_position_embeddings=8192)


def with_lora() -> nn.Module:
    """The base is in bf16, as it is loaded, and the adapters are in float32."""
    import peft

    base = _llama().bfloat16()
    model: nn.Module = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    vocabulary: int
    # A rank's batch.
    shape: tuple[int, int]
    # With too small a rate, the loss would hardly fall by more than bf16's noise.
    learning_rate: float = 1e-5
    max_grad_norm: float | None = 1.0

    def batch(self, seed: int) -> Batch:
        ids = torch.randint(self.vocabulary, self.shape, generator=torch.Generator().manual_seed(seed))
        return {"input_ids": ids, "labels": ids}

    @staticmethod
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        result: Tensor = model(**batch).loss
        return result

    @staticmethod
    def blocks(model: nn.Module) -> nn.ModuleList:
        return next(module for module in model.modules() if isinstance(module, nn.ModuleList))

    @staticmethod
    def compile_loss(model: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        inner.loss_function = torch.compile(inner.loss_function)


class PlainWorkload(Workload):
    """The model returns its loss, and does not shift the labels."""

    def batch(self, seed: int) -> Batch:
        samples, length = self.shape
        ids = torch.randint(self.vocabulary, (samples, length + 1), generator=torch.Generator().manual_seed(seed))
        return {"input_ids": ids[:, :-1].contiguous(), "labels": ids[:, 1:].contiguous()}

    @staticmethod
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        result: Tensor = model(**batch)
        return result

    @staticmethod
    def compile_loss(model: Any) -> None:
        model.loss.compile()


class PackedWorkload(Workload):
    """Each row holds documents, which Transformers keeps apart by their positions."""

    def batch(self, seed: int) -> Batch:
        (samples, length), generator = self.shape, torch.Generator().manual_seed(seed)
        lengths = torch.randint(MIN_DOCUMENT, MAX_DOCUMENT + 1, (samples, length // MIN_DOCUMENT), generator=generator)
        positions = torch.stack([torch.cat([torch.arange(each) for each in row])[:length] for row in lengths.tolist()])
        ids = torch.randint(self.vocabulary, self.shape, generator=generator)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


_gpt2 = partial(hugging_face, "GPT2LMHeadModel", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
WORKLOADS = {
    "1b": PlainWorkload(partial(Llama, Sizes(128256, 2048, 8192, 16, 32, 8)), 128256, (2, 2048), max_grad_norm=None),
    "tiny": PlainWorkload(partial(Llama, Sizes(512, 64, 128, 2, 4, 2)), 512, (2, 32), 3.2e-4, max_grad_norm=None),
    "llama": Workload(_llama, 128256, (4, 2048)),
    "packed": PackedWorkload(_llama, 128256, (1, 8192)),
    # With a smaller rate, the adapters' output stays below bf16's spacing, and only systems that round less keep it.
    "lora": Workload(with_lora, 128256, (4, 2048), 1e-3),
    "experts": Workload(partial(hugging_face, "Qwen3MoeForCausalLM", **_QWEN_MOE), 151936, (4, 2048)),
    "gpt2": Workload(_gpt2, 50257, (16, 1024)),
}
