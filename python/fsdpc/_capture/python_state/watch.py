"""Finds the Python state that a trace reads, and undoes what it writes.

A profiler hook sees each function just before it first runs. The names in its bytecode then lead from the objects that
are known so far, at first the models and the loss function, to further ones. So every object is saved before the step
can reach it, and an attribute that no running function names is never looked at.
"""

from __future__ import annotations

import argparse
import ast
import builtins
import contextlib
import contextvars
import functools
import itertools
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from gc import get_referents
from importlib import _bootstrap  # type: ignore[attr-defined]
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ...errors import CaptureError
from ..graph import Origin
from ..inventory import Inventory
from . import holders
from .bytecode import READ, Path, Use, is_standard, is_watched, names_in
from .holders import MISSING, Contents, Holder, Namespace, Place, differing, is_numpy, is_plain
from .numbers import Number, user_line
from .unknowns import is_unrepeatable

Snapshot = dict[Holder, Contents]

_TABLES = ("_parameters", "_buffers")
_BUILTINS = vars(builtins)
_IMPORT = _bootstrap._find_and_load.__code__
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_LRU_CACHE = type(functools.cache(id))
# Python's own objects whose attributes are the user's. Their methods are not watched, so some are read whole.
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local, types.FunctionType, _LRU_CACHE)
_READ_WHOLE = (UserDict, UserList, ChainMap, functools.partialmethod, functools.cached_property)
# Python's own objects that cannot change, with the attributes that lead on.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _LRU_CACHE: ("__wrapped__",),
}
_VIEWS = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}


class Tuple(holders.Elements):
    """Putting an item into a tuple puts a new tuple where the old one was found."""

    found_at: Place | None = None

    def put(self, key: Any, value: Any) -> None:
        if self.found_at is not None and type(self.target) is tuple:
            holder, own_key = self.found_at
            now = holder.get(own_key)
            items = [value if at == key else item for at, item in enumerate(now)]
            holder.put(own_key, self.target if all(map(lambda a, b: a is b, items, self.target)) else tuple(items))

    def live_keys(self) -> None:
        return None


class paused:
    """No code of the user's runs in the block, which is faster without the profiler hook and the patched builtins."""

    def __enter__(self) -> None:
        hook = sys.getprofile()
        self._watch = hook.__self__ if type(hook) is types.MethodType and type(hook.__self__) is Watch else None
        if self._watch is not None:
            self._watch.stop()

    def __exit__(self, *_: object) -> None:
        if self._watch is not None:
            self._watch.start()


def _holds_stand_in(value: object, depth: int = 5) -> bool:
    if type(value) in (FakeTensor, Number, torch.SymInt):
        return True
    if depth == 0 or isinstance(value, type | types.ModuleType | types.FunctionType):
        return False
    return any(_holds_stand_in(item, depth - 1) for item in get_referents(value))


def count_of(counter: Any) -> tuple[Any, Any]:
    """The next value and the step of an `itertools.count`, which stays where it is."""
    value, step, *_ = *ast.literal_eval(repr(counter).removeprefix("count").replace(")", ",)")), 1
    return value, step


