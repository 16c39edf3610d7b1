"""Attention masks as people write them, and batches for Hugging Face's."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from models import VOCABULARY

HIDDEN = -math.inf


class Tokens:
    """The parts that masks are made of. `docs` is int64 [batch, tokens], in which 0 is padding."""

    def __init__(self, docs):
        self.docs, self.length = docs, docs.shape[1]
        self.of_query, self.of_key = docs[:, None, :, None], docs[:, None, None, :]
        self.key = torch.arange(0, self.length)
        self.query = self.key[:, None]

    def square(self, value=True):
        return torch.full((self.length, self.length), value)


def in_place(t):
    mask = t.of_query == t.of_key
    mask &= t.square().tril_()
    return mask


def by_positions(t, step=1, is_grouped=True):
    """Transformers' mask for packed rows, which compares positions and not indices."""
    positions = t.docs.cumsum(1)
    groups = (positions.diff(prepend=positions[:, :1] - 1) != step).cumsum(1)
    distance = positions[:, None, :, None] - positions[:, None, None, :]
    window = (distance >= 0) & (distance < 3)
    return window & (groups[:, None, :, None] == groups[:, None, None, :]) if is_grouped else window


STRUCTURED = {
    "documents": lambda t: t.square().tril() & (t.of_query == t.of_key),
    "documents and padding": lambda t: ((t.of_key == t.of_query) & (t.of_key != 0)).tril(),
    "negations": lambda t: ~(t.square().triu(1) | (t.of_query != t.of_key) | (t.of_key > 2)),
    "in place": in_place,
    "floats as flags": lambda t: t.square(1.0).tril(2).bool() & t.square(1.0).triu(-3).ne(0),
    "strictly causal": lambda t: t.key < t.query,
    "later keys": lambda t: torch.logical_not(t.key < t.query + 2),
    "band": lambda t: ((t.query - t.key).abs() < 4) & (t.key <= t.query + 1),
    "window from the length": lambda t: t.key > t.query - t.length + 4,
    "both paddings": lambda t: (t.of_query > 0) & (t.of_key > 0),
    "chunks in documents": lambda t: (t.of_query == t.of_key) & (t.query // 3 == t.key // 3),
    "two groupings": lambda t: (t.of_query.int() == t.of_key % 2) & ((t.of_query > 1) == (t.of_key > 1)),
    "positions": by_positions,
    "filled": lambda t: t.square(0.0).masked_fill(t.square(1.0).tril() == 0, HIDDEN),
    "sum": lambda t: t.square(HIDDEN).triu(1) + torch.where(t.of_query == t.of_key, 0.0, HIDDEN),
}
# Each of these is close to one of the above.
DENSE = {
    "prefix": lambda t: (t.key <= t.query) | (t.of_key == 1),
    "other documents": lambda t: t.of_query != t.of_key,
    "outside a band": lambda t: (t.query - t.key).abs() > 1,
    "steep": lambda t: t.key <= 2 * t.query,
    "positions alone": lambda t: by_positions(t, is_grouped=False),
    "positions in twos": lambda t: by_positions(t, step=2),
    "finite": lambda t: t.square(0.0).masked_fill(t.key > t.query, -2.0),
    "negated triangle of data": lambda t: ~(t.of_query == t.of_key).tril(),
}


class Masked(nn.Module):
    """Attends once under each mask, with weights for that mask alone."""

    def __init__(self, masks):
        super().__init__()
        self.masks = masks
        self.layers = nn.ModuleDict({name: nn.Linear(4, 32) for name in masks})

    def forward(self, x, docs):
        total = 0
        for name, layer in self.layers.items():
            heads = layer(x).unflatten(2, (4, 8)).transpose(1, 2).split([2, 1, 1], dim=1)
            total = total + F.scaled_dot_product_attention(*heads, self.masks[name](Tokens(docs)), enable_gqa=True)
        return total.float().square().mean()


def call_masked(model, batch):
    return model(**batch)


def documents(samples, length, mean=4, kinds=4):
    """Runs of about `mean` tokens. Numbers come again after `kinds` runs."""
    return {"x": torch.randn(samples, length, 4), "docs": (torch.rand(samples, length) < 1 / mean).cumsum(1) % kinds}


def packed(samples, length):
    ids, index = torch.randint(VOCABULARY, (samples, length)), torch.arange(length)
    starts = torch.where(torch.rand(samples, length) < 0.08, index, 0).cummax(1).values
    return {"input_ids": ids, "position_ids": index - starts, "labels": ids.masked_fill(index == starts, -100)}


def padded(samples, length):
    """Even rows are padded on the left, and odd ones on the right."""
    ids = torch.randint(VOCABULARY, (samples, length))
    mask = torch.arange(length) < torch.randint(2, length, (samples, 1))
    mask[::2] = mask[::2].flip(1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
