"""The variables that the model's running functions may still read: tensors, and Python flags and counters."""

from __future__ import annotations

import copy
import dis
import functools
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from torch import Tensor

# Floats are left out, since a time that is kept for a log differs from run to run.
_FLAG_TYPES = (bool, int, str, type(None))
# A longer container is taken for data, which would be slow to copy at each branch.
_MAX_ITEMS = 1024
_NO_NEXT = ("RETURN_", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


class Variable(NamedTuple):
    # The number of its frame, from the outermost.
    depth: int
    name: str
    # Where a tensor is in the variable's container.
    place: object = None


def variables_of(frames: Iterable[FrameType]) -> tuple[dict[Variable, object], dict[Variable, Tensor]]:
    """Copies of the flags, and the tensors."""
    flags: dict[Variable, object] = {}
    tensors: dict[Variable, Tensor] = {}
    for depth, frame in enumerate(frames):
        values = frame.f_locals
        for name in (name for name in _live_variables(frame.f_code, frame.f_lasti) if name in values):
            if _is_flag(values[name]):
                flags[Variable(depth, name)] = copy.deepcopy(values[name])
            tensors |= {Variable(depth, name, place): each for place, each in _tensors_in(values[name])}
    return flags, tensors


def _tensors_in(value: object) -> Iterator[tuple[object, Tensor]]:
    items: Iterable[tuple[object, object]] = [(None, value)]
    if isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
    return ((place, each) for place, each in items if isinstance(each, Tensor))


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
