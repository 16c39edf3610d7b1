"""A transformer that shares no name with those of transformers, and needs no other library."""

import torch
from torch import nn
from torch.nn import functional as F

from models import VOCABULARY, Case, predict_tokens, tokens


def name_of(mesh):
    return ",".join(f"{axis}={size}" for axis, size in (mesh or {}).items()) or "data"


class Gate(nn.Module):
    def __init__(self, width, hidden=34):
        super().__init__()
        self.widen, self.narrow = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        valve, flow = self.widen(x).chunk(2, -1)
        return self.narrow(F.silu(valve) * flow)


class Guild(nn.Module):
    """Each token goes to two of five experts. With a large `favour`, those are always the last two."""

    def __init__(self, width, favour, experts=5, hidden=16):
        super().__init__()
        self.picker = nn.Linear(width, experts, bias=False)
        self.register_buffer("favour", favour * torch.arange(experts, dtype=torch.float32))
        self.first = nn.Parameter(torch.randn(experts, width, hidden) / 5)
        self.second = nn.Parameter(torch.randn(experts, hidden, width) / 5)

    def forward(self, x):
        rows, experts = x.flatten(0, 1), len(self.favour)
        scores = self.picker(rows)
        picked = (scores + self.favour).topk(2).indices
        ordered, order = picked.flatten().sort(stable=True)
        ends = ordered.float().histc(experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
        hidden = F.grouped_mm(rows[order // 2].to(self.dtype()), self.first.to(self.dtype()), offs=ends)
        results = F.grouped_mm(F.gelu(hidden), self.second.to(self.dtype()), offs=ends)
        pairs = torch.zeros_like(results).index_put((order,), results).unflatten(0, (-1, 2))
        return (pairs * scores.softmax(-1).gather(1, picked)[..., None]).sum(1).view_as(x)

    def dtype(self):
        return torch.bfloat16 if torch.is_autocast_enabled(self.first.device.type) else self.first.dtype


class Stage(nn.Module):
    """Its projections are fused, and are parameters of its own, one of them transposed."""

    def __init__(self, width, mixer, dropout, lanes=4):
        super().__init__()
        self.lanes, self.mixer, self.dropout = lanes, mixer, dropout
        self.before, self.between = nn.LayerNorm(width), nn.RMSNorm(width)
        self.triple = nn.Parameter(torch.randn(3 * width, width) / 5)
        self.blend = nn.Parameter(torch.randn(width, width) / 5)

    def forward(self, x):
        heads = F.linear(self.before(x), self.triple).unflatten(-1, (3, self.lanes, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=self.dropout)
        x = x + F.dropout(mixed.transpose(1, 2).flatten(2) @ self.blend, self.dropout)
        return x + self.mixer(self.between(x))


class Scribe(nn.Module):
    """With a `favour`, its last stage has experts."""

    def __init__(self, width=24, stages=2, favour=None, dropout=0.0):
        super().__init__()
        self.lexicon = nn.Embedding(VOCABULARY, width)
        self.places = nn.Parameter(torch.randn(32, width) / 5)
        mixers = [*(Gate(width) for _ in range(stages - 1)), Gate(width) if favour is None else Guild(width, favour)]
        self.stages = nn.Sequential(*(Stage(width, mixer, dropout) for mixer in mixers))

    def forward(self, ids):
        return self.stages(self.lexicon(ids) + self.places[: ids.shape[1]]) @ self.lexicon.weight.T / 9


def scribe(**options):
    return Case(lambda: Scribe(**options), tokens, predict_tokens)


SCRIBE, WITH_EXPERTS = scribe(), scribe(favour=0.0)
