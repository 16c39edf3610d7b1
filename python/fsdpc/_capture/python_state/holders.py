"""One interface to whatever holds Python values: objects, classes, modules, containers and closures."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import operator
import os
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from gc import get_referents
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor

from ..._support.device import raw_bytes

MISSING: Any = object()
Contents = dict[Any, Any]
# A function and two arguments. Calling it gives an item's present value, without running any Python code.
Access = tuple[Callable[[Any, Any], Any], Any, Any]

_PLAIN = (bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size, type(None))


@functools.lru_cache(maxsize=1024)
def _numpy_classes(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if str(base.__module__).startswith("numpy"))


def is_numpy(value: object, *kinds: str) -> bool:
    """Whether one of the value's classes is NumPy's of such a name. NumPy need not be installed."""
    kind: Any = type(value)
    return not _numpy_classes(kind).isdisjoint(kinds)


def is_number(value: object) -> bool:
    return type(value) in (int, float) or is_numpy(value, "floating", "integer")


def is_generator(value: object) -> bool:
    return issubclass(type(value), random.Random) or is_numpy(value, "RandomState", "Generator")


def is_plain(value: object) -> bool:
    """Whether it is immutable and holds nothing."""
    return type(value) in _PLAIN or is_numpy(value, "generic")


def is_same(first: Any, second: Any) -> bool:
    """Whether no code can tell them apart, except by their addresses."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    # Unlike `==`, this tells 0.0 from -0.0, and finds NaN equal to itself.
    return is_plain(first) and (repr(first) == repr(second) if is_number(first) else bool(first == second))


def differing(before: Contents, after: Contents) -> list[Any]:
    keys = {**before, **after}
    return [key for key in keys if not is_same(before.get(key, MISSING), after.get(key, MISSING))]


class Holder:
    """A view of `target` as keys and values. `saved` is what it held before the step."""

    # Whether it is shared by the whole process, so that a change which the step's code does not spell out is not its.
    is_shared = False

    def __init__(self, target: Any, label: str) -> None:
        self.target, self.label = target, label
        self.saved = self.contents()
        # The keys that the step may read, in order of discovery. A key may be absent.
        self.read: dict[Any, None] = {}
        # Whether the step may read any key, and their order.
        self.is_read_whole = False
        # Whether the step may write any key.
        self.is_written = False
        # The keys that something else follows.
        self.ignored: Collection[Any] = ()
        # Whether it has the attributes of a module of one of the models.
        self.is_of_model = False

    def contents(self) -> Contents:
        raise NotImplementedError

    def access(self, key: Any) -> Access:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        """`MISSING` deletes."""
        raise NotImplementedError

    def live_keys(self) -> Collection[Any] | None:
        """Something that can be iterated again and again, and shows when items come or go."""
        return None

    def get(self, key: Any) -> Any:
        function, target, argument = self.access(key)
        try:
            return function(target, argument)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def reset(self, contents: Contents, keys: Iterable[Any]) -> None:
        """Gives these keys the values that they have in `contents`."""
        for key in keys:
            self.put(key, contents.get(key, MISSING))

    def label_of(self, key: Any) -> str:
        return f"{self.label}.{key}" if self.label and not self.label.endswith("/") else f"{self.label}{key}"


