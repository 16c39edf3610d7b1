"""Reads from a function's bytecode which names it uses, and how much of what they hold."""

from __future__ import annotations

import dis
import enum
import functools
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType


class Use(enum.Enum):
    # Any item of a container may be read.
    READ = enum.auto()
    # Items are only put into the container.
    WRITE = enum.auto()
    # The code goes on to the object's `__dict__`.
    VARS = enum.auto()


# Constant subscripts, and then a `Use`: `options["weights"].append(x)` has the path ("weights", Use.WRITE).
Path = tuple[object, ...]
READ: Path = (Use.READ,)
_READ_VARS: Path = (Use.VARS, Use.READ)

_WRITERS = ("append", "appendleft", "extend", "add", "update", "clear")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_TAKE_ATTRIBUTE_NAMES = ("attrgetter", "methodcaller", "__getattribute__")
_FILLERS = ("EXTENDED_ARG", "NOP", "PRECALL", "COPY")

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "fsdpc", "numpy", "sympy", "mpmath", "typing_extensions")
# The parts of the frameworks that act on settings in objects which the user holds.
_WITH_SETTINGS = (
    "torch.nn.modules",
    "torch.nn.utils",
    "torch.nn.parallel",
    "torch.ao",
    "torch.optim",
    "torch.distributions",
    "torch.distributed.algorithms",
    "torch.fx.graph_module",
    "fsdpc._frontends.trainer",
)


@functools.cache
def is_standard(module: str) -> bool:
    """Whether the module of this name is part of Python, and not a user's that has the name of one."""
    file = getattr(sys.modules.get(module), "__file__", None) or _STANDARD_LIBRARY
    return module.partition(".")[0] in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)


@functools.cache
def is_watched(module: object) -> bool:
    """Whether the code of the module of this name is a model's, as opposed to the machinery that runs it."""
    if not isinstance(module, str) or module.startswith(_WITH_SETTINGS):
        return True
    return module.partition(".")[0] not in _FRAMEWORKS and not is_standard(module)


# These may get stand-ins that take symbolic numbers.
_FOLLOWED_BUILTINS = ("float", "int", "len", "min", "max")
Uses = dict[str, set[Path]]


@dataclass
class Names:
    """What one code object loads and stores."""

    attributes: Uses = field(default_factory=lambda: defaultdict(set))
    globals: Uses = field(default_factory=lambda: defaultdict(set))
    cells: Uses = field(default_factory=lambda: defaultdict(set))
    # The local variables whose `__dict__` is used.
    opened: Uses = field(default_factory=lambda: defaultdict(set))
    stored: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    called_builtins: set[str] = field(default_factory=set)
    # Name -> the line that stores it, or else the first that uses it.
    lines: dict[str, int] = field(default_factory=dict)


def _path_from(code: Sequence[dis.Instruction], at: int) -> Path:
    """What the instructions from `at` on do with the value on top of the stack."""
    if at + 1 >= len(code) or code[at].is_jump_target:
        return READ
    first, second = code[at : at + 2]
    if first.opname in _LOADS_CONSTANT and isinstance(first.argval, str | int):
        if second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]"):
            return first.argval, *_path_from(code, at + 2)
        if second.opname == "STORE_SUBSCR":
            return (Use.WRITE,)
    if first.opname in _LOADS_ATTRIBUTE:
        if first.argval == "__dict__":
            return Use.VARS, *_path_from(code, at + 1)
        if first.argval in _WRITERS:
            return (Use.WRITE,)
        if first.argval == "get" and second.opname in _LOADS_CONSTANT and isinstance(second.argval, str):
            default = code[at + 2].opname in _LOADS_CONSTANT
            if code[at + 2 + default].opname == "CALL":
                return second.argval, Use.READ
    return READ


def _arguments_of(code: CodeType) -> Sequence[str]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _opens_unknown(code: CodeType, instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the instruction may read any attribute of an object that is not known when the function starts."""
    each, before = instructions[at], instructions[at - 1]
    if each.opname == "MATCH_CLASS":
        return bool(each.arg)
    if each.opname not in _LOADS_ATTRIBUTE or each.argval != "__dict__" or _path_from(instructions, at + 1) != READ:
        return False
    if before.opname.startswith("LOAD_FAST"):
        return (before.argval[-1] if isinstance(before.argval, tuple) else before.argval) not in _arguments_of(code)
    return before.opname not in (*_LOADS_ATTRIBUTE, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    # One COPY keeps a value for a second use. Two in a row are part of `x[key] += y`.
    for at, each in enumerate(instructions):
        if each.opname == "COPY" and each.arg != 2:
            instructions[at] = each._replace(opname="KEEP")
    instructions = [each for each in instructions if each.opname not in _FILLERS]
    names, opens_unknown = Names(), False
    for at, each in enumerate(instructions):
        name, line = each.argval, (each.positions and each.positions.lineno) or code.co_firstlineno
        if each.opname in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"):
            names.stored.add(name)
            names.lines[name] = line
        elif each.opname in (*_LOADS_ATTRIBUTE, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            uses = {"LOAD_GLOBAL": names.globals, "LOAD_NAME": names.globals, "LOAD_DEREF": names.cells}
            uses.get(each.opname, names.attributes)[name].add(_path_from(instructions, at + 1))
            names.lines.setdefault(name, line)
            # The lowest bit prepares a call.
            if each.opname == "LOAD_GLOBAL" and name in _FOLLOWED_BUILTINS and (each.arg or 0) & 1:
                names.called_builtins.add(name)
        elif each.opname == "IMPORT_NAME":
            names.imports.add(name)
        elif each.opname == "MATCH_CLASS":
            for attribute in instructions[at - 1].argval:
                names.attributes[attribute].add(READ)
        opens_unknown |= _opens_unknown(code, instructions, at)
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            path = _path_from(instructions, at + 1)
            if path[0] is Use.VARS:
                names.opened[name[-1] if isinstance(name, tuple) else name].add(path)
    strings = [part for each in code.co_consts if isinstance(each, str) for part in each.split(".")]
    if "__setattr__" in code.co_names:
        names.stored.update(strings)
    for takers, loaded in ((_TAKE_ATTRIBUTE_NAMES, names.attributes), (("globals",), names.globals)):
        for name in () if set(takers).isdisjoint(code.co_names) else strings:
            loaded[name].add(READ)
    if opens_unknown:
        for paths in (*names.attributes.values(), *names.globals.values(), *names.cells.values()):
            paths.add(_READ_VARS)
        for name in _arguments_of(code):
            names.opened[name].add(_READ_VARS)
    if {"sys", "modules"}.issubset(code.co_names):
        names.imports.update(each for each in code.co_consts if isinstance(each, str))
        for name, paths in names.attributes.items():
            names.globals[name] |= paths
    # A function that is defined during the step shares the cells of the one that defines it.
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        for name, paths in names_in(inner).cells.items():
            names.cells[name] |= paths
    return names
