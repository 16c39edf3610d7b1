"""Turns texts and chats into tokens. A token that is read but not learned is stored as its complement."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import Error
from .chat_template import ChatTemplate, Span
from .documents import Chat, Text

STORED = np.dtype("<i4")

Tokens = NDArray[np.int32]


class Tokenizing:
    """Each document is tokenized whole, since some tokenizers mark the start of whatever they are given.

    `stop_ids` are the tokens that end generation, and `now` is the time for chat templates that write the date.
    """

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: Collection[int], now: datetime.datetime) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._opening = [~first] if tokenizer("a")["input_ids"][:1] == [first] else []
        self._closing = [] if last is None else [last]
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        stop_tokens = [self._added[number] for number in (*self._closing, *stop_ids) if number in self._added]
        self._template = ChatTemplate(tokenizer, stop_tokens, now)

    def of_text(self, part: Text) -> Tokens:
        tokens = self._encode_text(part.prompt, part.text) if part.starts else self._encode_inner(part.text)
        return self._checked(self._opening * part.starts + tokens + self._closing * part.ends if tokens else [])

    def of_chat(self, chat: Chat) -> Tokens:
        """The chat must end with an answer."""
        if not self.tokenizer.chat_template:
            raise Error(
                f"{chat.place} is a chat, but the model's tokenizer has no chat template. "
                "Choose a model that has one, or give a 'prompt' and a 'completion' in plain text"
            )
        rendered, tokens = self._template.render(chat), []
        for token, (start, end) in self.with_spans(rendered.text, reads_special_tokens=True):
            pieces, content = [token], self._added.get(token, "").strip()
            # The span of a special token may take in the white space around it.
            if content and (offset := rendered.text.find(content, start, end)) >= 0:
                pieces = self._encode_inner(rendered.text[start:end]) if offset in rendered.quoted else pieces
                start, end = offset, offset + len(content)
            is_learned = any(first < end and (start < last or end == last) for first, last in rendered.answers)
            tokens += pieces if is_learned else [~piece for piece in pieces]
        return self._checked(tokens)

    def with_spans(self, text: str, reads_special_tokens: bool = False) -> list[tuple[int, Span]]:
        """Each token, with its range of characters."""
        if not self.tokenizer.is_fast:
            raise Error("prompts, chats and long texts need a fast tokenizer, as from a tokenizer.json")
        encoded = self._call(text, split_special_tokens=not reads_special_tokens, return_offsets_mapping=True)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def _call(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def _encode_text(self, prompt: str, text: str) -> list[int]:
        """A token is learned if it ends after the prompt. What looks like a special token stays text."""
        if not prompt:
            return list(self._call(text, split_special_tokens=True)["input_ids"])
        return [token if end > len(prompt) else ~token for token, (_, end) in self.with_spans(prompt + text)]

    def _encode_inner(self, text: str) -> list[int]:
        """Text that continues a document is tokenized after a line's end, whose own tokens are then dropped."""
        return [token for token in self._encode_text("\n", text) if token >= 0]

    def _checked(self, tokens: Sequence[int]) -> Tokens:
        stored = np.array(tokens, STORED)
        if (largest := np.maximum(stored, ~stored).max(initial=0)) >= self._vocabulary:
            raise Error(f"the tokenizer gives the token {largest}, but the model has only {self._vocabulary}")
        return stored
