"""Batches with audio, in the forms that the feature extractors give."""

import functools
import math

import torch

from . import text
from .search import count_features, count_in_complaint, parameters_of, placeholder_token
from .shrink import FRAMES, MEL_BINS, configurations_in
from .text import SAMPLES

MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")


def _setting(config, names, default):
    values = (getattr(each, name, None) for name in names for each in configurations_in(config))
    return next((value for value in values if value), default)


def _audio_inputs(model, masks):
    """Yields functions from a variant to the audio inputs of a batch."""
    config, names = model.config, parameters_of(model.forward)

    def form(key, shape, time, padded=True):
        def draw(variant):
            mask = padding_mask(variant, shape[time]) if padded else torch.ones(SAMPLES, shape[time], dtype=torch.long)
            return {key: torch.randn(SAMPLES, *shape), **{name: mask.clone() for name in masks if name in names}}

        return draw

    def padding_mask(variant, length):
        return text.padding_mask(variant, length, unit=length // 16)

    if hasattr(config, "frequency_stride"):
        yield lambda _: {"input_values": torch.randn(SAMPLES, config.max_length, config.num_mel_bins)}
    elif "input_values" in names:
        samples = 16 * math.prod(_setting(config, ["conv_stride", "downsampling_ratios"], [160]))
        for padded in (True, False):
            yield form("input_values", (samples,), 0, padded)
            yield form("input_values", (1, samples), 1, padded)
    if "input_features" in names:
        widths = ["feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel", "input_dim", "d_model"]
        bins = _setting(config, widths, MEL_BINS)
        frames = 2 * _setting(config, ["n_window"], FRAMES // 2)
        for padded in (True, False):
            yield form("input_features", (bins, frames), 1, padded)
            yield form("input_features", (frames, bins), 0, padded)
            # Some feature extractors stack neighbouring frames, or append their differences.
            for stacked in (2, 4):
                yield form("input_features", (frames, stacked * bins), 0, padded)


def _labelled(draw_audio, draw_labels, variant):
    return {**draw_audio(variant), "labels": draw_labels(variant)}


def _count(model, inputs, token, sample):
    def own(batch):
        return {key: value[sample : sample + 1] for key, value in batch.items()}

    guess = 2
    probe = own({**text.with_placeholders(model, 0, token, [guess] * SAMPLES), **inputs})
    return count_features(model, "get_audio_features", own(inputs)) or count_in_complaint(model, probe) or guess


def _prompted(model, draw_audio, token, variant):
    """A shorter recording takes fewer placeholders."""
    inputs = draw_audio(variant)
    counts = [_count(model, inputs, token, sample) for sample in range(SAMPLES)]
    if "granite_speech" in model.config.model_type:
        # Granite's mask covers the embeddings, and not the frames.
        mask = text.padding_mask(variant, counts[0])
        inputs["input_features_mask"], counts = mask.bool(), mask.sum(1).tolist()
    return {**text.with_placeholders(model, variant, token, counts), **inputs}


def forms(model, draw_labels=text.targets):
    """Yields the candidates for a speech model's batches."""
    names, token = parameters_of(model.forward), placeholder_token(model.config, "audio")
    masks = [name for name in MASKS if name in names]
    if token is None or "input_ids" not in names:
        for draw_audio in _audio_inputs(model, masks or ["attention_mask"]):
            yield functools.partial(_labelled, draw_audio, draw_labels)
    else:
        for draw_audio in _audio_inputs(model, masks):
            yield functools.partial(_prompted, model, draw_audio, token)