class Watch:
    """Serves any number of runs of one step, which all start from the same state."""

    def __init__(self, inventory: Inventory, loss_fn: object) -> None:
        self.holders: list[Holder] = []
        # By the id of an object: its holders, and the places in which it was found.
        self.holders_of: dict[int, list[Holder]] = {}
        self.found_at: dict[int, set[Place]] = defaultdict(set)
        # The attributes that the step loads, on whatever object.
        self.names: dict[str, set[Path]] = {}
        # Gives the next value of an `itertools.count`, with its label.
        self.next_count: Callable[[Any, str], Any] = lambda counter, _: count_of(counter)[0]
        # Is told of each place that the step may read, before it can.
        self._on_read: Callable[[Holder, Any], None] = lambda holder, key: None
        self._unrepeatable: list[Place] = []
        self._iterators: dict[int, str] = {}
        self._stored: set[str] = set()
        self._origins: dict[str, Origin] = {}
        self._having: dict[str, list[Holder]] = defaultdict(list)
        # By the id of their code, the functions that have not run yet.
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        # By the id of a code object, which the entry keeps alive: whether it uses the `__dict__` of an argument.
        self._entered: dict[int, tuple[types.CodeType, bool]] = {}
        self._followed: set[tuple[int, Path]] = set()
        self._pending: deque[tuple[Any, str, Path, Place | None]] = deque()
        self._alive: list[object] = []
        self._caches: list[Any] = []
        self._imports: list[Snapshot] = []
        self._own = {id(entry.tensor) for entry in inventory.parameters + inventory.buffers}
        self._hook = self._on_event
        self._patched = {name: self._noticing(name) for name in ("getattr", "hasattr", "setattr", "delattr", "vars")}
        self._patched["next"] = functools.partial(self._next, next)
        self._unpatched = {name: _BUILTINS[name] for name in self._patched}

        for path, module in inventory.modules():
            self._add_module(module, path)
        for name in ("_modules", *_TABLES):
            self._load(name, READ)
        # The trace itself registers global hooks, so they are saved before it does.
        hooks = self._globals(vars(nn.modules.module))
        for name in (name for name in hooks.saved if name.startswith("_global_")):
            self._read(hooks, name, READ)
        for entry in inventory.parameters:
            self._pending.extend((hook, f"a hook of {entry.name}", READ, None) for hook in entry.hooks)
        self._pending.append((vars(random)["_inst"], "random", READ, None))
        if numpy_random := sys.modules.get("numpy.random.mtrand"):
            self._pending.append((numpy_random._rand, "numpy.random", READ, None))
        self._pending.append((loss_fn, "loss_fn", READ, None))
        self._walk()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Whatever the block has changed, in the objects that were watched, is undone at its end."""
        try:
            yield
        finally:
            self.reset({})
            for cache in self._caches:
                if any(_holds_stand_in(item) for item in get_referents(cache)):
                    cache.cache_clear()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The user's code runs in the block."""
        other = sys.getprofile()
        self.start()
        try:
            yield
        finally:
            self.stop()
            # Before Python 3.12, cProfile's hook is an object that only its own method can install.
            if other is not None:
                sys.setprofile(other) if callable(other) else other.enable()

    def start(self) -> None:
        _BUILTINS.update(self._patched)
        sys.setprofile(self._hook)

    def stop(self) -> None:
        sys.setprofile(None)
        _BUILTINS.update(self._unpatched)

    @contextlib.contextmanager
    def substituting(self, stand_in: Callable[[Holder, Any, Any], Any]) -> Iterator[None]:
        """Each place that is read gets what `stand_in` gives for it and its value, unless that is `MISSING`."""
        replaced = []

        def substitute(holder: Holder, key: Any) -> None:
            if isinstance(holder, Namespace | holders.Items | holders.Elements) and key not in holder.ignored:
                old = holder.get(key)
                if (new := stand_in(holder, key, old)) is not MISSING:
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

    def unrepeatable(self) -> list[Place]:
        """The places with clocks, counting iterators and sources of entropy that the step may use."""
        return self._unrepeatable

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

    def is_read(self, holder: Holder, key: Any) -> bool:
        is_named = isinstance(holder, Namespace) and not isinstance(holder, holders.Globals) and key in self.names
        return holder.is_read_whole or key in holder.read or is_named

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

    def note_used(self, tensor: Tensor) -> None:
        """The step depends on the values of this real tensor."""
        if id(tensor) not in self._own:
            self.values_of(tensor, "a tensor that the step reads").read["values"] = None

    def values_of(self, tensor: Tensor, label: str) -> Holder:
        self._meet(tensor, label)
        return self.holders_of[id(tensor)][0]

    def _may_write(self, holder: Holder, key: Any, value: object) -> bool:
        """Other threads, and the trace's own patches, also change attributes."""
        if not isinstance(holder, Namespace) or key in self._stored or type(value) is FakeTensor:
            return True
        return holder.is_read_whole or holder.is_written or (not holder.is_shared and key in self.names)

    def _next(self, builtin: Callable[..., Any], iterator: Any, *default: Any) -> Any:
        """An iterator that is older than the step could not be rewound."""
        if id(iterator) not in self._iterators:
            return builtin(iterator, *default)
        label = self._iterators[id(iterator)]
        if type(iterator) is itertools.count:
            return self.next_count(iterator, label)
        raise CaptureError(
            f"{user_line()}: the step carries state to the next one in the iterator '{label}'; "
            "take its items between steps, and put them into the batch or into an attribute"
        )

    def _noticing(self, name: str) -> Callable[..., Any]:
        """A stand-in for a builtin that takes the name of an attribute as a string."""
        builtin = _BUILTINS[name]

        def noticing(*args: Any) -> Any:
            if name == "vars" and not args:
                return sys._getframe(1).f_locals
            if sys.getprofile() is self._hook and is_watched(sys._getframe(1).f_globals.get("__name__")):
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
        if id(value) in self.holders_of:
            self._pending.append((value, "", path, None))

    def _on_event(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "call":
            code = frame.f_code
            entry = self._entered.get(id(code))
            if entry is None or entry[1]:
                self._enter(frame, entry is None)
        elif event == "return" and self._imports and frame.f_code is _IMPORT:
            self._end_import()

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
            for name, paths in () if is_torch else names.opened.items():
                for path in paths:
                    # A local variable has no value yet, so only a constant key can be followed.
                    if isinstance(path[1], str):
                        self._load(path[1], READ)
                    self._open(frame.f_locals.get(name), path)
        self._walk()

    def _first_call(self, frame: types.FrameType, is_torch: bool) -> None:
        code, names = frame.f_code, names_in(frame.f_code)
        for name, line in () if is_torch else names.lines.items():
            if name not in self._origins or (name in names.stored and name not in self._stored):
                self._origins[name] = Origin("", code.co_filename, line)
        self._stored |= names.stored
        own_globals = self._globals(frame.f_globals)
        for name, paths in names.globals.items():
            for path in paths if name in own_globals.saved or name not in frame.f_builtins else ():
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
        caller = frame.f_back
        while caller is not None and is_standard(str(caller.f_globals.get("__name__"))):
            caller = caller.f_back
        if caller is not None and is_watched(caller.f_globals.get("__name__")):
            environment, key = frame.f_locals["self"], frame.f_locals["key"]
            self._pending.append((environment._data, "os.environ", (environment.encodekey(key), Use.READ), None))

    def _end_import(self) -> None:
        """What a module does when it is imported happens only once, and so must stay."""
        before = self._imports.pop()
        for holder, key in () if self._imports else self.changes(before, {each: each.contents() for each in before}):
            if isinstance(holder, holders.Elements):
                holder.saved = holder.contents()
            elif (value := holder.contents().get(key, MISSING)) is MISSING:
                holder.saved.pop(key, None)
            else:
                holder.saved[key] = value

    def _load(self, name: str, path: Path) -> None:
        paths = self.names.setdefault(name, set())
        if path not in paths:
            paths.add(path)
            for holder in self._having.get(name, ()):
                self._read(holder, name, path)

    def _read(self, holder: Holder, key: Any, path: Path) -> None:
        value = holder.saved.get(key, MISSING)
        if key in holder.ignored:
            return
        if isinstance(holder, holders.Globals) and not is_watched(holder.label) and not callable(value):
            # Of a framework's modules, only the functions are guarded.
            if isinstance(value, types.ModuleType) and not is_watched(value.__name__):
                self._pending.append((value, "", path, None))
            return
        if key not in holder.read:
            holder.read[key] = None
            if type(value) is itertools.count or (not is_plain(value) and is_unrepeatable(value)):
                self._unrepeatable.append((holder, key))
            self._on_read(holder, key)
        if value is not MISSING and not is_plain(value):
            self._pending.append((value, holder.label_of(key), path, (holder, key)))

    def _read_whole(self, holder: Holder) -> None:
        holder.is_read_whole = True
        for key in holder.saved:
            self._read(holder, key, READ)

    def _walk(self) -> None:
        while self._pending:
            value, label, path, place = self._pending.popleft()
            if is_plain(value) or type(value) in (FakeTensor, Number):
                continue
            if place is not None:
                self.found_at[id(value)].add(place)
            if (id(value), path) in self._followed:
                continue
            self._followed.add((id(value), path))
            self._meet(value, label)
            for holder in self.holders_of[id(value)]:
                if isinstance(holder, Tuple):
                    holder.found_at = holder.found_at or place
                self._follow(holder, path)

    def _follow(self, holder: Holder, path: Path) -> None:
        if isinstance(holder, holders.GeneratorState):
            return
        if isinstance(holder, Namespace):
            if path[0] is not Use.VARS or type(holder) is not holders.Attributes:
                return
            path, is_by_key = path[1:], True
        else:
            is_by_key = is_standard(type(holder.target).__module__)
        if isinstance(holder, holders.TensorValues):
            holder.read["layout"] = None
        elif is_by_key and path[0] is Use.WRITE and not isinstance(holder, holders.Array):
            holder.is_written = True
        elif is_by_key and isinstance(holder, holders.Items | Namespace) and not isinstance(path[0], Use):
            self._read(holder, path[0], path[1:])
        else:
            self._read_whole(holder)

    def _add(self, owner: object, holder: Holder) -> Holder:
        self.holders.append(holder)
        self.holders_of.setdefault(id(owner), []).append(holder)
        return holder

    def _follow_names(self, holder: Holder) -> None:
        for key, value in holder.saved.items():
            self._having[key].append(holder)
            # Python calls special methods without naming them.
            is_special = type(value) is types.FunctionType and isinstance(key, str) and key.startswith("__")
            for path in (READ,) if is_special else self.names.get(key, ()):
                self._read(holder, key, path)

    def _globals(self, names: dict[str, Any]) -> Holder:
        found = (each for each in self.holders_of.get(id(names), ()) if isinstance(each, holders.Globals))
        return next(found, None) or self._add(names, holders.Globals(names, str(names.get("__name__", ""))))

    def _add_module(self, module: nn.Module, path: str) -> None:
        attributes = self._add(module, holders.Attributes(module, path))
        # The trainer reads the modes itself, and stand-ins take the place of the models' own tensors.
        attributes.ignored, attributes.unguarded = _TABLES, ("training",)
        attributes.read.update(dict.fromkeys(_TABLES))
        self._follow_names(attributes)
        self._pending.append((type(module), "", READ, None))
        for name in (name for name in _TABLES if isinstance(vars(module)[name], dict)):
            table = self._add(module, holders.Table(module, path, name))
            table.ignored = {key for key, tensor in table.saved.items() if id(tensor) in self._own}
            self._read_whole(table)
            for key in table.ignored if name == "_parameters" else ():
                table.read[key] = None
                self._meet(table.saved[key], table.label_of(key))

    def _meet(self, value: Any, label: str) -> None:
        """Saves an object that has not been seen before, and queues what it leads to."""
        if id(value) in self.holders_of:
            return
        self.holders_of[id(value)] = []
        self._alive.append(value)
        kind = type(value)
        if issubclass(kind, type):
            self._pending.extend((base, "", READ, None) for base in value.__bases__)
            if is_watched(value.__module__):
                self._follow_names(self._add(value, holders.ClassAttributes(value, value.__name__)))
            return
        if issubclass(kind, types.ModuleType):
            self._follow_names(self._globals(object.__getattribute__(value, "__dict__")))
            return
        if container := self._container(value, label):
            self._add(value, container)
        self._pending.extend((inner, label, READ, None) for inner in self._inside(value))
        if kind is types.FunctionType:
            self._meet_function(value)
        elif kind is _LRU_CACHE:
            self._caches.append(value)
        elif hasattr(kind, "__next__") and not is_watched(kind.__module__):
            self._iterators[id(value)] = label
        if not is_standard(str(kind.__module__)) or issubclass(kind, (*_NAMESPACES, *_READ_WHOLE)):
            self._meet_attributes(value, label)

    def _container(self, value: Any, label: str) -> Holder | None:
        kinds: dict[type, type[Holder]] = {
            dict: holders.Items,
            list: holders.Elements,
            deque: holders.Elements,
            tuple: Tuple,
            set: holders.Members,
            contextvars.ContextVar: holders.ContextVariable,
        }
        if id(value) not in self._own:
            kinds[Tensor] = holders.TensorValues
        if holders.is_generator(value) and not isinstance(value, random.SystemRandom):
            return holders.GeneratorState(value, label)
        if is_numpy(value, "ndarray") and not is_numpy(value, "memmap"):
            return holders.Array(value, label)
        return next((holder(value, label) for kind, holder in kinds.items() if issubclass(type(value), kind)), None)

    def _inside(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, weakref.ref):
            return [value()]
        if kind in _VIEWS:
            return get_referents(value)
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                return [value.__repr__.__self__]
        names = next((names for base, names in _WRAPPERS.items() if issubclass(kind, base)), ())
        return [inner for name in names if not isinstance(inner := getattr(value, name), types.ModuleType)]

    def _meet_attributes(self, value: Any, label: str) -> None:
        kind = type(value)
        if kind.__module__.startswith(("sympy", "numpy")):
            return
        self._pending.append((kind, "", READ, None))
        if slots := holders.Fields.slots_of(kind):
            self._follow_names(self._add(value, holders.Fields(value, label, slots)))
        if issubclass(kind, threading.local):
            attributes = self._add(value, holders.ThreadLocals(value, label))
        elif kind.__dictoffset__:
            attributes = self._add(value, holders.Attributes(value, label))
        else:
            return
        self._follow_names(attributes)
        # Its own `__getattribute__` may look under any other name.
        if issubclass(kind, _READ_WHOLE) or type(kind.__getattribute__) is types.FunctionType:
            self._read_whole(attributes)

    def _meet_function(self, function: types.FunctionType) -> None:
        if not is_watched(function.__globals__.get("__name__")):
            # A framework's decorator, such as `torch.no_grad()`, may hold a function of the user's.
            for cell in function.__closure__ or ():
                inner = holders.Cell(cell, "").get("")
                self._pending.append((inner if callable(inner) else None, function.__name__, READ, None))
        elif id(function.__code__) in self._entered:
            self._read_closure(function)
        else:
            self._functions[id(function.__code__)].append(function)

    def _read_closure(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.holders_of:
                self._add(cell, holders.Cell(cell, name))
            for path in names_in(code).cells.get(name, ()):
                self._read(self.holders_of[id(cell)][0], name, path)
        if function.__defaults__ or function.__kwdefaults__:
            self._read_whole(self._add(function, holders.Fields(function, function.__name__, _DEFAULTS)))
