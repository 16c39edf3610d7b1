"""The disk cache of compiled programs. It holds code that we load, so it is private and checked."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from .._support.files import replacing
from ..errors import CompileError

# The process that holds an entry may be stopped.
LOCK_SECONDS = 300.0
_RETRY_SECONDS = 0.02


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FSDPC_CACHE_DIR") or Path(base) / "fsdpc").absolute()


def _find_exposure(entry: Path) -> str:
    """How another user could put code into the entry; or ""."""
    outer, own = entry.parent.stat(), entry.lstat()
    if outer.st_mode & stat.S_IWOTH and not outer.st_mode & stat.S_ISVTX:
        return f"anyone may write into {entry.parent}"
    if own.st_uid != os.geteuid() or not stat.S_ISDIR(own.st_mode) or own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"{entry} is not a folder that only this user may write into"
    return ""


def _acquire(lock: IO[str]) -> bool:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_RETRY_SECONDS)
    return False


@functools.cache
def _own_folder(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="fsdpc-")
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return Path(folder)


@contextlib.contextmanager
def cache_entry(key: str) -> Iterator[Path]:
    """A folder that no other process writes meanwhile. If the cache cannot be trusted, it is a temporary one."""
    folder = cache_folder() / key[:32]
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as stack:
            obstacle = _find_exposure(folder)
            if not obstacle and not _acquire(stack.enter_context((folder / "lock").open("w"))):
                obstacle = f"another process has held {folder} for {LOCK_SECONDS:g} s"
            if obstacle:
                warnings.warn(f"compiling without the cache, because {obstacle}", stacklevel=3)
                folder = _own_folder(os.getpid()) / folder.name
                folder.mkdir(exist_ok=True)
            yield folder
    except OSError as error:
        raise CompileError(f"cannot use the compile cache (FSDPC_CACHE_DIR moves it): {error}") from error


def _checksums(files: Sequence[Path]) -> bytes:
    return b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)


def seal(files: Sequence[Path]) -> None:
    """Marks an entry's files as complete."""
    with replacing(files[0].with_name("checksums")) as partial:
        partial.write_bytes(_checksums(files))


def is_sealed(files: Sequence[Path]) -> bool:
    """Whether they are as they were then. Damage gives a warning."""
    record = files[0].with_name("checksums")
    if not record.exists():
        return False
    with contextlib.suppress(FileNotFoundError):
        if record.read_bytes() == _checksums(files):
            return True
    warnings.warn(f"the compile cache's entry {record.parent} is damaged, and is made again", stacklevel=3)
    return False


class Traces:
    """The cache's entries for stored traces. Ranks that trace at once do not wait for each other."""

    @staticmethod
    def read(key: str) -> bytes | None:
        with cache_entry(key) as folder:
            return (folder / "trace").read_bytes() if is_sealed([folder / "trace"]) else None

    @staticmethod
    def write(key: str, data: bytes) -> None:
        with cache_entry(key) as folder:
            with replacing(folder / "trace") as partial:
                partial.write_bytes(data)
            seal([folder / "trace"])
