"""Renders chats in a tokenizer's template, and learns from a made-up chat how it opens and closes a turn."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .documents import Message

_QUESTION, _ANSWER, _NEXT_QUESTION = "7100001", "7100002", "7100003"
_CALL_OF_THE_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        return function | {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


class ChatStyle:
    """The fixed text that a template puts around an answer.

    `now` replaces the clock in templates that write the date, so that a resumed run gets the same tokens.

    Attributes:
        invitation: The generation prompt, without `priming`.
        priming: The end of the generation prompt that answers earlier in a chat lack, such as "<think>\\n".
        header: What opens an answer although the generation prompt lacks it.
        closing: What ends an answer, up to its end-of-turn token.
        trailer: What follows `closing` at the end of a chat.
        enders: Tokens that end a turn: those that stop generation, and the one that ends a user's turn.
        turn_tokens: The special tokens that delimit the turns of a plain chat.
        control_tokens: Those, and the other special tokens that the template can write.
        needs_text_arguments: The template takes a tool call's arguments as JSON text, not as a mapping.
        drops_tools: The template has no place for the tools that it was given.
    """

    def __init__(
        self, tokenizer: Any, stop_tokens: Collection[str], has_system: bool, tools: Any, now: datetime.datetime
    ) -> None:
        self._tokenizer = tokenizer
        self._source = _CALL_OF_THE_CLOCK.sub(
            lambda call: json.dumps(now.strftime(call[2])), tokenizer.get_chat_template(tools=tools)
        )
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._added = tuple(token.content for token in added)
        self._special = tuple(token.content for token in added if token.special)
        self._unit = re.compile(f"{any_of(self._added).pattern}|.", re.DOTALL)
        self._system, self._tools = [{"role": "system", "content": "Be brief."}] if has_system else [], tools

        turns = [
            {"role": role, "content": content}
            for role, content in (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT_QUESTION))
        ]
        longest = self._render(turns)
        found = re.search(f"{_QUESTION}(.*){_ANSWER}(.*){_NEXT_QUESTION}", longest, re.DOTALL)
        if not found:
            raise ValueError("it does not write a question, its answer and the next question, in that order")
        before_answer, after_answer = found.groups()
        asked, invited = (self._render(turns[:1], invites).rpartition(_QUESTION)[2] for invites in (False, True))
        ending = self._render(turns[:2]).rpartition(_ANSWER)[2]

        shared = self._common_start(invited, before_answer)
        self.invitation = shared[len(self._common_start(asked, before_answer)) :]
        self.priming = invited[len(shared) :]
        # Where the generation prompt is whole, the model itself generates whatever else comes before the answer.
        rest = before_answer[len(shared) :]
        self.header = "" if (self.invitation and not self.priming) or rest.isspace() else rest

        self.enders = any_of([*stop_tokens, *any_of(self._special).findall(asked)[:1]])
        closing = self._common_start(ending, after_answer)
        ender = self.enders.search(closing)
        self.closing = closing[: ender.end()] if ender else closing.rstrip() or closing
        self.trailer = ending[len(self.closing) :]

        named = tokenizer.bos_token, tokenizer.pad_token
        turn_tokens = {*any_of(self._special).findall(longest), *stop_tokens, *filter(None, named)} & {*self._special}
        self.turn_tokens = any_of(turn_tokens)
        self.control_tokens = any_of(turn_tokens | {token for token in self._special if token in self._source})
        self.needs_text_arguments = self._needs_text_arguments(turns[0])
        self.drops_tools = False
        # A template that fails without tools does read them.
        with contextlib.suppress(Exception):
            without_tools = self.render([*self._system, turns[0]], None, True)
            self.drops_tools = tools is not None and without_tools == self._render(turns[:1], True)

    def render(self, messages: Sequence[Message], tools: Any, invites: bool) -> str:
        """`invites` adds the generation prompt."""
        options = {"tools": tools, "chat_template": self._source, "add_generation_prompt": invites}
        return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options))

    def final_token(self, text: str) -> str | None:
        """The end-of-turn token, or other special token, with which the text ends."""
        candidates = (*self._special, self.closing) if self.closing.endswith(self._added) else self._special
        return next((token for token in candidates if text.endswith(token)), None)

    def _render(self, turns: Sequence[Message], invites: bool = False) -> str:
        """Renders turns of the made-up chat."""
        return self.render([*self._system, *turns], self._tools, invites)

    def _common_start(self, first: str, second: str) -> str:
        """It never ends inside a special token."""
        pairs = zip(self._unit.findall(first), self._unit.findall(second), strict=False)
        return "".join(unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _needs_text_arguments(self, question: Message) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "find", "arguments": {"key": "value"}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(Exception):
            # A template that prints a mapping as it stands writes Python's quotes.
            return "{'key'" in self._render([question, answer])
        with contextlib.suppress(Exception):
            return bool(self._render([question, with_text_arguments(answer)]))
        return False
