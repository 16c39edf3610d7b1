"""Finds the assistant's turns in a rendered chat, whatever the template.

A turn starts where the generation prompt ends, and ends where the chat would if the turn were its last. Templates
rewrite earlier turns as a chat grows, so offsets in one rendering mean nothing in another. Each message therefore
gets an anchor, a word that is taken out again after rendering, and renderings are compared from the last anchor on.
"""

from __future__ import annotations

import bisect
import datetime
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ..errors import Error
from .chat_style import ChatStyle, with_text_arguments
from .documents import Chat, Message
from .explaining import explaining

Span = tuple[int, int]

# Both are random, so that no data holds them. Neither reaches the tokenizer.
_ANCHOR, _QUOTE = (f"x{uuid.uuid4().hex}" for _ in range(2))
_ANY_ANCHOR = re.compile(rf"{_ANCHOR}(\d+)x")
# Templates trim a message, or test how it starts and ends. An anchor goes to the first of these that changes nothing.
_ANCHOR_PLACES: tuple[Callable[[str], int], ...] = (
    lambda text: len(text.rstrip()),
    lambda text: (len(text) - len(text.lstrip()) + len(text.rstrip()) + 1) // 2,
    lambda text: len(text) - len(text.lstrip()),
)


@dataclass(frozen=True)
class RenderedChat:
    """It ends with its last answer. `quoted` has the offsets of special tokens that a message holds as mere text."""

    text: str
    answers: list[Span]
    quoted: set[int]


@dataclass(frozen=True)
class _Rendering:
    text: str
    # The index of a message -> the offset of its anchor.
    anchors: dict[int, int]

    @staticmethod
    def of(anchored: str) -> _Rendering:
        pieces = _ANY_ANCHOR.split(anchored)
        anchors, offset = {}, 0
        for text, index in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(text)
            anchors[int(index)] = offset
        return _Rendering("".join(pieces[::2]), anchors)


class ChatTemplate:
    """`stop_tokens` are those that end generation. `now` is the time for templates that write the date."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[str], now: datetime.datetime) -> None:
        self._tokenizer, self._stop_tokens, self._now = tokenizer, stop_tokens, now
        self._styles: dict[tuple[bool, bool], ChatStyle] = {}

    def render(self, chat: Chat) -> RenderedChat:
        """The chat must end with an answer."""
        with explaining(f"{chat.place} does not suit the model's chat template"):
            style = self._style_for(chat)
            messages = [
                _quoted(each, style.turn_tokens if each["role"] == "assistant" else style.control_tokens)
                for each in (map(with_text_arguments, chat.messages) if style.needs_text_arguments else chat.messages)
            ]
            tools = _quoted(chat.tools, style.control_tokens)
            turns = _Turns(lambda some, invites: style.render(some, tools, invites), style, chat)
            text, answers = turns.find(messages)
        # A model that never sees a turn end does not learn to stop.
        if not style.final_token(text):
            text += self._tokenizer.eos_token or ""
            answers[-1] = answers[-1][0], len(text)
        quotes = [match.start() for match in re.finditer(_QUOTE, text)]

        def unquoted(offset: int) -> int:
            return offset - len(_QUOTE) * bisect.bisect_left(quotes, offset)

        spans = [(unquoted(start), unquoted(end)) for start, end in answers]
        return RenderedChat(text.replace(_QUOTE, ""), spans, {unquoted(offset) - 1 for offset in quotes})

    def _style_for(self, chat: Chat) -> ChatStyle:
        """A template may insist on a system message, and a tokenizer may have another template for tools."""
        key = chat.messages[0]["role"] == "system", chat.tools is not None
        if key not in self._styles:
            self._styles[key] = ChatStyle(self._tokenizer, self._stop_tokens, key[0], chat.tools, self._now)
        return self._styles[key]


def _quoted(value: Any, tokens: re.Pattern[str]) -> Any:
    """Breaks each of the tokens after its first character, so that it cannot pass for the template's own."""
    if isinstance(value, str):
        return tokens.sub(lambda match: match[0][0] + _QUOTE + match[0][1:], value)
    if isinstance(value, dict):
        return {_quoted(key, tokens): _quoted(each, tokens) for key, each in value.items()}
    return [_quoted(each, tokens) for each in value] if isinstance(value, list) else value


