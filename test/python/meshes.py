"""Models and meshes for the tests of tensor, context and expert parallelism."""

from models import Case, gpt2, llama
from scribe import SCRIBE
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
    "scribe": SCRIBE,
}
