"""Brings each form of record to a text or a chat."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error
from .cells import as_json, is_weighted, parsed, string, without_nans

Message = dict[str, Any]

# A record's form is that of the first of these keys that it has a value for.
_FORMS = ("messages", "conversations", "completion", "instruction", "text")
KEYS: tuple[str, ...] = (*_FORMS, "prompt", "context", "input", "output", "history", "system", "system_prompt")
KEYS += ("tools", "functions", "weight", "label")

_ROLES = {"system": "system"} | dict.fromkeys(("user", "human"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
_SHAREGPT_ROLES = _ROLES | dict.fromkeys(("tool", "observation", "function_response"), "tool")
_TOOL_ROLES = ("tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio")
# Other trainers leave a message out by these keys. Each has the value that says "learn it", if they agree on one.
_MASKS = dict.fromkeys(("train", "training", "learn", "loss", "loss_mask"), True) | {"masked": False, "mask": None}
_START_OF_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']: *["'](user|human|assistant|gpt)["']""", re.DOTALL)


@dataclass(frozen=True)
class Record:
    """A line of JSONL, an element of a JSON array or a row of a table. `place` names it in errors."""

    values: Any
    place: str
    # A column has one type, so a table may hold messages as text.
    is_row: bool = False
    # The keys that `--ignore-key` names, which count as absent from the record and from its messages.
    ignored: Collection[str] = ()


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

    def only(self, answers: list[int]) -> Chat:
        """The chat that teaches these answers, and ends with the last of them."""
        return replace(self, messages=self.messages[: answers[-1] + 1], answers=answers)


def document_of(record: Record, field: str | None) -> Text | Chat:
    if not isinstance(record.values, dict):
        raise Error(f"{record.place} is not a JSON object")
    if record.values and all(map(_is_column, record.values.values())):
        raise Error(f"{record.place} is a table stored by columns. In pandas, write it with to_json(orient='records')")
    record = replace(record, values=_without(without_nans(record.values), record.ignored))
    try:
        if not is_weighted(record.values, record.place):
            return Text("")
        return Text(string(record.values, field, record.place)) if field else _of_form(record)
    except RecursionError:
        raise Error(f"{record.place} nests too deeply") from None


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(str(key).isdecimal() for key in value)


def _without(values: Any, keys: Collection[str]) -> Any:
    return {key: each for key, each in values.items() if key not in keys} if isinstance(values, dict) else values


def _of_form(record: Record) -> Text | Chat:
    values, place = record.values, record.place
    forms = [key for key in _FORMS if values.get(key) is not None]
    # Beside "text", what falls short of another form is mere metadata.
    if "text" in forms and (values["text"] or not record.is_row):
        forms = [key for key in forms if _is_whole_form(values, key)]
    form = next((key for key in forms if values[key]), forms[0] if forms else None)
    if form is None:
        raise Error(
            f"{place} has the keys {list(values)[:8]}, and needs a value for 'text', 'messages', 'conversations', "
            "'prompt' and 'completion', or 'instruction' and 'output'. --field names another key, and --format text "
            "learns the file as it stands"
        )
    if form == "text":
        if record.is_row and _holds_messages(values["text"]):
            raise Error(
                f"{place} has messages in 'text'. Name the column 'messages' to learn the chat, "
                "or add --field text to learn its characters"
            )
        return Text(string(values, "text", place))
    if form == "completion":
        return _of_completion(record)
    if form == "instruction":
        return _of_instruction(record)
    chat = _chat(_messages(values[form] or [], form, record), record)
    return replace(chat, as_text=Text(string(values, "text", place))) if values.get("text") else chat


def _is_whole_form(values: dict[str, Any], form: str) -> bool:
    if form in ("messages", "conversations"):
        return _holds_messages(values[form])
    if form == "completion":
        return all(isinstance(each, str) or _holds_messages(each) for each in (values.get("prompt"), values[form]))
    if form == "instruction":
        output = values.get("output")
        has_output = isinstance(output, str) or (isinstance(output, int | float) and _is_restated(values))
        return isinstance(values[form], str) and has_output
    return True


