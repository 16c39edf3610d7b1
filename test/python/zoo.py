"""Unmodified architectures at small, odd sizes, with dropout off."""

import functools

import peft
import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from models import LENGTH, VOCABULARY, Case, gpt2, llama, predict_tokens, tokens

CLASSES = 5
# The names that most configurations share.
SIZES = {"hidden_size": 28, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 14}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 37))
    },
    **{"d_model": 28, "vocab_size": VOCABULARY, "dropout": 0.0, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}


def padded(samples, length=LENGTH):
    ids = torch.randint(3, VOCABULARY, (samples, length))
    mask = torch.arange(length) < torch.randint(max(2, length // 2), length + 1, (samples, 1))
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def masked(samples):
    batch = padded(samples)
    batch["labels"][:, 1:][torch.rand(samples, LENGTH - 1) < 0.6] = -100
    return batch


def classified(samples):
    return {**padded(samples), "labels": torch.randint(CLASSES, (samples,))}


def translated(samples, source=LENGTH, target=7):
    return {**padded(samples, source), "labels": padded(samples, target)["labels"]}


def images(samples, size=32):
    return {"pixel_values": torch.randn(samples, 3, size, size), "labels": torch.randint(CLASSES, (samples,))}


def speech(samples):
    return {"input_features": torch.randn(samples, 9, 22), "labels": padded(samples, 7)["labels"]}


def classify(model, batch):
    return F.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def build(kind, **options):
    def make():
        model_class = getattr(hf, kind)
        return model_class(model_class.config_class(**options))

    return make


def from_timm(name, **options):
    return Case(functools.partial(timm.create_model, name, num_classes=CLASSES, **options), images, classify)


def lora(layers=2):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(layers), config)


class SwitchLayer(nn.Module):
    """Routes each token to one expert of fixed capacity, and drops those that do not fit."""

    def __init__(self, width=14, experts=3, capacity=5):
        super().__init__()
        self.capacity = capacity
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 9), nn.GELU(), nn.Linear(9, width)) for _ in range(experts)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        routes = F.one_hot(chosen, len(self.experts))
        slots = (routes.cumsum(1) * routes - 1)[..., None] == torch.arange(self.capacity)
        inputs = torch.einsum("btec,btw->ebcw", slots.to(x.dtype), x)
        outputs = torch.stack([expert(each) for expert, each in zip(self.experts, inputs, strict=True)])
        return x + torch.einsum("btec,ebcw->btw", slots * weights[..., None, None], outputs)


def switch():
    return nn.Sequential(nn.Embedding(VOCABULARY, 14), SwitchLayer(), SwitchLayer(), nn.Linear(14, VOCABULARY))


def next_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def causal(make):
    return Case(make, padded)


T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 28,
    "d_kv": 7,
    "d_ff": 37,
    "num_layers": 2,
    "num_heads": 2,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}

MAIN = {
    "gpt2": causal(lambda: gpt2(layers=2)),
    "llama": causal(lambda: llama(layers=2)),
    "bert": Case(build("BertForMaskedLM", **TEXT, **NO_DROPOUT, max_position_embeddings=19), masked),
    "t5": Case(build("T5ForConditionalGeneration", **T5), translated),
    "vit": Case(build("ViTForImageClassification", **SIZES, image_size=32, patch_size=8, num_labels=CLASSES), images),
    "resnet": Case(
        build(
            "ResNetForImageClassification",
            embedding_size=7,
            hidden_sizes=[7, 11],
            depths=[1, 2],
            layer_type="basic",
            num_labels=CLASSES,
        ),
        images,
        per_micro_batch=True,
    ),
    "lora": causal(lora),
    "switch": Case(switch, tokens, predict_tokens),
    # The router's balance loss is taken within a micro-batch, and weighs as that micro-batch's counted labels.
    "mixtral": Case(
        build(
            "MixtralForCausalLM", **{**DECODER, "intermediate_size": 44}, num_local_experts=3, output_router_logits=True
        ),
        padded,
        per_micro_batch=True,
        count=next_labels,
    ),
}

# Tracing takes most of a test's time, so these have one layer where a second is of the same kind.
ONE_LAYER = {"num_hidden_layers": 1}
OTHERS = {
    "qwen3": causal(build("Qwen3ForCausalLM", **DECODER | ONE_LAYER)),
    "gemma2": causal(build("Gemma2ForCausalLM", **DECODER, sliding_window=5)),
    "phi3": causal(build("Phi3ForCausalLM", **TEXT | ONE_LAYER)),
    "neox": causal(build("GPTNeoXForCausalLM", **TEXT | ONE_LAYER)),
    "opt": causal(build("OPTForCausalLM", **TEXT | ONE_LAYER, ffn_dim=37, word_embed_proj_dim=11, dropout=0.0)),
    "falcon": causal(build("FalconForCausalLM", **TEXT | ONE_LAYER)),
    "bloom": causal(build("BloomForCausalLM", **TEXT | ONE_LAYER)),
    "mamba": causal(build("MambaForCausalLM", **TEXT | ONE_LAYER, state_size=3)),
    "roberta": Case(
        build("RobertaForSequenceClassification", **TEXT | ONE_LAYER, **NO_DROPOUT, num_labels=CLASSES), classified
    ),
    "deberta": Case(build("DebertaV2ForMaskedLM", **TEXT | ONE_LAYER, **NO_DROPOUT, relative_attention=True), masked),
    "modernbert": Case(
        build("ModernBertForMaskedLM", **TEXT, local_attention=6, cls_token_id=1, sep_token_id=2), masked
    ),
    "bart": Case(build("BartForConditionalGeneration", **SEQ2SEQ), translated),
    "whisper": Case(
        build(
            "WhisperForConditionalGeneration",
            **SEQ2SEQ,
            num_mel_bins=9,
            max_source_positions=11,
            begin_suppress_tokens=None,
        ),
        speech,
    ),
    "swin": Case(
        build(
            "SwinForImageClassification",
            image_size=32,
            embed_dim=6,
            depths=[2, 1],
            num_heads=[1, 2],
            window_size=4,
            drop_path_rate=0.0,
            num_labels=CLASSES,
        ),
        images,
    ),
    "convnext": from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(5, 7, 11, 13), ls_init_value=0.1),
    # Some of its biases feed a BatchNorm, and so have a gradient of pure rounding, which Adam would blow up.
    "efficientnet": Case(
        lambda: timm.create_model("test_efficientnet", num_classes=CLASSES),
        lambda n: images(n, 96),
        classify,
        lambda model: torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9),
        per_micro_batch=True,
    ),
    "mixer": Case(
        lambda: timm.models.MlpMixer(CLASSES, 32, patch_size=8, num_blocks=2, embed_dim=14), images, classify
    ),
    "deit": from_timm("deit3_small_patch16_224", img_size=32, embed_dim=14, depth=2, num_heads=2, init_values=0.1),
}

ZOO = MAIN | OTHERS
