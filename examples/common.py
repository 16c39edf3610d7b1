"""What the examples share: options, text, token files and commands."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypeVar

import numpy as np
import transformers

import fsdpc

COMPILER = Path(__file__).resolve().parents[1] / "build" / "bin" / "fsdp-compile"

Loaded = TypeVar("Loaded")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def read_text(path: Path | None) -> str:
    if path is None:
        # Several topics repeat the same section, which would leak into the held-out part.
        return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    try:
        is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text: see byte {error.start}")


def from_hub(load: Callable[..., Loaded], name: str, advice: str = "", **options: Any) -> Loaded:
    try:
        return load(name, **options)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot load {name} from the Hugging Face hub or a folder: {reason}\n{advice}".strip())


def write_tokens(path: Path, tokens: list[int]) -> None:
    """In llm.c's format, whose 32-bit version holds any vocabulary."""
    header = np.zeros(256, dtype="<u4")
    header[:3] = 20240801, 7, len(tokens)
    np.concatenate([header, np.array(tokens, dtype="<u4")]).tofile(path)


def run(*command: object) -> None:
    words = [str(word) for word in command]
    print("$", shlex.join(words), flush=True)
    if status := subprocess.run(words, check=False).returncode:
        sys.exit(status if status > 0 else 1)


def run_example(main: Callable[[], None]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (fsdpc.Error, OSError) as failure:
        sys.exit(f"error: {failure}")