def _is_restated(values: dict[str, Any]) -> bool:
    """Whether the "text" of an Alpaca record is the record itself, written out as a prompt and its answer."""
    text = str(values.get("text") or "")
    return bool(text) and all(str(values[key]).strip() in text for key in ("instruction", "output"))


def _holds_messages(value: Any) -> bool:
    """Whether it is a message or a list of them, perhaps stored as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(Error):
            return _holds_messages(parsed(value, "", ""))
        return bool(_START_OF_MESSAGES.match(value))
    return any(
        isinstance(each, dict)
        and str(each.get("role") or each.get("from")).lower() in _SHAREGPT_ROLES
        and not each.keys().isdisjoint(("content", "value", "tool_calls"))
        for each in (value if isinstance(value, list) else [value])
    )


def _system(record: Record) -> str:
    keys = [key for key in ("system", "system_prompt") if record.values.get(key)]
    if keys and not isinstance(record.values[keys[0]], str):
        raise Error(
            f"{record.place} has a {keys[0]!r} that is not a string. "
            f"If it is no system prompt, add --ignore-key {keys[0]}"
        )
    return string(record.values, keys[0], record.place) if keys else ""


def _of_completion(record: Record) -> Text | Chat:
    values, place = record.values, record.place
    if str(values.get("label")).lower() == "false":
        raise Error(
            f"{place} has a false 'label', which in preference data marks a completion to avoid. "
            "Remove such records, or add --ignore-key label to learn them"
        )
    stored = [key for key in ("prompt", "completion") if _holds_messages(values.get(key))]

    def is_chat(key: str) -> bool:
        # JSON has no need to store messages as text, so there one such string is the task's own input or output.
        return isinstance(values.get(key), list | dict) or (key in stored and (record.is_row or len(stored) == 2))

    def side(key: str, role: str) -> list[Message]:
        if is_chat(key):
            return _messages(values[key], key, record)
        return [{"role": role, "content": string(values, key, place, takes_numbers=True)}]

    asked, answered = side("prompt", "user"), side("completion", "assistant")
    if is_chat("prompt") or is_chat("completion"):
        return _chat([message | {"weight": 0} for message in asked] + answered, record)
    system, prompt = _system(record), asked[0]["content"]
    if not all(name in prompt for name in _tool_names(record)):
        raise Error(
            f"{place} has tools that its 'prompt' does not name, and a plain prompt has no place for them. Give the "
            f"'prompt' and the 'completion' as messages, or add --ignore-key {_tools_key(record)}"
        )
    return Text(answered[0]["content"], prompt=prompt if system in prompt else f"{system}\n\n{prompt}")


def _of_instruction(record: Record) -> Chat:
    """An Alpaca record."""
    values, place = record.values, record.place
    answer, is_restated = string(values, "output", place, takes_numbers=True), _is_restated(values)
    instruction = string(values, "instruction", place, takes_numbers=True).strip()
    is_input = not is_restated and values.get("text") not in (answer, values.get("input"))
    if is_input and instruction and instruction in str(values.get("text") or ""):
        raise Error(
            f"{place} has a 'text' that repeats its 'instruction' but not its 'output'. Add --ignore-key text to "
            "learn the output, or --field text to learn the text. If the text is the input, rename it to 'input'"
        )
    keys = ["instruction", "context", "input", *["text"] * is_input]
    parts = [string(values, key, place, takes_numbers=True) for key in keys if values.get(key) not in (None, "")]
    history = parsed(values.get("history") or [], "history", place)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Error(f"{place} has a 'history' that is not a list of pairs, each a question and its answer")
    turns = [
        {"role": role, "content": content}
        for pair in [*history, ["\n\n".join(parts), answer]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    chat = _chat(_messages(turns, "history", record), record)
    if is_restated:
        return replace(chat, as_text=Text(string(values, "text", place)))
    prompt = "".join(f"{message['content']}\n\n" for message in chat.messages[:-1])
    return chat if history else replace(chat, as_text=Text(answer, prompt=prompt))


def _messages(value: Any, key: str, record: Record) -> list[Message]:
    place = record.place
    given = parsed(value, key, place)
    given = [given] if isinstance(given, dict) and not given.keys().isdisjoint(("role", "from")) else given
    if not isinstance(given, list):
        raise Error(f"{place} has no list of messages in {key!r}")
    return [
        _message(_without(each, record.ignored), f"{place}: message {number}")
        for number, each in enumerate(given, start=1)
    ]


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, dict):
        raise Error(f"{place} is not a JSON object")
    # Templates ask whether a key is there, so a null, or an empty list of calls, must not be.
    message = {key: value for key, value in given.items() if value is not None and (value or key != "tool_calls")}
    if "role" not in message and "from" in message:
        message = _of_sharegpt(message, place)
    role = string(message, "role", place)
    message["role"] = _ROLES.get(role.lower(), role)
    for key, learned in _MASKS.items() if message["role"] == "assistant" else ():
        if message.get(key, learned) != learned:
            raise Error(
                f'{place} has {key!r}: {message[key]!r}. Only "weight": 0 leaves a turn out; '
                f"write that, or add --ignore-key {key} to learn the turn"
            )
    if "tool_calls" in message:
        calls = parsed(message["tool_calls"], "tool_calls", place)
        message["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    if "tool_calls" in message or "function_call" in message:
        message.setdefault("content", "")
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    has_parts = any(isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS) for part in parts)
    if message["role"] in _TOOL_ROLES and not has_parts and not isinstance(content, str | None):
        message["content"] = as_json(content, "its content", place)
    elif has_parts or isinstance(content, list):
        message["content"] = "".join(_text_of_part(part, place) for part in parts)
    message["content"] = string(message, "content", place, takes_numbers=True)
    return message


def _of_sharegpt(message: Message, place: str) -> Message:
    speaker = string(message, "from", place).lower()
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
    return string(part, "text", f"{place}: a part")


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """The form that chat templates read: the name and the arguments, as a mapping, under "function"."""
    if not isinstance(call, dict):
        raise Error(f"{place} has a tool call that is not a JSON object")
    if "function" not in call:
        call = call | {"type": "function", "function": {k: call[k] for k in ("name", "arguments") if k in call}}
    string(call["function"], "name", f"{place}: a tool call")
    arguments = call["function"].get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        # Some tools take code, or other bare text.
        return {**call}
    return {**call, "function": {**call["function"], "arguments": parsed if isinstance(parsed, dict) else arguments}}


def _tools(record: Record) -> Any:
    """OpenAI's older records list them as "functions"."""
    values, place = record.values, record.place
    if tools := parsed(values.get("tools") or None, "tools", place):
        return tools
    with contextlib.suppress(Error, TypeError):
        functions = parsed(values.get("functions"), "functions", place)
        return [{"type": "function", "function": each} for each in functions if isinstance(each, dict)] or None
    return None


