"""Finds out, by running a model's code, whether examples may share a sample, and which labels it expects."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import Error
from .stand_in import keep_first_logits, skip_repeated_layers, stand_in

_SHORT_LENGTH = 12
# It is odd, so that the second example lines up with no block or chunk of the model's.
_FIRST_EXAMPLE_TOKENS = 3
_COMPARED_LOGITS = 64
# A share of the logits' spread over the tokens. Parts of a model compute in float32, whatever its dtype.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class BatchForm:
    # Why each example gets a sample of its own. It is None where they are packed.
    why_padded: str | None = None
    # The model scores each position against the label at that position, and not against the next.
    needs_shifted_labels: bool = False
    # Even padding after an example changes its logits, as when a rotary table is chosen by the sample's length.
    is_changed_by_padding: bool = False

    @property
    def packs(self) -> bool:
        return self.why_padded is None


def packed_loss(model: Any, batch: Mapping[str, Tensor]) -> Any:
    return _run_packed(model, batch).loss


def _run_packed(model: Any, batch: Mapping[str, Tensor]) -> Any:
    """Transformers tells examples apart by their positions, but only without a cache and without an attention mask."""
    return model(**batch, use_cache=False)


def find_batch_form(config: Any, length: int) -> BatchForm:
    """Examples are packed only if that is seen to leave their logits as they are alone, at this length."""
    needs_shifted_labels = False
    # Some models fix the dtype of a part, and so fail in float64.
    for dtype in (torch.float64, torch.float32):
        try:
            with warnings.catch_warnings(action="ignore"), stand_in(config, dtype) as model:
                needs_shifted_labels = _needs_shifted_labels(model, min(length, _SHORT_LENGTH))
                return replace(_try_model(model, length), needs_shifted_labels=needs_shifted_labels)
        except Error:
            raise
        except Exception as error:
            why_padded = _failure(error)
    return BatchForm(why_padded, needs_shifted_labels)


def _failure(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return f"a trial of the model on packed examples failed ({reason})"


def _try_model(model: Any, length: int) -> BatchForm:
    short, why_padded = min(length, _SHORT_LENGTH), "the model lets the examples of a sample affect each other"
    keep_first_logits(model, _COMPARED_LOGITS)
    try:
        if _keeps_examples_apart(model, short):
            # Windows and chunks of attention show only at the real length, where one layer of each kind has to do.
            skip_repeated_layers(model)
            if _keeps_examples_apart(model, length):
                return BatchForm()
    except Exception as error:
        why_padded = _failure(error)
    if _sees_later_tokens(model, short):
        raise Error(
            f"this {model.config.model_type} model sees later tokens, and so the padding and the very tokens that it "
            "is to predict. It is not a causal language model; train it with fsdpc.Trainer"
        )
    skip_repeated_layers(model)
    return BatchForm(why_padded, is_changed_by_padding=_is_changed_by_padding(model, length))


def _random_tokens(model: Any, length: int) -> Tensor:
    return torch.randint(model.get_input_embeddings().weight.shape[0], (1, length))


def _needs_shifted_labels(model: Any, length: int) -> bool:
    tokens = _random_tokens(model, length)
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    return bool(torch.isclose(output.loss.double(), functional.cross_entropy(output.logits[0].double(), tokens[0])))


def _logits(model: Any, **batch: Tensor) -> Tensor:
    logits: Tensor = _run_packed(model, batch).logits
    return logits[0, :, :_COMPARED_LOGITS].clone()


def _difference(logits: Tensor, alone: Tensor) -> float:
    return float((logits - alone).abs().max() / alone.std(dim=0).mean())


def _keeps_examples_apart(model: Any, length: int) -> bool:
    tokens = _random_tokens(model, length)
    examples = tokens.tensor_split([min(_FIRST_EXAMPLE_TOKENS, length - 1)], dim=1)
    positions = torch.cat([torch.arange(example.shape[1]) for example in examples])
    alone = torch.cat([_logits(model, input_ids=example) for example in examples])
    return _difference(_logits(model, input_ids=tokens, position_ids=positions[None]), alone) < _TOLERANCE


def _sees_later_tokens(model: Any, length: int) -> bool:
    tokens, half = _random_tokens(model, length), max(length // 2, 2)
    others = torch.cat([tokens[:, :half], _random_tokens(model, length - half)], dim=1)
    first, second = (_logits(model, input_ids=each)[:half] for each in (tokens, others))
    return _difference(first, second) > 10 * _TOLERANCE


def _is_changed_by_padding(model: Any, length: int) -> bool:
    """It leads to a refusal, so the difference must be well clear of rounding."""
    tokens = _random_tokens(model, length)
    alone = _logits(model, input_ids=tokens[:, :_SHORT_LENGTH])
    return _difference(_logits(model, input_ids=tokens)[:_SHORT_LENGTH], alone) > 10 * _TOLERANCE
