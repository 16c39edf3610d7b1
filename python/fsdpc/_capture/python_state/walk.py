"""Goes from the models and the loss function to the objects that the step's code can reach by the names it uses."""

from __future__ import annotations

import argparse
import array
import configparser
import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import queue
import random
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable
from gc import get_referents
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ..._model.inventory import Inventory, refuse_torchscript
from . import holders
from .bytecode import READ, Path, Use, is_standard, is_watched, names_in
from .holders import MISSING, Holder, Namespace, Place, Tuple, is_numpy, is_plain
from .numbers import Number
from .unknowns import is_unrepeatable

_TABLES = ("_parameters", "_buffers")
_LRU_CACHE = type(functools.cache(id))
# Python's own objects whose attributes are the user's. Their methods are not watched, so some are read whole.
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local, types.FunctionType, _LRU_CACHE)
_READ_WHOLE = (
    *(UserDict, UserList, ChainMap, functools.partialmethod, functools.cached_property),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet),
    *(configparser.RawConfigParser, configparser.SectionProxy, queue.Queue, threading.Event, SynchronizedBase),
)
_MAX_CACHED_RESULTS = 16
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
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}
# A writable memmap of up to this size is compared in every step, like any array.
_MAX_MAPPED_BYTES = 16 << 20


def _is_unguarded(value: Any) -> bool:
    kind = type(value)
    if is_numpy(value, "memmap"):
        return bool(value.flags.writeable and value.nbytes > _MAX_MAPPED_BYTES)
    if kind is types.GeneratorType:
        return value.gi_frame is not None
    return hasattr(kind, "__next__") and not callable(value) and not is_watched(kind.__module__)


