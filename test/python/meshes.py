"""Models and meshes for the tests of tensor, context and expert parallelism."""

import torch
from torch import nn
from torch.nn import functional as F

from models import VOCABULARY, Case, gpt2, llama, predict_tokens, tokens
from zoo import DECODER, NO_DROPOUT, TEXT, build, causal, masked, next_labels, padded

# By world size. No axis of 3 divides the heads, the columns, the experts or the tokens below.
MESHES = {
    4: [
        {"tensor": 4},
        {"context": 4},
        {"expert": 4},
        {"tensor": 2, "context": 2},
        {"tensor": 2, "expert": 2},
        {"context": 2, "expert": 2},
    ],
    3: [{"tensor": 3}, {"context": 3}, {"expert": 3}],
    6: [
        {"tensor": 3},
        {"context": 3},
        {"expert": 3},
        {"tensor": 2, "context": 3},
        {"tensor": 3, "context": 2},
        {"tensor": 3, "expert": 2},
        {"context": 2, "expert": 3},
    ],
}


def name_of(mesh):
    return ",".join(f"{axis}={size}" for axis, size in (mesh or {}).items()) or "data"


class Stage(nn.Module):
    """Its projections are fused, and are parameters of its own, one of them transposed."""

    def __init__(self, width=24, lanes=4, hidden=34):
        super().__init__()
        self.lanes = lanes
        self.before, self.between = nn.LayerNorm(width), nn.RMSNorm(width)
        self.triple = nn.Parameter(torch.randn(3 * width, width) / 5)
        self.blend = nn.Parameter(torch.randn(width, width) / 5)
        self.widen, self.narrow = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        heads = F.linear(self.before(x), self.triple).unflatten(-1, (3, self.lanes, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2) @ self.blend
        valve, flow = self.widen(self.between(x)).chunk(2, -1)
        return x + self.narrow(F.silu(valve) * flow)


class Scribe(nn.Module):
    """A transformer that shares no name with those of transformers."""

    def __init__(self, width=24, stages=2):
        super().__init__()
        self.lexicon = nn.Embedding(VOCABULARY, width)
        self.places = nn.Parameter(torch.randn(32, width) / 5)
        self.stages = nn.Sequential(*(Stage(width) for _ in range(stages)))

    def forward(self, ids):
        return self.stages(self.lexicon(ids) + self.places[: ids.shape[1]]) @ self.lexicon.weight.T / 9


HEADS = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def mixtral(**options):
    sizes = DECODER | HEADS | {"intermediate_size": 44, "num_local_experts": 4}
    return build("MixtralForCausalLM", **sizes | options)


MODELS = {
    "llama": causal(lambda: llama(layers=2)),
    "gpt2": causal(lambda: gpt2(layers=2)),
    "gemma2": causal(build("Gemma2ForCausalLM", **DECODER | HEADS, sliding_window=5)),
    "mixtral": Case(mixtral(output_router_logits=True), padded, per_micro_batch=True, count=next_labels),
    "bert": Case(
        build("BertForMaskedLM", **TEXT | {"num_attention_heads": 4}, **NO_DROPOUT, max_position_embeddings=19), masked
    ),
    "scribe": Case(Scribe, tokens, predict_tokens),
}
