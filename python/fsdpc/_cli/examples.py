"""Makes examples that fit into a sample, and counts what became of the documents that did not."""

from __future__ import annotations

import bisect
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
        # The chats that the template makes several examples of.
        self.divided = 0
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
        notes = {
            "example(s) have nothing to learn, and are left out": self.without_lesson,
            "chat(s) make several examples, because the template rewrites earlier turns": self.divided,
        }
        return [line, *(f"{count} {note}" for note, count in notes.items() if count)]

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
        if not chat.answers:
            return [np.empty(0, STORED)]
        made = list(self._of_answers(chat.only(chat.answers)))
        kept = [tokens for tokens in made if len(tokens) <= self._length]
        if len(kept) < len(made):
            self.longest = max(self.longest, *map(len, made))
            self.shortened += bool(kept)
            self.left_out += not kept
        self.divided += len(kept) > 1
        return kept

    def _of_answers(self, chat: Chat) -> Iterator[Tokens]:
        """The chat's examples. One that is too long is followed by those of its first answers that fit.

        A shortened chat is rendered anew, since a template may treat the last turns differently.
        """
        tokens, apart = self._tokenizing.of_chat(chat)
        for index in apart:
            yield from self._of_answers(chat.only([index]))
        yield tokens
        if len(tokens) > self._length:
            shared = [index for index in chat.answers if index not in apart]

            def length_of(count: int) -> int:
                return len(self._tokenizing.of_chat(chat.only(shared[:count]))[0])

            if fitting := bisect.bisect_right(range(1, len(shared)), self._length, key=length_of):
                yield from self._of_answers(chat.only(shared[:fitting]))