class Items(Holder):
    """A dict. A subclass's own methods are bypassed, since they may forbid or redirect changes."""

    def _base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict

    def contents(self) -> Contents:
        # Some subclasses of OrderedDict write past its list of keys.
        return {key: dict.__getitem__(self.target, key) for key in (*self.live_keys(), *dict.keys(self.target))}

    def access(self, key: Any) -> Access:
        return dict.get, self.target, key

    def get(self, key: Any) -> Any:
        return dict.get(self.target, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base().__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            self._base().__delitem__(self.target, key)

    def live_keys(self) -> Collection[Any]:
        keys: Collection[Any] = self._base().keys(self.target)
        return keys if type(self.target) is OrderedDict else dict.keys(self.target)

    def reset(self, contents: Contents, keys: Iterable[Any]) -> None:
        super().reset(contents, keys)
        present = list(self._base().keys(self.target)) if type(self.target) in (dict, OrderedDict) else []
        if present != list(contents) and set(present) == set(contents):
            for key in contents:
                self.target[key] = self.target.pop(key)

    def label_of(self, key: Any) -> str:
        name, dot, table = self.label.rpartition(".")
        if table in ("_modules", "_parameters", "_buffers"):
            return f"{name}{dot}{key}"
        return f"{self.label}[{key!r}]" if is_plain(key) else f"{self.label}[...]"


class Namespace(Holder):
    """The attributes of an object. Those that the step's code names are read."""


class Attributes(Namespace):
    """An object's `__dict__`."""

    def _vars(self) -> Any:
        return object.__getattribute__(self.target, "__dict__")

    def contents(self) -> Contents:
        return dict(dict.items(self._vars()))

    def access(self, key: Any) -> Access:
        return dict.get, self._vars(), key

    def get(self, key: Any) -> Any:
        return dict.get(self._vars(), key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            dict.pop(self._vars(), key, None)
        else:
            dict.__setitem__(self._vars(), key, value)

    def live_keys(self) -> Collection[Any] | None:
        return dict.keys(self._vars())


class ThreadLocals(Attributes):
    def _vars(self) -> Any:
        return vars(self.target)


class Globals(Attributes):
    """`target` is a module's dict."""

    is_shared = True

    def _vars(self) -> Any:
        return self.target

    def live_keys(self) -> None:
        return None

    def label_of(self, key: Any) -> str:
        return str(key) if self.label == "__main__" else super().label_of(key)


class Table(Attributes):
    """A module's `_buffers` or `_parameters`, which is another dict during a trace."""

    def __init__(self, module: torch.nn.Module, label: str, name: str) -> None:
        self._name = name
        super().__init__(module, label)

    def _vars(self) -> Any:
        return vars(self.target)[self._name]


class ClassAttributes(Namespace):
    is_shared = True

    def contents(self) -> Contents:
        return dict(vars(self.target))

    def access(self, key: Any) -> Access:
        return operator.getitem, vars(self.target), key

    def put(self, key: Any, value: Any) -> None:
        type.__delattr__(self.target, key) if value is MISSING else type.__setattr__(self.target, key, value)

    def live_keys(self) -> Collection[Any]:
        names: Mapping[str, Any] = vars(self.target)
        return names.keys()


class Fields(Namespace):
    """Attributes that descriptors keep, such as `__slots__`, a cell's contents and a function's defaults."""

    def __init__(self, target: Any, label: str, descriptors: Mapping[str, Any]) -> None:
        self._descriptors = descriptors
        super().__init__(target, label)

    @staticmethod
    def slots_of(kind: type) -> dict[str, Any]:
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}

    def contents(self) -> Contents:
        return {key: value for key in self._descriptors if (value := self.get(key)) is not MISSING}

    def access(self, key: Any) -> Access:
        return self._descriptors[key].__get__, self.target, type(self.target)

    def get(self, key: Any) -> Any:
        return super().get(key) if key in self._descriptors else MISSING

    def put(self, key: Any, value: Any) -> None:
        descriptor = self._descriptors[key]
        descriptor.__delete__(self.target) if value is MISSING else descriptor.__set__(self.target, value)


class Cell(Fields):
    def __init__(self, cell: Any, label: str) -> None:
        super().__init__(cell, label, {label: vars(type(cell))["cell_contents"]})

    def label_of(self, key: Any) -> str:
        return self.label


class ContextVariable(Holder):
    def contents(self) -> Contents:
        return {"value": self.get("value")}

    def access(self, key: Any) -> Access:
        return type(self.target).get, self.target, None

    def put(self, key: Any, value: Any) -> None:
        self.target.set(value)

    def get(self, key: Any) -> Any:
        return self.target.get(None)


class Elements(Holder):
    """A list or a deque."""

    def _base(self) -> Any:
        return next(base for base in (list, deque, tuple) if isinstance(self.target, base))

    def contents(self) -> Contents:
        return dict(enumerate(self._base().__iter__(self.target)))

    def access(self, key: Any) -> Access:
        return self._base().__getitem__, self.target, key

    def put(self, key: Any, value: Any) -> None:
        self._base().__setitem__(self.target, key, value)

    def live_keys(self) -> Collection[Any] | None:
        elements: Collection[Any] = self.target
        return elements

    def reset(self, contents: Contents, keys: Iterable[Any]) -> None:
        if list(keys):
            self._base().clear(self.target)
            self._base().extend(self.target, [item for item in contents.values() if item is not MISSING])

    def label_of(self, key: Any) -> str:
        return f"{self.label}[{key}]"


class Tuple(Elements):
    """Putting an item into a tuple puts a new tuple where the old one was found."""

    found_at: Place | None = None

    def put(self, key: Any, value: Any) -> None:
        if self.found_at is not None and type(self.target) is tuple:
            holder, own_key = self.found_at
            now = holder.get(own_key)
            items = [value if at == key else item for at, item in enumerate(now)]
            holder.put(own_key, self.target if all(map(operator.is_, items, self.target)) else tuple(items))

    def live_keys(self) -> None:
        return None


class Members(Holder):
    """A set."""

    def contents(self) -> Contents:
        return {member: member for member in set.__iter__(self.target)}

    def access(self, key: Any) -> Access:
        return set.__contains__, self.target, key

    def put(self, key: Any, value: Any) -> None:
        (set.discard if value is MISSING else set.add)(self.target, key)

    def live_keys(self) -> Collection[Any]:
        members: Collection[Any] = self.target
        return members

    def label_of(self, key: Any) -> str:
        return self.label


class Opaque(Holder):
    """Something whose contents are no Python objects, so that `get` describes them anew each time."""

    def label_of(self, key: Any) -> str:
        return self.label


class Array(Opaque):
    """The layout and the bytes of a NumPy array."""

    def contents(self) -> Contents:
        return {"values": self.get("values")}

    def get(self, key: Any) -> Any:
        return self.target.dtype.str, self.target.shape, self.target.tobytes()

    def put(self, key: Any, value: Any) -> None:
        dtype, shape, data = value
        with contextlib.suppress(ValueError):
            self.target[...] = type(self.target.view().__array__())(shape, dtype, data)


class Bytes(Opaque):
    """A bytearray, an `array.array`, or a value of ctypes as `multiprocessing.Value` holds one."""

    def contents(self) -> Contents:
        return {"values": self.get("values")}

    def get(self, key: Any) -> Any:
        return bytes(self.target)

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.target, array.array):
            self.target[:] = array.array(self.target.typecode, value)
        elif isinstance(self.target, bytearray):
            self.target[:] = value
        else:
            ctypes.memmove(ctypes.addressof(self.target), value, len(value))


