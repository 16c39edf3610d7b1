"""Finds the Python state that a trace reads, and undoes what it writes.

A profiler hook sees each function just before it first runs. The names in its bytecode then lead from the objects that
are known so far, at first the models and the loss function, to further ones. So every object is saved before the step
can reach it, and an attribute that no running function names is never looked at.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import io
import itertools
import os
import re
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from gc import get_referents
from importlib import _bootstrap
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..._model.inventory import Inventory
from ...errors import CaptureError
from ..graph import Origin
from . import holders
from .bytecode import READ, Path, Use, is_standard, is_watched, names_in
from .holders import MISSING, Contents, Holder, Namespace, Place, Tuple, differing
from .numbers import Number, user_line
from .unguarded import LargeMapping, OlderIterator
from .walk import Walk

Snapshot = dict[Holder, Contents]

_BUILTINS = vars(builtins)
_IMPORT = vars(_bootstrap)["_find_and_load"].__code__
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__


class paused:
    """No code of the user's runs in the block, which is faster without the profiler hook and the patched builtins."""

    def __enter__(self) -> None:
        hook = sys.getprofile()
        owner = hook.__self__ if type(hook) is types.MethodType else None
        self._watch = owner if isinstance(owner, Watch) else None
        if self._watch is not None:
            self._watch.stop()

    def __exit__(self, *_: object) -> None:
        if self._watch is not None:
            self._watch.start()


def holds_stand_in(value: object, depth: int = 5) -> bool:
    if type(value) in (FakeTensor, Number, torch.SymInt):
        return True
    if depth == 0 or isinstance(value, type | types.ModuleType | types.FunctionType):
        return False
    return any(holds_stand_in(item, depth - 1) for item in get_referents(value))


def _is_called_by_user(caller: types.FrameType | None) -> bool:
    """Directly, or through the standard library."""
    while caller is not None and is_standard(str(caller.f_globals.get("__name__"))):
        caller = caller.f_back
    return caller is not None and is_watched(caller.f_globals.get("__name__"))


def _count_of(counter: Any) -> tuple[Any, Any]:
    """The next value and the step of an `itertools.count`, which stays where it is."""
    arguments = ast.literal_eval(repr(counter).removeprefix("count").replace(")", ",)"))
    return arguments[0], arguments[1] if arguments[1:] else 1


