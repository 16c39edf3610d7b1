"""The Python values, such as flags and counters, that the model's running functions may still read."""

from __future__ import annotations

import copy
import dis
import functools
import itertools
import sys
import traceback
from types import CodeType

from ..origins import is_framework

# By the depth of its frame and its variable's name, a value or a copy of a container of values.
Flags = dict[tuple[int, str], object]
# Floats are left out, since a time that is kept for a log differs from run to run.
_FLAG_TYPES = (bool, int, str, type(None))
# A longer container is taken for data, which would be slow to copy at each branch.
_MAX_ITEMS = 1024
_NO_NEXT = ("RETURN_", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def present_flags() -> Flags:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    own = [frame for frame in reversed(frames) if not is_framework(frame.f_code.co_filename)]
    return {
        (depth, name): copy.deepcopy(value)
        for depth, frame in enumerate(own)
        for name in _live_variables(frame.f_code, frame.f_lasti)
        if _is_flag(value := frame.f_locals.get(name, ...))
    }


def differing(one: Flags, other: Flags) -> list[str]:
    return sorted(key[1] for key in one.keys() & other.keys() if one[key] != other[key])


def _is_flag(value: object) -> bool:
    if isinstance(value, list | tuple | set | dict) and type(value).__module__ in ("builtins", "collections"):
        items = itertools.chain(value, value.values() if isinstance(value, dict) else ())
        return len(value) <= _MAX_ITEMS and all(type(item) in _FLAG_TYPES for item in items)
    return type(value) in _FLAG_TYPES


@functools.lru_cache(4096)
def _live_variables(code: CodeType, offset: int) -> list[str]:
    """Those that some path from this instruction reads before it assigns them, and those that closures share."""
    instructions = list(dis.get_instructions(code))
    numbers = {each.offset: number for number, each in enumerate(instructions)}
    live: list[set[str]] = [set() for _ in range(len(instructions) + 1)]
    has_grown = True
    while has_grown:
        has_grown = False
        for number, each in reversed(list(enumerate(instructions))):
            names = set() if each.opname.startswith(_NO_NEXT) else set(live[number + 1])
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                names |= live[numbers[each.argval]]
            if each.opcode in dis.haslocal:
                # One instruction may do two things, as STORE_FAST_LOAD_FAST does.
                actions = [word for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
                variables = each.argval if isinstance(each.argval, tuple) else (each.argval,)
                for action, name in reversed(list(zip(actions, variables, strict=False))):
                    names = names | {name} if action == "LOAD" else names - {name}
            has_grown, live[number] = has_grown or names != live[number], names
    start = max(number for each, number in numbers.items() if each <= offset)
    return sorted(live[start].union(code.co_cellvars, code.co_freevars))
