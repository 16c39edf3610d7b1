"""Finds the assistant's turns in a rendered chat, whatever the template.

A turn starts where the generation prompt ends, and ends where the chat would if the turn were its last. Templates
rewrite earlier turns as a chat grows, so offsets in one rendering mean nothing in another. Each message therefore
gets an anchor, a word that is taken out again after rendering, and renderings are compared from the last anchor on.

An answer is learned after the very prompt that the model would get for it, and with all that the data gives it. If the
whole chat shows an earlier answer otherwise, that answer is set apart, for an example that ends with it.
"""

from __future__ import annotations

import bisect
import contextlib
import datetime
import re
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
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
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class _UnclearTurnError(Error):
    """The template does not show where a turn starts and ends."""


@dataclass(frozen=True)
class RenderedChat:
    """It ends with its last answer. `quoted` has the offsets of special tokens that a message holds as mere text."""

    text: str
    answers: list[Span]
    quoted: set[int]
    # The indices of the answers that it cannot teach.
    apart: list[int]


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
            if style.drops_tools:
                raise _left_out(chat, "its tools", "Describe them in a message, add --ignore-key tools")
            messages = [
                _quoted(each, style.turn_tokens if each["role"] == "assistant" else style.control_tokens)
                for each in (map(with_text_arguments, chat.messages) if style.needs_text_arguments else chat.messages)
            ]
            tools = _quoted(chat.tools, style.control_tokens)
            turns = _Turns(lambda some, invites: style.render(some, tools, invites), style, chat)
            text, found = turns.find(messages)
        answers, apart = list(found.values()), [index for index in chat.answers if index not in found]
        # A model that never sees a turn end does not learn to stop.
        if not style.final_token(text):
            text += self._tokenizer.eos_token or ""
            answers[-1] = answers[-1][0], len(text)
        quotes = [match.start() for match in re.finditer(_QUOTE, text)]

        def unquoted(offset: int) -> int:
            return offset - len(_QUOTE) * bisect.bisect_left(quotes, offset)

        spans = [(unquoted(start), unquoted(end)) for start, end in answers]
        return RenderedChat(text.replace(_QUOTE, ""), spans, {unquoted(offset) - 1 for offset in quotes}, apart)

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


def _left_out(chat: Chat, what: str, remedy: str) -> Error:
    return Error(
        f"{chat.place}: the model's chat template leaves out {what}. {remedy}, or choose a model whose template has "
        "a place for it"
    )


def _lost_key(chat: Chat, key: str, number: int) -> Error:
    remedies = {
        "content": "Remove it, give it a message of its own",
        "function_call": "Give it as 'tool_calls', move it into the 'content'",
    }
    remedy = remedies.get(key, f"Move it into the 'content', add --ignore-key {key}")
    return _left_out(chat, f"the {key!r} of message {number}", remedy)


def _holds_words(text: str, parts: Iterable[str]) -> bool:
    """Whether the text has the words of the parts, in order. Templates change the spaces and quotes around them."""
    offset = 0
    for word in re.findall(r"\w+", " ".join(parts)):
        if (offset := text.find(word, offset)) < 0:
            return False
        offset += len(word)
    return True


def _missing(message: Message, text: str) -> str | None:
    """The key of a part of the message that the text lacks."""
    if any(call["function"]["name"] not in text for call in message.get("tool_calls", ())):
        return "tool_calls"
    if isinstance(call := message.get("function_call"), dict) and str(call.get("name")) not in text:
        return "function_call"
    if not _holds_words(text, [message["content"]]):
        return "content"
    content = message["content"].strip()
    for key in _REASONING_KEYS:
        reasoning = message[key].strip() if isinstance(message.get(key), str) else ""
        # Some data has the reasoning both under a key and as a part of the content.
        is_in_content = reasoning in content and reasoning != content
        if not is_in_content and not _holds_words(text, [reasoning, content]):
            return key
    return None


