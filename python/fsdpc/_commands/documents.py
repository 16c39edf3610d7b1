"""Brings each form of record to a text or a chat."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error

Message = dict[str, Any]

# A record's form is that of the first of these keys that it has a value for.
_FORMS = ("messages", "conversations", "completion", "instruction", "text")
KEYS = (*_FORMS, "prompt", "input", "output", "history", "system", "tools", "weight")

_ROLES = {"system": "system"} | dict.fromkeys(("user", "human"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
_SHAREGPT_ROLES = _ROLES | dict.fromkeys(("tool", "observation", "function_response"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_START_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


@dataclass(frozen=True)
class Record:
    """A line of JSONL, an element of a JSON array or a row of a table. `place` names it in errors."""

    values: Any
    place: str
    # CSV has only strings, so a cell holds its messages as JSON.
    is_csv: bool = False


@dataclass(frozen=True)
class Text:
    """The model reads `prompt`, and learns `text`. A long document comes in parts."""

    text: str
    prompt: str = ""
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Chat:
    """`answers` has the indices of the messages to learn."""

    messages: list[Message]
    answers: list[int]
    tools: Any
    place: str
    # What a model without a chat template learns instead, if the record has such a reading.
    as_text: Text | None = None

    def first(self, count: int) -> Chat:
        """The chat up to the end of its first `count` answers."""
        return replace(self, messages=self.messages[: self.answers[count - 1] + 1], answers=self.answers[:count])


def document_of(record: Record, field: str | None) -> Text | Chat:
    if not isinstance(record.values, dict):
        raise Error(f"{record.place} is not a JSON object")
    try:
        return Text(_string(record.values, field, record.place)) if field else _of_form(record)
    except RecursionError:
        raise Error(f"{record.place} nests too deeply") from None


def _of_form(record: Record) -> Text | Chat:
    values, place = record.values, record.place
    forms = [key for key in _FORMS if values.get(key) is not None]
    # Beside "text", part of another form is mere metadata.
    if "text" in forms:
        forms = [key for key in forms if _is_whole_form(record, key)]
    form = next((key for key in forms if values[key]), forms[0] if forms else None)
    if form is None:
        raise Error(
            f"{place} has the keys {list(values)[:8]}, and needs a value for 'text', 'messages', 'conversations', "
            "'prompt' and 'completion', or 'instruction' and 'output'. --field names another key"
        )
    if form == "text":
        return Text(_string(values, "text", place))
    if form == "completion":
        return _of_completion(record)
    chat = _of_instruction(record) if form == "instruction" else _chat(_messages(values[form], form, place), record)
    return replace(chat, as_text=Text(_string(values, "text", place))) if values.get("text") else chat


def _is_whole_form(record: Record, form: str) -> bool:
    if form in ("messages", "conversations"):
        value = record.values[form]
        return isinstance(value, list) or bool(isinstance(value, str) and _START_OF_MESSAGES.match(value))
    return record.values.get({"completion": "prompt", "instruction": "output"}.get(form, form)) is not None


def _string(values: Any, key: str, place: str) -> str:
    value = values.get(key) if isinstance(values, dict) else None
    if not isinstance(value, str):
        raise Error(f"{place} has no string {key!r}")
    _check_encodes(value, repr(key), place)
    return value


def _check_encodes(text: str, what: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(f"{place} has half a surrogate pair in {what}") from None


def _parsed(value: Any, key: str, place: str) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Error(f"{place} has a string for {key!r} that is not JSON: {error}") from None


def _of_completion(record: Record) -> Text | Chat:
    values, place = record.values, record.place

    def is_chat(key: str) -> bool:
        value = values.get(key)
        return isinstance(value, list | dict) or bool(record.is_csv and _START_OF_MESSAGES.match(value or ""))

    def side(key: str, role: str) -> list[Message]:
        if not is_chat(key):
            return [{"role": role, "content": _string(values, key, place)}]
        return _messages([values[key]] if isinstance(values[key], dict) else values[key], key, place)

    if not is_chat("prompt") and not is_chat("completion"):
        return Text(_string(values, "completion", place), prompt=_string(values, "prompt", place))
    completion = side("completion", "assistant")
    if not any(message["role"] == "assistant" for message in completion):
        raise Error(f"{place} has no answer of the role 'assistant' in its 'completion'")
    return _chat([message | {"weight": 0} for message in side("prompt", "user")] + completion, record)


def _of_instruction(record: Record) -> Chat:
    """An Alpaca record."""
    values, place = record.values, record.place
    parts = [_string(values, key, place) for key in ("instruction", "input") if values.get(key) not in (None, "")]
    question, answer = "\n\n".join(parts), _string(values, "output", place)
    history = _parsed(values.get("history") or [], "history", place)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Error(f"{place} has a 'history' that is not a list of pairs, each a question and its answer")
    turns = [
        {"role": role, "content": content}
        for pair in [*history, [question, answer]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    chat = _chat(_messages(turns, "history", place), record)
    prompt = "".join(f"{message['content']}\n\n" for message in chat.messages[:-1])
    return chat if history else replace(chat, as_text=Text(answer, prompt=prompt))


def _messages(value: Any, key: str, place: str) -> list[Message]:
    given = _parsed(value, key, place)
    if not isinstance(given, list):
        raise Error(f"{place} has no list of messages in {key!r}")
    return [_message(each, f"{place}: message {number}") for number, each in enumerate(given, start=1)]


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, dict):
        raise Error(f"{place} is not a JSON object")
    # Templates ask whether a key is there, so a null, or an empty list of calls, must not be.
    message = {key: value for key, value in given.items() if value is not None and (value or key != "tool_calls")}
    if "role" not in message and "from" in message:
        message = _of_sharegpt(message, place)
    role = _string(message, "role", place)
    message["role"] = _ROLES.get(role.lower(), role)
    if "tool_calls" in message:
        calls = _parsed(message["tool_calls"], "tool_calls", place)
        message["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_text_of_part(part, place) for part in parts)
    _string(message, "content", place)
    return message


def _of_sharegpt(message: Message, place: str) -> Message:
    speaker = _string(message, "from", place).lower()
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    if speaker == "function_call":
        return rest | {"role": "assistant", "tool_calls": message.get("value")}
    if speaker not in _SHAREGPT_ROLES:
        raise Error(f"{place} is from {speaker!r}, which is none of {', '.join(_SHAREGPT_ROLES)} or function_call")
    return rest | {"role": _SHAREGPT_ROLES[speaker]} | ({"content": message["value"]} if "value" in message else {})


def _text_of_part(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS:
        raise Error(f"{place} has a part of the type {kind!r}; only text can be learned")
    return _string(part, "text", f"{place}: a part")


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """The form that chat templates read: the name and the arguments, as a mapping, under "function"."""
    if not isinstance(call, dict):
        raise Error(f"{place} has a tool call that is not a JSON object")
    if "function" not in call:
        call = call | {"type": "function", "function": {k: call[k] for k in ("name", "arguments") if k in call}}
    _string(call["function"], "name", f"{place}: a tool call")
    arguments = call["function"].get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        # Some tools take code, or other bare text.
        return {**call}
    return {**call, "function": {**call["function"], "arguments": parsed if isinstance(parsed, dict) else arguments}}


def _is_weighted(message: Message, place: str) -> bool:
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise Error(f"{place} has the weight {weight!r}; a weight is 0 or 1")
    return bool(weight)


def _chat(messages: list[Message], record: Record) -> Chat:
    values, place = record.values, record.place
    if values.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": _string(values, "system", place)}, *messages]
    tools = _parsed(values.get("tools") or None, "tools", place) or None
    try:
        _check_encodes(json.dumps([messages, tools], ensure_ascii=False), "its messages or tools", place)
    except TypeError as error:
        raise Error(f"{place} has a value that JSON lacks: {error}. Store it as a string") from None
    # A message that opens the chat answers nothing.
    answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    if not answers:
        raise Error(f"{place} has no answer of the role 'assistant' to learn")
    learned = [index for index in answers if _is_weighted(messages[index], place) and values.get("weight") != 0]
    bare = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    return Chat(bare, learned, tools, place)
