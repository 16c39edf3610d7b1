"""The models and batches that every benchmark uses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter
from transformers.pytorch_utils import Conv1D

RANKS = 2
SEQUENCE_LENGTH = 256
MIN_DOCUMENT, MAX_DOCUMENT = 32, 512
LORA_RANK = 16
EXPERTS, EXPERTS_PER_TOKEN = 16, 2
_DECODER: dict[str, Any] = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "use_cache": False,
}


def llama() -> nn.Module:
    model: nn.Module = LlamaForCausalLM(LlamaConfig(intermediate_size=1408, num_hidden_layers=8, **_DECODER))
    return model


def mixtral() -> nn.Module:
    experts: dict[str, Any] = {"num_local_experts": EXPERTS, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    model: nn.Module = MixtralForCausalLM(
        MixtralConfig(intermediate_size=256, num_hidden_layers=4, **experts, **_DECODER)
    )
    return model


def with_lora(base: nn.Module) -> nn.Module:
    import peft

    model: nn.Module = peft.get_peft_model(base, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    return model


def lora() -> nn.Module:
    return with_lora(llama())


def gpt2() -> nn.Module:
    model: nn.Module = GPT2LMHeadModel(
        GPT2Config(n_layer=6, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    )
    return model


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    vocabulary: int
    tokens_per_rank: int
    bf16: bool = False
    max_grad_norm: float | None = None

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make_model().train()

    def batch(self, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        shape = (self.tokens_per_rank // SEQUENCE_LENGTH, SEQUENCE_LENGTH)
        ids = torch.randint(self.vocabulary, shape, generator=generator)
        return {"input_ids": ids, "labels": ids}

    def trainer_options(self) -> dict[str, Any]:
        return {"precision": "bf16" if self.bf16 else "fp32", "max_grad_norm": self.max_grad_norm}

    def matmul_flops(self) -> int:
        """Of one rank's step, in the linear layers alone. A frozen one computes no gradient of its weight."""
        with torch.device("meta"):
            modules = list(self.make_model().modules())
        dense = [m.weight for m in modules if isinstance(m, nn.Linear | Conv1D | MixtralTopKRouter)]
        stacked = [weight for m in modules if isinstance(m, MixtralExperts) for weight in m.parameters()]
        flops = sum((6 if weight.requires_grad else 4) * int(weight.numel()) for weight in dense)
        flops += sum(6 * int(weight[0].numel()) * EXPERTS_PER_TOKEN for weight in stacked)
        return flops * self.tokens_per_rank


class PackedWorkload(Workload):
    """A rank's batch is one row of documents, which Transformers keeps apart by their positions."""

    def batch(self, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        lengths, rest = [], self.tokens_per_rank
        while rest > MAX_DOCUMENT:
            longest = min(MAX_DOCUMENT, rest - MIN_DOCUMENT)
            lengths.append(int(torch.randint(MIN_DOCUMENT, longest + 1, (), generator=generator)))
            rest -= lengths[-1]
        positions = torch.cat([torch.arange(length) for length in (*lengths, rest)])[None]
        ids = torch.randint(self.vocabulary, positions.shape, generator=generator)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


WORKLOADS = {
    "llama-256": Workload(llama, 8192, 256),
    "llama-1024": Workload(llama, 8192, 1024),
    "gpt2-256": Workload(gpt2, 50257, 256),
    "llama-1024-bf16": Workload(llama, 8192, 1024, bf16=True, max_grad_norm=1.0),
    "mixtral-1024": Workload(mixtral, 8192, 1024),
    "lora-1024": Workload(lora, 8192, 1024, bf16=True, max_grad_norm=1.0),
    "packed-2048": PackedWorkload(llama, 8192, 2048),
}
