"""Turns texts and chats into tokens. A token that is read but not learned is stored as its complement."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import Error
from .chat_style import any_of
from .chat_template import ChatTemplate, Span
from .documents import Chat, Text

STORED = np.dtype("<i4")

Tokens = NDArray[np.int32]


def _unclear_token(place: str, text: str, start: int, end: int) -> Error:
    return Error(
        f"{place} has the special token {text[start:end]} in {text[max(start - 20, 0) : end + 20]!r}. Add "
        "--special-tokens parse if it stands for that token, or --special-tokens text to learn its characters"
    )


class Tokenizing:
    """Each document is tokenized whole, since some tokenizers mark the start of whatever they are given.

    `stop_ids` are the tokens that end generation, and `now` is the time for chat templates that write the date.
    `special_tokens` is the flag that says whether the special tokens in the data are parsed or stay text.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        stop_ids: Collection[int],
        now: datetime.datetime,
        special_tokens: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._opening = [~first] if tokenizer("a")["input_ids"][:1] == [first] else []
        self._closing = [] if last is None else [last]
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        stop_tokens = [self._added[number] for number in (*self._closing, *stop_ids) if number in self._added]
        self._template = ChatTemplate(tokenizer, stop_tokens, now)
        self._special_tokens, self._stop_tokens = special_tokens, tuple(stop_tokens)
        self._special = any_of(
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special and token.content.strip()
        )

    def of_text(self, part: Text) -> Tokens:
        whole, parses = part.prompt + part.text, self._special_tokens == "parse"
        if self._special_tokens is None and (found := self._special.search(whole)):
            raise _unclear_token("a text, prompt or completion", whole, *found.span())
        tokens = (
            self._encode_text(part.prompt, part.text, parses) if part.starts else self._encode_inner(part.text, parses)
        )
        # A text that is written out with its special tokens may bring its own first and last.
        opens = part.starts and not (parses and self._opening and whole.startswith(self.tokenizer.bos_token))
        closes = part.ends and not (parses and part.text.rstrip().endswith(self._stop_tokens))
        return self._checked(self._opening * opens + tokens + self._closing * closes if tokens else [])

    def of_chat(self, chat: Chat) -> tuple[Tokens, list[int]]:
        """Its tokens, and the indices of the answers that need an example of their own. It must end with an answer."""
        if not self.tokenizer.chat_template:
            raise Error(
                f"{chat.place} is a chat, but the model's tokenizer has no chat template. "
                "Choose a model that has one, or give a 'prompt' and a 'completion' in plain text"
            )
        rendered, tokens = self._template.render(chat), []
        for token, (start, end) in self.with_spans(rendered.text, reads_special_tokens=True):
            pieces, content, is_quoted = [token], self._added.get(token, "").strip(), False
            # The span of a special token may take in the white space around it.
            if content and (offset := rendered.text.find(content, start, end)) >= 0:
                is_quoted = offset in rendered.quoted and self._special_tokens != "parse"
                pieces = self._encode_inner(rendered.text[start:end]) if is_quoted else pieces
                start, end = offset, offset + len(content)
            is_learned = any(first < end and (start < last or end == last) for first, last in rendered.answers)
            if is_quoted and is_learned and self._special_tokens is None:
                raise _unclear_token(f"{chat.place}: an answer", rendered.text, start, end)
            tokens += pieces if is_learned else [~piece for piece in pieces]
        return self._checked(tokens), rendered.apart

    def with_spans(self, text: str, reads_special_tokens: bool = False) -> list[tuple[int, Span]]:
        """Each token, with its range of characters."""
        if not self.tokenizer.is_fast:
            raise Error("prompts, chats and long texts need a fast tokenizer, as from a tokenizer.json")
        encoded = self._call(text, split_special_tokens=not reads_special_tokens, return_offsets_mapping=True)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def _call(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def _encode_text(self, prompt: str, text: str, parses: bool) -> list[int]:
        """A token is learned if it ends after the prompt. Unless it `parses`, special tokens stay text."""
        if not prompt:
            return list(self._call(text, split_special_tokens=not parses)["input_ids"])
        whole = prompt + text

        def is_learned(token: int, start: int, end: int) -> bool:
            # The span of a special token may take in the white space after it.
            is_special = parses and self._special.fullmatch(self._added.get(token, ""))
            return (start + len(whole[start:end].rstrip()) if is_special else end) > len(prompt)

        return [token if is_learned(token, *span) else ~token for token, span in self.with_spans(whole, parses)]

    def _encode_inner(self, text: str, parses: bool = False) -> list[int]:
        """Text that continues a document is tokenized after a line's end, whose own tokens are then dropped."""
        return [token for token in self._encode_text("\n", text, parses) if token >= 0]

    def _checked(self, tokens: Sequence[int]) -> Tokens:
        stored = np.array(tokens, STORED)
        if (largest := np.maximum(stored, ~stored).max(initial=0)) >= self._vocabulary:
            raise Error(f"the tokenizer gives the token {largest}, but the model has only {self._vocabulary}")
        return stored