class Watch(Walk):
    """Serves any number of runs of one step, which all start from the same state."""

    def __init__(self, inventory: Inventory, loss_fn: object, expected: Iterable[str]) -> None:
        super().__init__(inventory, loss_fn, expected)
        # This gives a stand-in for an item of an `itertools.count`, from the item, the step and the label.
        self.counted: Callable[[Any, Any, str], Any] = lambda item, step, label: item
        # By the id of a module's globals: stand-ins for some builtins in that module.
        self.builtins: dict[int, Mapping[str, Any]] = {}
        # Whether the run has made-up values, which must reach no file.
        self.is_muted = False
        # By an iterator's id, how many items the present run has taken.
        self._taken: Counter[int] = Counter()
        # The attributes and the variables that the step's code assigns.
        self._stored: set[str] = set()
        self._origins: dict[str, Origin] = {}
        # For each import that is under way, what the objects held at its start.
        self._imports: list[Snapshot] = []
        self._hook = self._on_event
        self._patched = {name: self._noticing(name) for name in ("getattr", "hasattr", "setattr", "delattr", "vars")}
        self._patched["next"] = functools.partial(self._next, next)
        self._patched["open"] = functools.partial(self._open_file, open)
        self._unpatched = {name: _BUILTINS[name] for name in self._patched}

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Whatever the block has changed, in the objects that were watched, is undone at its end."""
        try:
            yield
        finally:
            self.reset({})
            for cache in self._caches:
                if any(holds_stand_in(item) for item in get_referents(cache.target)):
                    cache.target.cache_clear()
            self.read_caches()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The user's code runs in the block."""
        other = sys.getprofile()
        self._taken.clear()
        self.start()
        try:
            yield
            if sys.getprofile() is not self._hook:
                raise CaptureError(
                    "the step replaces Python's profiler hook, so what it reads is not known; profile outside it"
                )
        finally:
            self.stop()
            # Before Python 3.12, cProfile's hook is an object that only its own method can install.
            if other is not None:
                sys.setprofile(other) if callable(other) else other.enable()

    def start(self) -> None:
        _BUILTINS.update(self._patched)
        vars(io)["open"] = self._patched["open"]
        sys.setprofile(self._hook)

    def stop(self) -> None:
        sys.setprofile(None)
        _BUILTINS.update(self._unpatched)
        vars(io)["open"] = self._unpatched["open"]

    @contextlib.contextmanager
    def substituting(self, stand_in: Callable[[Holder, Any, Any], Any]) -> Iterator[None]:
        """Each place that is read gets what `stand_in` gives for it and its value, unless that is `MISSING`.

        What cannot be guarded gets a stand-in in any case.
        """
        replaced = []

        def substitute(holder: Holder, key: Any) -> None:
            if isinstance(holder, Namespace | holders.Items | holders.Elements) and key not in holder.ignored:
                old = holder.get(key)
                new = self._unguarded(old) if id(old) in self._labels_of_unguarded else stand_in(holder, key, old)
                if new is MISSING and old is MISSING:
                    new = self.builtins.get(id(holder.target), {}).get(key, MISSING)
                if new is not MISSING:
                    replaced.append((holder, key, old, new))
                    holder.put(key, new)

        try:
            with mock.patch.object(self, "_on_read", substitute):
                with paused():
                    for place in [(holder, key) for holder in self.holders for key in holder.read]:
                        substitute(*place)
                yield
        finally:
            for holder, key, old, new in reversed(replaced):
                if holder.get(key) is new or isinstance(holder, Tuple):
                    holder.put(key, old)

    def snapshot(self) -> Snapshot:
        with paused():
            return {holder: holder.contents() for holder in self.holders}

    def changes(self, before: Snapshot, after: Snapshot) -> list[Place]:
        """The places that the step has written between two snapshots."""
        found: list[Place] = []
        for holder, now in after.items():
            was = before.get(holder, holder.saved)
            if len(was) == len(now) and all(now.get(key, MISSING) is value for key, value in was.items()):
                continue
            keys = (key for key in differing(was, now) if key not in holder.ignored)
            found += [(holder, key) for key in keys if self._may_write(holder, key, now.get(key))]
        return found

    def reset(self, snapshot: Snapshot) -> None:
        keys: dict[Holder, list[Any]] = defaultdict(list)
        for holder, key in self.changes(snapshot, self.snapshot()):
            keys[holder].append(key)
        for holder, changed in keys.items():
            holder.reset(snapshot.get(holder, holder.saved), changed)

    def origin_of(self, holder: Holder, key: Any) -> Origin:
        """A line of the user's that writes the place, or else one that uses it."""
        names = re.findall(r"\w+", holder.label_of(key))[::-1]
        if holder.label.endswith("_hooks"):
            names = [name for name in self._origins if re.fullmatch(r"register_\w*hook", name)] + names
        return next((self._origins[name] for name in names if name in self._origins), Origin())

    def may_register_hooks(self) -> bool:
        """Whether the user's code names a method that has backward call it."""
        names = ("register_hook", "register_prehook", "register_multi_grad_hook", "saved_tensors_hooks")
        return any(name in self._origins for name in names)

    def _may_write(self, holder: Holder, key: Any, value: object) -> bool:
        """Other threads, and the trace's own patches, also change attributes."""
        if not isinstance(holder, Namespace) or key in self._stored or type(value) is FakeTensor:
            return True
        return holder.is_read_whole or holder.is_written or (not holder.is_shared and key in self.names)

    def _next(self, builtin: Callable[..., Any], iterator: Any, *default: Any) -> Any:
        """Covers the iterators in places that can hold no stand-in, such as a function's defaults."""
        is_users = sys.getprofile() is self._hook and is_watched(sys._getframe(1).f_globals.get("__name__"))
        if not is_users or id(iterator) not in self._labels_of_unguarded:
            return builtin(iterator, *default)
        return self._take(iterator)

    def _unguarded(self, value: Any) -> Any:
        if holders.is_numpy(value, "memmap"):
            return LargeMapping(value, self._labels_of_unguarded[id(value)])
        return OlderIterator(value, self._take, self.is_muted)

    def _take(self, iterator: Any) -> Any:
        """An iterator that is older than the step could not be rewound. Other threads may use it."""
        if sys.getprofile() is not self._hook:
            return next(iterator)
        label = self._labels_of_unguarded[id(iterator)]
        if type(iterator) is itertools.count:
            first, step = _count_of(iterator)
            self._taken[id(iterator)] += 1
            return self.counted(first + step * (self._taken[id(iterator)] - 1), step, label)
        raise CaptureError(
            f"{user_line()}: the step carries state to the next one in the iterator '{label}'; "
            "take its items between steps, and put them into the batch or into an attribute"
        )

    def _open_file(self, builtin: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if sys.getprofile() is self._hook and not isinstance(file, int):
            if set(mode) & set("wax+"):
                file, mode = (os.devnull, mode.replace("x", "w")) if self.is_muted else (file, mode)
            elif not self._imports and _is_called_by_user(sys._getframe(1)):
                self.note_file(os.path.abspath(file))
        return builtin(file, mode, *rest, **options)

    def _noticing(self, name: str) -> Callable[..., Any]:
        """A stand-in for a builtin that takes the name of an attribute as a string."""
        builtin = _BUILTINS[name]

        def noticing(*args: Any) -> Any:
            if name == "vars" and not args:
                return sys._getframe(1).f_locals
            caller = sys._getframe(1).f_globals.get("__name__")
            if sys.getprofile() is self._hook and (is_watched(caller) or caller == "dataclasses"):
                with paused():
                    self._notice(name, args, sys._getframe(1))
            return builtin(*args)

        return noticing

    def _notice(self, builtin: str, args: tuple[Any, ...], frame: types.FrameType) -> None:
        if builtin == "vars":
            self._open(args[0], (Use.VARS, Use.READ))
        elif len(args) > 1 and isinstance(args[1], str):
            self._load(args[1], READ) if builtin in ("getattr", "hasattr") else self._stored.add(args[1])
            self._origins.setdefault(args[1], Origin("", frame.f_code.co_filename, frame.f_lineno))
        self._walk()

    def _open(self, value: object, path: Path) -> None:
        """An object that the step has made may be a copy of any known one of its class."""
        is_known = id(value) in self.holders_of
        for each in [value] if is_known else [other for other in self._alive if type(other) is type(value)]:
            self._pending.append((each, "", path, None))

    def _on_event(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "call":
            code = frame.f_code
            entry = self._entered.get(id(code))
            if entry is None or entry[1]:
                self._enter(frame, entry is None)
        elif event == "return" and self._imports and frame.f_code is _IMPORT:
            self._end_import(frame.f_locals["name"])

    def _enter(self, frame: types.FrameType, is_new: bool) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code is _IMPORT:
            self._imports.append({} if self._imports else self.snapshot())
        if self._imports:
            return
        if code is _READ_ENVIRONMENT:
            self._read_environment(frame)
        elif not is_watched(module):
            self._entered[id(code)] = code, False
            return
        else:
            names = names_in(code)
            is_torch = str(module).startswith("torch.")
            if is_new:
                self._entered[id(code)] = code, bool(names.opened) and not is_torch
                self._first_call(frame, is_torch)
                # Once a hook has read `f_locals`, Python writes them back over any stand-in that is put into a cell.
                self._walk()
            for name, paths in () if is_torch else names.opened.items():
                for path in paths:
                    # A local variable has no value yet, so only a constant key can be followed.
                    if isinstance(path[1], str):
                        self._load(path[1], READ)
                    if name in frame.f_locals:
                        self._open(frame.f_locals[name], path)
        self._walk()

    def _first_call(self, frame: types.FrameType, is_torch: bool) -> None:
        code, names = frame.f_code, names_in(frame.f_code)
        for name, line in () if is_torch else names.lines.items():
            if name not in self._origins or (name in names.stored and name not in self._stored):
                self._origins[name] = Origin("", code.co_filename, line)
        self._stored |= names.stored
        own_globals = self._globals(frame.f_globals)
        for name, paths in names.globals.items():
            is_followed = name in names.called_builtins and not is_torch
            for path in paths if name in own_globals.saved or name not in frame.f_builtins or is_followed else ():
                self._read(own_globals, name, path)
        for name, paths in names.attributes.items():
            for path in paths:
                self._load(name, path)
        for name in names.imports:
            package = str(frame.f_globals.get("__package__"))
            for each in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                self._pending.append((sys.modules.get(each), each, READ, None))
        for function in self._functions.pop(id(code), ()):
            self._read_closure(function)

    def _read_environment(self, frame: types.FrameType) -> None:
        if _is_called_by_user(frame.f_back):
            environment, key = frame.f_locals["self"], frame.f_locals["key"]
            self._pending.append((environment._data, "os.environ", (environment.encodekey(key), Use.READ), None))

    def _end_import(self, name: str) -> None:
        """What a module does when it is imported happens only once, and so must stay."""
        before = self._imports.pop()
        for holder, key in () if self._imports else self.changes(before, {each: each.contents() for each in before}):
            if isinstance(holder, holders.Elements):
                holder.saved = holder.contents()
            elif (value := holder.contents().get(key, MISSING)) is MISSING:
                holder.saved.pop(key, None)
            else:
                holder.saved[key] = value
        if not self._imports:
            self._pending.append((sys.modules.get(name), name, READ, None))
            self._walk()