class Walk:
    """Saves each object when it is met. The attributes that are named in `expected` count as read from the start."""

    def __init__(self, inventory: Inventory, loss_fn: object, expected: Iterable[str]) -> None:
        self.holders: list[Holder] = []
        # By the id of an object: its holders, and the places in which it was found.
        self.holders_of: dict[int, list[Holder]] = {}
        self.found_at: dict[int, set[Place]] = defaultdict(set)
        # The attributes that the step loads, on whatever object.
        self.names: dict[str, set[Path]] = {}
        # This is told of each place that the step may read, before it can.
        self._on_read: Callable[[Holder, Any], None] = lambda holder, key: None
        self._unrepeatable: list[Place] = []
        self._caches: list[holders.CachedResults] = []
        self._files: set[str | bytes] = set()
        # By id, the labels of the iterators and the large memmaps that have been met.
        self._labels_of_unguarded: dict[int, str] = {}
        # By an attribute's name, the holders that have one.
        self._having: dict[str, list[Holder]] = defaultdict(list)
        # By the id of a code object, which the entry keeps alive: whether it uses the `__dict__` of an argument.
        self._entered: dict[int, tuple[types.CodeType, bool]] = {}
        # By the id of their code, the functions that have not run yet.
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        # Each entry has an object, its label, the use that is made of it, and the place that holds it.
        self._pending: deque[tuple[Any, str, Path, Place | None]] = deque()
        self._followed: set[tuple[int, Path]] = set()
        # The objects that have been met are held, so that no other takes their ids.
        self._alive: list[object] = []
        self._own = {id(entry.tensor) for entry in inventory.parameters + inventory.buffers}

        for path, module in inventory.modules():
            self._add_module(module, path)
        for name in ("_modules", *_TABLES, *expected):
            self._load(name, READ)
        # The trace itself registers global hooks, so they are saved before it does.
        hooks = self._globals(vars(nn.modules.module))
        for name in (name for name in hooks.saved if name.startswith("_global_")):
            self._read(hooks, name, READ)
        for entry in inventory.parameters:
            self._pending.extend((hook, f"a hook of {entry.name}", READ, None) for hook in entry.hooks)
        self._pending.append((vars(random)["_inst"], "random", READ, None))
        if numpy := sys.modules.get("numpy"):
            self._pending.append((numpy.random.mtrand._rand, "numpy.random", READ, None))
        self._pending.append((loss_fn, "loss_fn", READ, None))
        self._walk()

    def is_read(self, holder: Holder, key: Any) -> bool:
        is_named = isinstance(holder, Namespace) and not isinstance(holder, holders.Globals) and key in self.names
        return holder.is_read_whole or key in holder.read or is_named

    def places_read(self) -> dict[Place, None]:
        """Those that hold a plain value, in order."""
        return {
            (holder, key): None
            for holder in self.holders
            for key in holder.read
            if is_plain(holder.saved.get(key, MISSING))
        }

    def adopt(self, places: Iterable[Place]) -> None:
        """Watches the objects that a step has put into these places too."""
        for holder, key in places:
            holder.read[key] = None
            for path in self.names.get(key, (READ,)) if isinstance(holder, Namespace) else (READ,):
                self._pending.append((holder.get(key), holder.label_of(key), path, None))
        self._walk()

    def can_substitute(self, holder: Holder) -> bool:
        """Whether every way to the holder's items leads to the stand-ins that are put into it."""
        if not isinstance(holder, Tuple):
            return True
        parents = [parent for parent, _ in self.found_at.get(id(holder.target), ())]
        return type(holder.target) is tuple and len(parents) == 1 and not isinstance(parents[0], Tuple)

    def note_used(self, tensor: Tensor) -> None:
        """The step depends on the values of this real tensor."""
        if id(tensor) not in self._own:
            self.values_of(tensor, "a tensor that the step reads").read["values"] = None

    def note_file(self, path: str | bytes) -> None:
        if path not in self._files:
            self._files.add(path)
            self._add(self, holders.FileStamp(path, os.fsdecode(path))).read["stamp"] = None

    def read_caches(self) -> None:
        """A cached function does not run, so what it has returned is watched in its place."""
        for cache in self._caches:
            self._read_cache(cache)
        self._walk()

    def _read_cache(self, cache: holders.CachedResults) -> None:
        results = cache.results()[:_MAX_CACHED_RESULTS] if is_watched(getattr(cache.target, "__module__", "")) else []
        cache.read = dict.fromkeys(map(id, results))
        self._alive += results
        self._pending.extend((result, cache.label, READ, None) for result in results)

    def is_used(self, value: object) -> bool:
        """Whether it is a real tensor on whose values the step depends."""
        found = self.holders_of.get(id(value), ())
        return any(isinstance(holder, holders.TensorValues) and "values" in holder.read for holder in found)

    def values_of(self, tensor: Tensor, label: str) -> Holder:
        self._meet(tensor, label)
        return self.holders_of[id(tensor)][0]

    def unrepeatable(self) -> list[Place]:
        """The places with clocks, counting iterators and sources of entropy that the step may use."""
        return self._unrepeatable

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
            if _is_unguarded(value):
                self._meet(value, holder.label_of(key))
            self._on_read(holder, key)
        if value is not MISSING and not is_plain(value):
            self._pending.append((value, holder.label_of(key), path, (holder, key)))

    def _read_whole(self, holder: Holder, path: Path = READ) -> None:
        holder.is_read_whole = True
        for key in holder.saved:
            self._read(holder, key, path)

    def _walk(self) -> None:
        while self._pending:
            value, label, path, place = self._pending.popleft()
            if value is MISSING or is_plain(value) or type(value) in (FakeTensor, Number):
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
        elif is_by_key and path[0] is Use.WRITE and not isinstance(holder, holders.Opaque):
            holder.is_written = True
        elif path[0] is Use.VARS and isinstance(holder, holders.Items | holders.Elements):
            self._read_whole(holder, path)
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
        # Stand-ins take the place of the models' own tensors.
        attributes.ignored, attributes.is_of_model = _TABLES, True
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
        refuse_torchscript(value, label)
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
            self._caches.append(holders.CachedResults(value, f"{label}()"))
            self.holders.append(self._caches[-1])
            self._read_cache(self._caches[-1])
        elif _is_unguarded(value):
            self._labels_of_unguarded[id(value)] = label
        if not is_standard(str(kind.__module__)) or issubclass(kind, (*_NAMESPACES, *_READ_WHOLE)):
            self._meet_attributes(value, label)

    def _container(self, value: Any, label: str) -> Holder | None:
        kinds: dict[type, type[Holder]] = {
            dict: holders.Items,
            list: holders.Elements,
            deque: holders.Elements,
            tuple: Tuple,
            set: holders.Members,
            bytearray: holders.Bytes,
            array.array: holders.Bytes,
            ctypes._SimpleCData: holders.Bytes,
            ctypes.Array: holders.Bytes,
            contextvars.ContextVar: holders.ContextVariable,
        }
        if id(value) not in self._own:
            kinds[Tensor] = holders.TensorValues
        if holders.is_generator(value) and not isinstance(value, random.SystemRandom):
            return holders.GeneratorState(value, label)
        if is_numpy(value, "memmap") and (_is_unguarded(value) or not value.flags.writeable):
            return None
        if is_numpy(value, "ndarray"):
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
        # Its own `__getattribute__` may look under any other name, and pydantic reads its models in native code.
        is_open = type(kind.__getattribute__) is types.FunctionType or hasattr(kind, "__pydantic_serializer__")
        if is_open or issubclass(kind, _READ_WHOLE):
            self._read_whole(attributes)

    def _meet_function(self, function: types.FunctionType) -> None:
        if not is_watched(function.__globals__.get("__name__")):
            # A framework's decorator, such as `torch.no_grad()`, may hold a function of the user's.
            for cell in function.__closure__ or ():
                inner = holders.Cell(cell, "").get("")
                self._pending.append((inner if callable(inner) else None, function.__name__, READ, None))
            return
        # Python has read the defaults by the time that the hook sees a call.
        if function.__defaults__ or function.__kwdefaults__:
            self._read_whole(self._add(function, holders.Fields(function, function.__name__, _DEFAULTS)))
        if id(function.__code__) in self._entered:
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
