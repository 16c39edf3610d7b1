"""Batches and losses for the model types whose inputs or outputs no other type shares."""

import torch
from torch.nn import functional as F

from . import images, text
from .shrink import IMAGE, MEL_BINS, PATCH, VOCABULARY
from .text import LENGTH, SAMPLES


def _codes(*shape):
    return torch.randint(8, 24, (SAMPLES, *shape))


def _with_decoder_inputs(batch):
    """These models do not derive the decoder's inputs from the labels."""
    return {**batch, "decoder_input_ids": batch["labels"].clamp(min=1).roll(1, 1)}


def _musicgen(model, variant):
    codes = _codes(model.config.num_codebooks, LENGTH)
    return {"input_ids": codes.flatten(0, 1), "labels": codes.transpose(1, 2).contiguous()}


def _dia(model, variant):
    codes = _codes(text.TARGET_LENGTH, model.config.decoder_config.num_channels)
    labels = codes.transpose(1, 2).flatten(0, 1).roll(-1, 1)
    return {**text.causal(model, variant), "decoder_input_ids": codes, "labels": labels}


def _kyutai(model, variant):
    """Each position holds a token of text and a code from each of the audio's codebooks."""
    return {**text.causal(model, variant), "input_ids": _codes(LENGTH, 1 + model.config.num_codebooks)}


def _voxtral_realtime(model, variant):
    """The audio's embeddings are added to those of the tokens."""
    frames = LENGTH * model.config.audio_length_per_tok
    return {**text.causal(model, variant), "input_features": torch.randn(SAMPLES, MEL_BINS, frames)}


def _udop(model, variant):
    boxes = torch.rand(SAMPLES, LENGTH, 4).sort(-1).values
    return {**text.translated(model, variant), "bbox": boxes, "pixel_values": torch.randn(SAMPLES, 3, IMAGE, IMAGE)}


def _robot_policy(model, variant):
    """The batch brings the noise and the time of flow matching, so that runs compare."""
    config = model.config
    batch = text.with_placeholders(model, variant, config.vlm_config.image_token_id, [(IMAGE // PATCH) ** 2] * SAMPLES)
    del batch["labels"]
    actions, noise = torch.randn(2, SAMPLES, config.chunk_size, config.max_action_dim)
    state = {"state": torch.randn(SAMPLES, config.max_state_dim)} if config.model_type == "pi0" else {}
    cameras = {"pixel_values": torch.randn(SAMPLES, 1, 3, IMAGE, IMAGE), "pixel_attention_mask": _codes(1) > 0}
    return {**batch, **state, **cameras, "actions": actions, "noise": noise, "timestep": torch.rand(SAMPLES)}


def _evolla(model, variant):
    protein = {"protein_input_ids": _codes(7), "protein_attention_mask": text.padding_mask(variant, 7)}
    return {**text.causal(model, variant), **protein}


def _siglip2(model, variant):
    return {**next(images.image_inputs(model))(), "labels": text.classes()}


def _imagegpt(model, variant):
    return {"input_ids": torch.randint(VOCABULARY, (SAMPLES, 16)), "labels": text.classes()}


def _pp_formulanet(model, variant):
    return _with_decoder_inputs(
        {"pixel_values": torch.randn(SAMPLES, 3, IMAGE, IMAGE), "labels": text.targets(variant)}
    )


def _diffusion_gemma(model, variant):
    """The decoder denoises a canvas of tokens, and the encoder takes images that its signature does not name."""
    encoder = model.model.encoder
    batch = text.with_placeholders(model, variant, model.config.image_token_id, [4] * SAMPLES)
    canvas = {"decoder_input_ids": _codes(text.TARGET_LENGTH), "labels": text.targets(variant)}
    return {**batch, **next(images.image_inputs(encoder))(), **canvas}


def _cross_entropy_of(output):
    def loss_fn(model, batch):
        logits = model(**{key: value for key, value in batch.items() if key != "labels"})[output]
        return F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())

    return loss_fn


# Class name -> the loss of a model that computes none.
LOSSES = {
    "DiffusionGemmaForBlockDiffusion": _cross_entropy_of("logits"),
    "PPLCNetForImageClassification": _cross_entropy_of("last_hidden_state"),
}

# Class name -> a function from the model and a variant to a batch.
BATCHES = {
    "DiaForConditionalGeneration": _dia,
    "DiffusionGemmaForBlockDiffusion": _diffusion_gemma,
    "EvollaForProteinText2Text": _evolla,
    "FSMTForConditionalGeneration": lambda model, variant: _with_decoder_inputs(text.translated(model, variant)),
    "GitForCausalLM": lambda model, variant: next(images.forms(model))(variant),
    "ImageGPTForImageClassification": _imagegpt,
    "KyutaiSpeechToTextForConditionalGeneration": _kyutai,
    "MusicgenForCausalLM": _musicgen,
    "MusicgenMelodyForCausalLM": _musicgen,
    "PI05ForConditionalGeneration": _robot_policy,
    "PI0ForConditionalGeneration": _robot_policy,
    "PPFormulaNetForConditionalGeneration": _pp_formulanet,
    "Siglip2ForImageClassification": _siglip2,
    "UdopForConditionalGeneration": _udop,
    "VoxtralRealtimeForConditionalGeneration": _voxtral_realtime,
}
