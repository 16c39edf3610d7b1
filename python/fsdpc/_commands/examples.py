"""Makes examples that fit into a sample, and counts what became of the documents that did not."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from .documents import Chat, Text
from .tokenizing import STORED, Tokenizing, Tokens


class Examples:
    """An example has at most `length` tokens, something to learn, and each of its answers whole, after its prompt."""

    def __init__(self, tokenizing: Tokenizing, length: int) -> None:
        self._tokenizing, self._length = tokenizing, length
        self.read = 0
        # The documents that were too long, by what became of them.
        self.split = self.shortened = self.left_out = 0
        self.without_lesson = 0
        # The tokens of the longest that was shortened or left out.
        self.longest = 0
        self._rest, self._is_split = np.empty(0, STORED), False

    def of(self, documents: Iterable[Text | Chat]) -> Iterator[Tokens]:
        for document in documents:
            if isinstance(document, Chat) and document.as_text and not self._tokenizing.tokenizer.chat_template:
                document = document.as_text
            self.read += isinstance(document, Chat) or document.starts
            if isinstance(document, Chat):
                examples = self._of_chat(document)
            else:
                examples = self._of_completion(document) if document.prompt else self._of_text(document)
            for tokens in examples:
                # An example's first token is never predicted.
                if (tokens[1:] >= 0).any():
                    yield tokens
                elif not self._is_split or isinstance(document, Chat) or document.prompt:
                    self.without_lesson += 1

    def report(self) -> list[str]:
        """Sentences for the user."""
        outcomes = {
            "text(s) split into pieces": self.split,
            "chat(s) shortened to the turns that fit": self.shortened,
            "left out": self.left_out,
        }
        line = f"{sum(outcomes.values())} of {self.read} example(s) are longer than {self._length} tokens"
        if any(outcomes.values()):
            line += ": " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if count)
        if self.longest:
            line += f". --length {self.longest} would keep every answer"
        empty = f"{self.without_lesson} example(s) have nothing to learn, and are left out"
        return [line, empty] if self.without_lesson else [line]

    def _of_text(self, part: Text) -> list[Tokens]:
        """A text has no prompt to be parted from, so a long one is cut into consecutive pieces."""
        tokens = np.concatenate([self._rest, self._tokenizing.of_text(part)])
        pieces = np.split(tokens, range(self._length, len(tokens), self._length))
        self._is_split = len(pieces) > 1 or (self._is_split and not part.starts)
        self.split += self._is_split and part.ends
        self._rest = tokens[:0] if part.ends else pieces.pop()
        return pieces

    def _of_completion(self, text: Text) -> list[Tokens]:
        tokens = self._tokenizing.of_text(text)
        if len(tokens) <= self._length:
            return [tokens]
        self.left_out, self.longest = self.left_out + 1, max(self.longest, len(tokens))
        return []

    def _of_chat(self, chat: Chat) -> list[Tokens]:
        """A shortened chat is rendered anew, since a template may treat the last turns differently."""
        if not chat.answers:
            return [np.empty(0, STORED)]
        up_to = functools.cache(lambda count: self._tokenizing.of_chat(chat.first(count)))
        if len(whole := up_to(len(chat.answers))) <= self._length:
            return [whole]
        self.longest = max(self.longest, len(whole))
        fitting = bisect.bisect_right(range(1, len(chat.answers)), self._length, key=lambda count: len(up_to(count)))
        self.shortened += fitting > 0
        self.left_out += fitting == 0
        return [up_to(fitting)] if fitting else []
