"""Says how an executable fills each batch key from a file of tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError
from .elements import Element, Index, Sizes, batch_sources, name_of
from .graph import BackwardStart, Call, Graph, Origin
from .indices import IndexRange
from .lookahead import attends_ahead

_LABEL_ROLES = {"unshifted": "tokens", "shifted": "next_tokens"}
# By how far a label lies after the last token that its logits were computed from.
_LABELS_AT_DISTANCE = {0: "shifted", 1: "unshifted"}
# So many labels at each end of a loss's operand are followed.
_FOLLOWED = 6


def token_roles(
    batch: Mapping[str, Tensor],
    ranges: Mapping[str, IndexRange],
    labels: str | None,
    graph: Graph,
    buffers: Mapping[str, Tensor],
) -> dict[str, str]:
    """Key -> role. A key without a role makes the program refuse token files."""
    if labels is not None and labels not in _LABEL_ROLES:
        raise CaptureError(f"labels must be 'shifted' or 'unshifted', not {labels!r}")
    integers = [k for k, t in batch.items() if t.dim() == 2 and t.dtype in (torch.int64, torch.int32)]
    embedded = [key for key in integers if key in ranges and not ranges[key].is_label]
    if len(embedded) != 1:
        return {}
    shape = batch[embedded[0]].shape
    roles = {embedded[0]: "tokens"}
    if "attention_mask" in batch and batch["attention_mask"].shape == shape:
        roles["attention_mask"] = "ones"
    others = [key for key in integers if key not in roles and batch[key].shape == shape]
    if len(others) != 1:
        return roles
    sizes = Sizes(graph, {key: tensor.shape for key, tensor in batch.items()})
    derived, origin = _derive_labels(graph, sizes, buffers, embedded[0], others[0]) or (labels, None)
    if labels is not None and labels != derived:
        finding = "shifts them itself" if derived == "unshifted" else "does not shift them"
        raise CaptureError(
            f"{origin}: labels={labels!r} would not train on the next token, because this loss takes '{others[0]}' "
            f"and {finding}; leave labels= out, or pass {derived!r}"
        )
    return roles if derived is None else {**roles, others[0]: _LABEL_ROLES[derived]}


def _derive_labels(
    graph: Graph, sizes: Sizes, buffers: Mapping[str, Tensor], tokens: str, labels: str
) -> tuple[str, Origin] | None:
    """The `labels=` with which the loss predicts the next token, and the place in the loss that shows it."""
    calls = [node for node in graph.nodes if isinstance(node, Call)]
    backward = itertools.dropwhile(lambda node: not isinstance(node, BackwardStart), graph.nodes)
    # Labels that backward does not read are those of a metric, or of a model's own loss that is not used.
    trained_on = {operand for node in backward if isinstance(node, Call) for operand in node.operands()}
    pairs = {call: [pair for pair in _label_and_logit(call, sizes) if pair[0][0] in trained_on] for call in calls}
    sources = batch_sources(graph, sizes, (element for each in pairs.values() for pair in each for element in pair))
    distances: dict[int, Origin] = {}
    length = sizes.shape(graph.inputs[tokens])[1]
    for call, elements in pairs.items():
        found = set()
        for label, logit in elements:
            if any(key == labels for key, _ in sources[logit]):
                # A decoder that reads the labels needs pairs of sequences, which a token file does not have.
                return None
            for sample, position in (index for key, index in sources[label] if key == labels):
                seen = [index[1] for key, index in sources[logit] if key == tokens and index[0] == sample]
                found.update([position - max(seen)] if seen else [])
        # A roll wraps the first label around to the last place, where the loss masks it.
        found.discard(1 - length)
        if len(found) > 1:
            return None
        distances.update(dict.fromkeys(found, call.origin))
    # Further heads may predict later tokens.
    nearest = min(distances, default=None)
    # A masked language model sees the next token, so that cannot be its label.
    if nearest not in _LABELS_AT_DISTANCE or (nearest == 0 and attends_ahead(graph, sizes, buffers, length)):
        return None
    return _LABELS_AT_DISTANCE[nearest], distances[nearest]


def _label_and_logit(call: Call, sizes: Sizes) -> Iterator[tuple[Element, Element]]:
    """If the call picks a class's score by a label: some labels, each with the first score that it picks among."""
    name = name_of(call)
    arguments: list[Any] = call.arguments
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, target = arguments[:2]
        for index in _ends_of(sizes.shape(target)):
            yield (target, index), (scores, (*index[:1], 0, *index[1:]))
    elif name == "gather" and arguments[0].type.dtype.is_floating_point:
        scores, axis, target = arguments[:3]
        for index in _ends_of(sizes.shape(target)):
            yield (target, index), (scores, tuple(0 if n == axis % len(index) else at for n, at in enumerate(index)))
    elif name == "index" and len(arguments[1]) == len(arguments[0].type.sizes) == 2 and all(arguments[1]):
        # As in `scores[torch.arange(n), labels]`.
        scores, (rows, target) = arguments
        if sizes.shape(rows) == sizes.shape(target) == sizes.shape(scores)[:1]:
            yield from (((target, index), (scores, (*index, 0))) for index in _ends_of(sizes.shape(target)))


def _ends_of(shape: Index) -> Iterator[Index]:
    """The first and the last few indices of a tensor."""
    numbers = range(math.prod(shape))
    for number in sorted({*numbers[:_FOLLOWED], *numbers[-_FOLLOWED:]}):
        yield tuple(number // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
