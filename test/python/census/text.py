"""Batches of tokens, as collators give them. `variant` is 0 for the example batch and 1 for the other."""

import torch

from .shrink import ORDINARY_TOKENS

SAMPLES = 2
LENGTH = 10
TARGET_LENGTH = 6
CLASSES = 5
IGNORED = -100


def padding_mask(variant, length, unit=1):
    """As a collator pads to the longest sample, one sample has no padding."""
    lengths = [(length, length - 3 * unit), (length - 2 * unit, length)][variant]
    return (torch.arange(length) < torch.tensor(lengths)[:, None]).long()


def tokens(length):
    return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (SAMPLES, length))


def targets(variant, length=TARGET_LENGTH):
    return tokens(length).masked_fill(padding_mask(1 - variant, length) == 0, IGNORED)


def classes(samples=SAMPLES):
    return torch.randint(CLASSES, (samples,))


def causal(model, variant, length=LENGTH):
    ids, mask = tokens(length), padding_mask(variant, length)
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return {
        "input_ids": ids.masked_fill(mask == 0, max(pad or 0, 0)),
        "attention_mask": mask,
        "labels": ids.masked_fill(mask == 0, IGNORED),
    }


def masked(model, variant):
    batch = causal(model, variant)
    batch["labels"][:, variant::2] = IGNORED
    return batch


def translated(model, variant):
    return {**causal(model, variant), "labels": targets(variant)}


def with_placeholders(model, variant, token, counts):
    """Prompts with `counts[sample]` placeholders in a row, whose position differs between the variants."""
    batch = causal(model, variant, max(counts) + LENGTH)
    for sample, (start, count) in enumerate(zip([(1, 2), (3, 1)][variant], counts, strict=True)):
        batch["input_ids"][sample, start : start + count] = token
        batch["labels"][sample, : start + count] = IGNORED
    return batch
