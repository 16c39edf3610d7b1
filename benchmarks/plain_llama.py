"""Llama in plain PyTorch, for hosts that lack transformers."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.width = sizes.hidden // sizes.heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(sizes.hidden, eps=1e-5) for _ in range(2))
        self.query, self.out = (nn.Linear(sizes.hidden, sizes.hidden, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(sizes.hidden, sizes.key_heads * self.width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(sizes.hidden, sizes.intermediate, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (each(normed).unflatten(2, (-1, self.width)) for each in (self.query, self.key, self.value))
        query, key, value = (each.transpose(1, 2) for each in (rotate(query, cos, sin), rotate(key, cos, sin), value))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        result: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return result


class Loss(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Llama(nn.Module):
    """With a tied head. It returns the loss."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.width = sizes.hidden // sizes.heads
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.hidden, eps=1e-5)
        self.loss = Loss()

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        rates = 500_000.0 ** (torch.arange(0, self.width, 2, device=input_ids.device) / -self.width)
        angles = torch.arange(input_ids.shape[1], device=input_ids.device)[:, None, None] * rates
        x, cos, sin = self.embedding(input_ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        loss: Tensor = self.loss(functional.linear(self.norm(x), self.embedding.weight), labels)
        return loss