class _Turns:
    """The search in one chat. `render` takes messages, and whether to add the generation prompt."""

    def __init__(self, render: Callable[[list[Message], bool], str], style: ChatStyle, chat: Chat) -> None:
        self._render, self._style, self._chat = render, style, chat
        self._messages: list[Message] = []

    def find(self, messages: list[Message]) -> tuple[str, dict[int, Span]]:
        """The text up to the end of the last answer, and the span of each answer that it can teach, by index."""
        *earlier, last = self._chat.answers
        whole, prompt = self._anchor(messages), self._rendering(last, invites=True)
        self._check_prompt(messages[:last], prompt)
        whole = self._with_prompt(last, prompt, whole)
        spans: dict[int, Span] = {}
        for index in earlier:
            own_prompt = _Rendering(self._render(messages[:index], True), {})
            if whole.text.startswith(own_prompt.text.removesuffix(self._style.priming)):
                with contextlib.suppress(_UnclearTurnError):
                    span = self._span(index, own_prompt, whole)
                    if not self._lost_part(messages[: index + 1], whole.text, span):
                        spans[index] = span
        text, span = whole.text, self._span(last, prompt, whole)
        if key := self._lost_part(messages, text, span):
            text, span = self._as_generated(messages, prompt.text, key)
        return text[: span[1]], spans | {last: span}

    def _span(self, index: int, prompt: _Rendering, whole: _Rendering) -> Span:
        start = self._start(index, prompt, whole)
        end = self._end(index, prompt, whole, start)
        holds_another = any(start < offset < end for other, offset in whole.anchors.items() if other != index)
        if holds_another or not start <= whole.anchors.get(index, end) <= end:
            raise self._unclear(index)
        return start, end

    def _lost_part(self, messages: list[Message], text: str, span: Span) -> str | None:
        """The key of a part of the last message that its span lacks."""
        *before, answer = messages
        # The words of the content may occur in the calls as well.
        if "tool_calls" in answer and answer["content"].strip():
            longer = answer | {"content": answer["content"] + _QUOTE}
            if self._render([*before, longer], False) == self._render(messages, False):
                return "content"
        priming = self._style.priming if text.endswith(self._style.priming, 0, span[0]) else ""
        return _missing(answer, priming + text[span[0] : span[1]])

    def _as_generated(self, messages: list[Message], prompt: str, lost_key: str) -> tuple[str, Span]:
        """Some templates cut the reasoning out of even the last answer. The content then follows its prompt uncut."""
        style, answer = self._style, messages[-1]
        is_plain = not _missing(answer, answer["content"]) and "tool_calls" not in answer
        if not is_plain or not style.invitation or not prompt.endswith(style.invitation + style.priming):
            raise _lost_key(self._chat, lost_key, len(messages))
        content, opening = answer["content"], style.priming.strip()
        if opening and content.lstrip().startswith(opening):
            content = content.lstrip().removeprefix(opening).lstrip()
        elif opening and content.lstrip().startswith(opening.split()[0]):
            # The generation prompt closes the block that this answer fills.
            prompt = prompt.removesuffix(style.priming)
        text = prompt + content + style.closing
        return text, (len(prompt), len(text))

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

    def _check_prompt(self, messages: list[Message], prompt: _Rendering) -> None:
        """Refuses a prompt that lacks one of its messages or tool calls."""
        for index, message in enumerate(messages):
            is_anchored = _ANCHOR in self._messages[index]["content"]
            if message["role"] != "assistant" and is_anchored and index not in prompt.anchors:
                remedy = "Move that into the content of a message of the user or the assistant"
                raise _left_out(self._chat, f"message {index + 1}, of the role {message['role']!r}", remedy)
            if (key := _missing(message | {"content": ""}, prompt.text)) in ("tool_calls", "function_call"):
                raise _lost_key(self._chat, key, index + 1)

    def _with_prompt(self, last: int, prompt: _Rendering, whole: _Rendering) -> _Rendering:
        """Puts the last answer after its own prompt. Some templates write the system message only into that."""
        if whole.text.startswith(prompt.text.removesuffix(self._style.priming)):
            return whole
        before = prompt.text.removesuffix(self._style.priming)
        start = self._end_of_prompt(last, replace(prompt, text=before), whole)
        own = {last: whole.anchors[last] - start + len(before)} if last in whole.anchors else {}
        return _Rendering(before + whole.text[start:], prompt.anchors | own)

    def _end_of_prompt(self, index: int, prompt: _Rendering, chat: _Rendering) -> int:
        """The offset in `chat` that matches the end of `prompt`, which has no priming."""
        anchor = max(prompt.anchors.keys() & chat.anchors.keys(), default=-1)
        rest, offset = prompt.text[prompt.anchors.get(anchor, 0) :], chat.anchors.get(anchor, 0)
        if chat.text.startswith(rest, offset):
            return offset + len(rest)
        invitation = self._style.invitation
        is_unique = self._style.turn_tokens.search(invitation) and rest.count(invitation) == 1
        if not rest.endswith(invitation) or not is_unique or chat.text.find(invitation, offset) < 0:
            raise self._unclear(index)
        # The turn before is closed differently when it is the last. No message can hold this header.
        return chat.text.index(invitation, offset) + len(invitation)

    def _start(self, index: int, prompt: _Rendering, chat: _Rendering) -> int:
        """The offset in `chat` at which the model would begin to generate message `index`."""
        style = self._style
        bare = prompt.text.removesuffix(style.priming)
        start = self._end_of_prompt(index, replace(prompt, text=bare), chat)
        if bare != prompt.text and chat.text.startswith(style.priming, start):
            return start + len(style.priming)
        # Without a generation prompt, only a fixed header shows where the answer starts.
        if not (style.invitation or style.priming or chat.text.startswith(style.header, start)):
            raise self._unclear(index)
        # After a tool's result, some templates add no generation prompt, and yet write the header.
        for header in ("" if bare.endswith(style.invitation) else style.invitation, style.header):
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
        return _UnclearTurnError(
            f"{self._chat.place}: the model's chat template does not show where message {index + 1} starts and ends, "
            "so it cannot be learned alone. Write the chat out as the strings 'prompt' and 'completion', and add "
            "--special-tokens parse"
        )