class _Turns:
    """The search in one chat. `render` takes messages, and whether to add the generation prompt."""

    def __init__(self, render: Callable[[list[Message], bool], str], style: ChatStyle, chat: Chat) -> None:
        self._render, self._style, self._chat = render, style, chat
        self._messages: list[Message] = []

    def find(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The text up to the end of the last answer, and the span of each answer."""
        whole = self._with_whole_prompt(self._anchor(messages))
        spans: list[Span] = []
        for index in self._chat.answers:
            prompt = self._rendering(index, invites=True)
            start = self._start(index, prompt, whole)
            end = self._end(index, prompt, whole, start)
            holds_another = any(start < offset < end for other, offset in whole.anchors.items() if other != index)
            if holds_another or not (spans[-1][1] if spans else 0) <= start <= whole.anchors.get(index, end) <= end:
                raise self._unclear(index)
            for call in messages[index].get("tool_calls", ()):
                if call["function"]["name"] not in whole.text[start:end]:
                    raise self._left_out(f"the tool calls of message {index + 1}")
            spans.append((start, end))
        return whole.text[: spans[-1][1]], spans

    def _rendering(self, count: int, invites: bool = False) -> _Rendering:
        return _Rendering.of(self._render(self._messages[:count], invites))

    def _anchor(self, messages: list[Message]) -> _Rendering:
        """Gives an anchor to each message where that changes nothing else, and returns the whole chat."""
        plain = self._render(messages, False)

        def anchored(index: int, place: Callable[[str], int]) -> Message:
            content = messages[index]["content"]
            if not content.strip() or "tool_calls" in messages[index]:
                return messages[index]
            offset = place(content)
            return messages[index] | {"content": f"{content[:offset]}{_ANCHOR}{index}x{content[offset:]}"}

        self._messages = [anchored(index, _ANCHOR_PLACES[0]) for index in range(len(messages))]
        if (whole := self._rendering(len(messages))).text == plain:
            return whole
        self._messages = list(messages)
        for index in range(len(messages)):
            for place in _ANCHOR_PLACES:
                self._messages[index] = anchored(index, place)
                if self._rendering(len(messages)).text == plain:
                    break
            else:
                self._messages[index] = messages[index]
        return self._rendering(len(messages))

    def _with_whole_prompt(self, whole: _Rendering) -> _Rendering:
        """Some templates write the system message only while a question is last. The answer then follows that text."""
        last = len(self._messages) - 1
        asked = [
            index
            for index, message in enumerate(self._messages)
            if message["role"] != "assistant" and _ANCHOR in message["content"]
        ]
        if all(index in whole.anchors for index in asked):
            return whole
        prompt = self._rendering(last, invites=True)
        if lost := [index for index in asked if index not in prompt.anchors]:
            raise self._left_out(f"message {lost[0] + 1}, of the role {self._messages[lost[0]]['role']!r}")
        start = self._start(last, prompt, whole)
        own = {last: whole.anchors[last] - start + len(prompt.text)} if last in whole.anchors else {}
        return _Rendering(prompt.text + whole.text[start:], prompt.anchors | own)

    def _start(self, index: int, prompt: _Rendering, chat: _Rendering) -> int:
        """The offset in `chat` at which the model would begin to generate message `index`."""
        anchor = max(prompt.anchors.keys() & chat.anchors.keys(), default=-1)
        rest, offset = prompt.text[prompt.anchors.get(anchor, 0) :], chat.anchors.get(anchor, 0)
        style = self._style
        if style.priming and rest.endswith(style.priming) and chat.text.startswith(rest, offset):
            return offset + len(rest)
        rest = rest.removesuffix(style.priming)
        is_invited = rest.endswith(style.invitation)
        is_unique = style.turn_tokens.search(style.invitation) and rest.count(style.invitation) == 1
        if chat.text.startswith(rest, offset):
            start = offset + len(rest)
        elif is_invited and is_unique and chat.text.find(style.invitation, offset) >= 0:
            # The turn before is closed differently when it is the last. No message can hold this header.
            start = chat.text.index(style.invitation, offset) + len(style.invitation)
        else:
            raise self._unclear(index)
        # After a tool's result, some templates add no generation prompt, and yet write the header.
        for header in ("" if is_invited else style.invitation, style.header):
            start += len(header) if chat.text.startswith(header, start) else 0
        return start

    def _end(self, index: int, prompt: _Rendering, whole: _Rendering, start: int) -> int:
        """The offset in `whole` after the end-of-turn token of message `index`."""
        style, alone = self._style, self._rendering(index + 1)
        if index in alone.anchors and index in whole.anchors:
            rest, offset = alone.text[alone.anchors[index] :], whole.anchors[index]
        else:
            rest, offset = alone.text[self._start(index, prompt, alone) :], start
        rest = rest.removesuffix(style.trailer)
        if style.final_token(rest.rstrip()):
            rest = rest.rstrip()
        elif style.final_token(style.closing) and style.closing in rest:
            rest = rest[: rest.rindex(style.closing) + len(style.closing)]
        if whole.text.startswith(rest, offset):
            end = offset + len(rest)
        else:
            # The template has rewritten the turn, which is then known by what closes it.
            closer = style.final_token(rest) or style.closing
            limit = min((each for other, each in whole.anchors.items() if other > index), default=len(whole.text))
            if not closer.strip() or not 0 < rest.count(closer) == whole.text.count(closer, offset, limit):
                raise self._unclear(index)
            end = whole.text.rindex(closer, offset, limit) + len(closer)
        # Without a closing token of its own, a turn ends with the token that follows, if that one ends turns.
        if not style.final_token(whole.text[start:end]):
            ender = style.enders.search(whole.text, end)
            end = ender.end() if ender and not whole.text[end : ender.start()].strip() else end
        return end

    def _unclear(self, index: int) -> Error:
        return Error(
            f"{self._chat.place}: the model's chat template does not show where message {index + 1} starts and ends, "
            "so it cannot be learned alone. Give the chat as a 'prompt' and a 'completion' in plain text"
        )

    def _left_out(self, what: str) -> Error:
        return Error(
            f"{self._chat.place}: the model's chat template leaves out {what}. Move that into the content of a "
            "message of the user or the assistant, or choose a model whose template has a place for it"
        )
