"""Writes the Python package's ctypes declarations from the C headers, and its table of dtypes from the schema.

The parser knows only the forms that those headers use, and fails on any other.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADERS = ("runtime/include/fsdpc/error_codes.h", "runtime/include/fsdpc/trainer.h")
DTYPES = "schema/Dtype.h"
_BUILT_IN = {
    "void": "None",
    "void*": "c_void_p",
    "char*": "c_char_p",
    "double": "c_double",
    "int64_t": "c_int64",
    "uint64_t": "c_uint64",
}
# Python's name for each enum, and what the names of its constants start with.
_ENUMS = {
    "fsdpc_error_code": ("ErrorCode", "FSDPC_CODE_"),
    "fsdpc_space": ("Space", "FSDPC_SPACE_"),
    "fsdpc_status": ("Status", "FSDPC_"),
    "fsdpc_state": ("State", "FSDPC_STATE_"),
}


def statements(source: str) -> list[str]:
    """Each declaration, on one line and without its semicolon."""
    code = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", source, flags=re.DOTALL)
    return [" ".join(statement.split()) for statement in re.findall(r"((?:[^;{]|\{[^}]*\})+);", code)]


class Translator:
    """Turns declarations into Python, each after those that it uses."""

    def __init__(self) -> None:
        # By the C type, without `const` and spaces.
        self._types = dict(_BUILT_IN)
        self._definitions: list[str] = []
        self._functions: list[str] = []

    def _type(self, declared: str) -> str:
        name = re.sub(r"\bconst\b|\s", "", declared)
        if name in self._types:
            return self._types[name]
        if not name.endswith("*"):
            raise ValueError(f"the type '{declared.strip()}' is not known")
        return f"POINTER({self._type(name[:-1])})"

    def _signature(self, result: str, parameters: str) -> str:
        named = [] if parameters == "void" else parameters.split(",")
        return ", ".join([self._type(result), *(self._type(re.sub(r"\w+$", "", each)) for each in named)])

    def _fields(self, body: str) -> Iterator[tuple[str, str]]:
        for field in filter(None, map(str.strip, body.split(";"))):
            if match := re.fullmatch(r"(.+)\(\*(\w+)\)\((.*)\)", field):
                yield match[2], f"CFUNCTYPE({self._signature(match[1], match[3])})"
            elif match := re.fullmatch(r"(.+[ *])(\w+)", field):
                yield match[2], self._type(match[1])
            else:
                raise ValueError(f"the field '{field}' has no known form")

    def add(self, statement: str) -> None:
        if match := re.fullmatch(r"typedef struct (\w+) \1", statement):
            self._types[f"{match[1]}*"] = "c_void_p"
        elif match := re.fullmatch(r"typedef struct (\w+) \{(.*)\} \1", statement):
            fields = "".join(f'        ("{name}", {kind}),\n' for name, kind in self._fields(match[2]))
            self._definitions.append(f"class {match[1]}(Structure):\n    _fields_ = (\n{fields}    )")
            self._types[match[1]] = match[1]
        elif match := re.fullmatch(r"(?:typedef )?enum (\w+) \{(.*)\}(?: \1)?", statement):
            name, prefix = _ENUMS[match[1]]
            constants = [re.sub(rf"^{prefix}(\w+ = \d+)$", r"\1", each.strip()) for each in match[2].split(",")]
            self._definitions.append("\n    ".join([f"class {name}(IntEnum):", *constants]))
            self._types[match[1]] = "c_int"
        elif match := re.fullmatch(r"typedef (.+[ *])(\w+)\((.*)\)", statement):
            self._definitions.append(f"{match[2]} = CFUNCTYPE({self._signature(match[1], match[3])})")
            self._types[f"{match[2]}*"] = match[2]
        elif match := re.fullmatch(r"([\w *]+[ *])(\w+)\((.*)\)", statement):
            self._functions.append(f'    "{match[2]}": [{self._signature(match[1], match[3])}],\n')
        else:
            raise ValueError(f"the declaration '{statement}' has no known form")

    def module(self) -> str:
        functions = "# Each function's result, and then its arguments.\nFUNCTIONS: dict[str, list[Any]] = {\n"
        body = "\n\n\n".join([*self._definitions, functions + "".join(self._functions) + "}\n"])
        used = set(re.findall(r"\b(?:CFUNCTYPE|POINTER|Structure|c_\w+)\b", body))
        return (
            f'"""The runtime\'s C interface. tools/dev format generates this from {HEADERS[-1]}."""\n\n'
            "# ruff: noqa: E501\n# fmt: off\n"
            f"from ctypes import {', '.join(sorted(used))}\n"
            f"from enum import IntEnum\nfrom typing import Any\n\n\n{body}"
        )


def bindings() -> str:
    translator = Translator()
    for header in HEADERS:
        for statement in statements((ROOT / header).read_text()):
            translator.add(statement)
    return translator.module()


def dtypes() -> str:
    rows = re.findall(r'\{Dtype\{\d+\}, \d+, "(\w+)", "\w+", "([^"]+)"\}', (ROOT / DTYPES).read_text())
    entries = "".join(f'    torch.{name}: "{spelling}",\n' for name, spelling in rows)
    return (
        f'"""The dtypes that programs may have. tools/dev format generates this from {DTYPES}."""\n\n'
        f"import torch\n\n# Their spelling in the IR.\nELEMENT_TYPES = {{\n{entries}}}\n"
    )


def generated() -> dict[Path, str]:
    folder = ROOT / "python" / "fsdpc" / "_native"
    return {folder / "bindings.py": bindings(), folder / "dtypes.py": dtypes()}


def main() -> None:
    for path, text in generated().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