class GeneratorState(Holder):
    """A generator of `random` or NumPy."""

    def contents(self) -> Contents:
        return {"state": self.get("state")}

    def get(self, key: Any) -> Any:
        generator = self.target
        if isinstance(generator, random.Random):
            return pickle.dumps(generator.getstate())
        is_legacy = is_numpy(generator, "RandomState")
        return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)

    def put(self, key: Any, value: Any) -> None:
        generator, state = self.target, pickle.loads(value)
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif is_numpy(generator, "RandomState"):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state

    def label_of(self, key: Any) -> str:
        return self.label


class TensorValues(Opaque):
    """A real tensor that is neither a parameter nor a buffer of the models. A trace cannot write it."""

    def contents(self) -> Contents:
        return {}

    def get(self, key: Any) -> Any:
        tensor: Tensor = self.target
        with torch._C.DisableTorchFunction():
            if key == "layout":
                return tensor.dtype, () if tensor.is_nested else tuple(tensor.shape), tensor.requires_grad
            return raw_bytes(tensor) if tensor.layout == torch.strided and not tensor.is_meta else None


class FileStamp(Opaque):
    """The size and the time of a file that the step reads. `target` is its path."""

    def contents(self) -> Contents:
        return {}

    def get(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            status = os.stat(self.target)
            return status.st_size, status.st_mtime_ns
        return None


class CachedResults(Opaque):
    """Whether a `functools.lru_cache` still has each result, by its id."""

    def contents(self) -> Contents:
        return {}

    def get(self, key: Any) -> Any:
        return key in map(id, self.results())

    def results(self) -> list[Any]:
        # Only the collector's traversal shows them. A bounded cache gives its keys and results first.
        referents, info = get_referents(self.target), self.target.cache_info()
        if info.maxsize is not None:
            return referents[2 : 1 + 3 * info.currsize : 3]
        table = next(each for each in referents if type(each) is dict and each is not vars(self.target))
        return list(table.values())


Place = tuple[Holder, Any]
