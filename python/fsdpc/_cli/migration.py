"""Recognises the model and the data of a run that was stored in version 1.

Such a run knows its data only by a digest of its samples, which were cut from one stream of all documents. So that
digest is computed here as it was then. Nothing trains on these samples.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .documents import Record, Text
from .pretrained import weights_files
from .tokenizing import STORED, Tokenizing, Tokens


def version_1_fingerprint(folder: Path) -> str:
    """A digest of 64 blocks from all over each weights file."""
    digest = hashlib.sha256()
    for path in weights_files(folder):
        with path.open("rb") as file:
            for block in range(64):
                file.seek(path.stat().st_size * block // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()


def version_1_samples(
    records: Iterable[Record | Text], field: str | None, tokenizing: Tokenizing, length: int
) -> tuple[str, int] | None:
    """Their digest and their number, or None for data that version 1 could not read."""
    digest, count, rest = hashlib.sha256(), 0, np.empty(0, STORED)
    parts = (_tokens_of(record, field, tokenizing) for record in records)
    for part in itertools.chain(parts, [np.full(length - 1, ~0, STORED)]):
        if part is None:
            return None
        stream = np.concatenate([rest, part])
        whole, rest = np.split(stream, [len(stream) // length * length])
        samples = whole.reshape(-1, length)
        samples = samples[(samples[:, 1:] >= 0).any(axis=1)]
        digest.update(samples.tobytes())
        count += len(samples)
    return digest.hexdigest(), count


def _tokens_of(record: Record | Text, field: str | None, tokenizing: Tokenizing) -> Tokens | None:
    if isinstance(record, Text):
        return tokenizing.of_text(record)
    values = record.values
    try:
        if field is not None or "text" in values:
            return tokenizing.of_text(Text(values[field or "text"]))
        if "completion" in values:
            return tokenizing.of_text(Text(values["completion"], prompt=values["prompt"]))
        return _tokens_of_chat(values["messages"], values.get("tools"), tokenizing)
    except Exception:
        return None


def _tokens_of_chat(messages: list[Any], tools: Any, tokenizing: Tokenizing) -> Tokens:
    tokenizer = tokenizing.tokenizer

    def render(count: int, invites: bool = False) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": invites}
        return str(tokenizer.apply_chat_template(messages[:count], **options))

    answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    whole = render(answers[-1] + 1)
    turns = [(render(index, invites=True), render(index + 1)) for index in answers]
    is_stable = all(whole.startswith(after) and after.startswith(before) for before, after in turns)
    learned = [(len(before), len(after)) for before, after in turns] if is_stable else [(-1, len(whole))]
    tokens = [
        token if any(first < end <= last for first, last in learned) else ~token
        for token, (_, end) in tokenizing.with_spans(whole, reads_special_tokens=True)
    ]
    closing = tokenizer.eos_token_id
    return np.array(tokens if closing is None or closing in tokens[-2:] else [*tokens, closing], STORED)