def _tools_key(record: Record) -> str:
    return "tools" if record.values.get("tools") else "functions"


def _tool_names(record: Record) -> list[str]:
    """Of the tools that the record defines. Beside a plain prompt, any other value is mere metadata."""
    with contextlib.suppress(Error):
        tools = _tools(record)
        listed = [each for each in (tools if isinstance(tools, list) else [tools]) if isinstance(each, dict)]
        functions = [each.get("function", each) for each in listed]
        return [str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each]
    return []


def _chat(messages: list[Message], record: Record) -> Chat:
    place, tools = record.place, _tools(record)
    system, own = _system(record), [message["content"] for message in messages if message["role"] == "system"]
    if system and not own:
        messages = [{"role": "system", "content": system}, *messages]
    elif system and not any(system.strip() in content for content in own):
        key = "system" if record.values.get("system") else "system_prompt"
        raise Error(f"{place} has both a {key!r} and another system message. Remove one, or add --ignore-key {key}")
    as_json([messages, tools], "its messages or tools", place)
    roles = [message["role"] for message in messages]
    # What comes before the user's first message is a greeting, which answers nothing.
    first_question = roles.index("user") if "user" in roles else 0
    answers = [
        index
        for index, message in enumerate(messages)
        if index and roles[index] == "assistant" and is_weighted(message, place)
        if index > first_question or "weight" in message
    ]
    if not answers and roles and roles[-1] not in (*_ROLES, *_TOOL_ROLES):
        raise Error(f"{place} has no answer to learn: its last role is {roles[-1]!r}, and not 'assistant'")
    bare = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    return Chat(bare, answers, tools, place)
