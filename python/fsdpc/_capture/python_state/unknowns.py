"""Stand-ins for what differs from step to step by itself: random draws, clocks and counters."""

from __future__ import annotations

import datetime
import functools
import math
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..graph import Origin
from .bytecode import is_watched
from .holders import MISSING, is_generator, is_number, is_numpy, is_plain
from .numbers import Condition, Number, Variable, fixed, user_line

# How many steps ahead a counter is tried: each of the first thousand, and then round numbers and their neighbours.
STEPS_AHEAD = sorted(
    {*range(1, 1025), *(d * 10**e + off for e in range(2, 6) for d in range(1, 101) for off in (-1, 0, 1))}
)
_SAMPLES = 2048
_CLOCKS = tuple(
    getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")
)
_FACTORIES = ("Random", "SystemRandom", "RandomState", "default_rng")
# Functions that take entropy from the system, and get no stand-in. Two steps that use them differ.
_ENTROPY = ("urandom", "randbits", "randbelow", "uuid4", "PCG64", "MT19937", "Philox", "SFC64", "SeedSequence")
_ROUTINES = ("type", "function", "method", "builtin_function_or_method", "cython_function_or_method")
_UNIT_INTERVAL = ("random", "random_sample", "rand")
_ALMOST_0, _ALMOST_1 = 2.0**-53, 1 - 2.0**-53


@dataclass(frozen=True)
class Unknown:
    """`candidates` are values that it can have in some step, in order."""

    candidates: Sequence[Any]
    origin: Origin
    # What the step does, if it depends on this.
    fault: str
    is_length: bool = False


def _name_in_library(value: object) -> str:
    """The name of a function or a class of Python's or NumPy's that has to do with random numbers; or ""."""
    if type(value).__name__ not in _ROUTINES:
        return ""
    module = str(getattr(value, "__module__", ""))
    is_library = module in ("random", "secrets", "uuid", "posix") or module.startswith("numpy.random")
    return str(getattr(value, "__name__", "")) if is_library else ""


def _generator_of(method: object) -> Any:
    owner = getattr(method, "__self__", None) if type(method).__name__ in _ROUTINES else None
    return owner if is_generator(owner) else None


def is_unrepeatable(value: object) -> bool:
    """Whether a step may get another result from it each time, though no generator's state shows that."""
    is_system = issubclass(type(_generator_of(value) or value), random.SystemRandom)
    is_clock = any(value is clock for clock in (*_CLOCKS, datetime.datetime, datetime.date))
    return is_system or is_clock or _name_in_library(value) in (*_FACTORIES, *_ENTROPY)


def _fresh(generator: Any, seed: int) -> Any:
    if isinstance(generator, random.Random):
        return random.Random(seed)
    is_legacy = is_numpy(generator, "RandomState")
    return type(generator)(seed if is_legacy else type(generator.bit_generator)(seed))


def _extremes(method: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """The ends of a uniform distribution, which samples would not find."""
    bounds = [*arguments[:2], *(options[key] for key in ("a", "b", "low", "high") if key in options)]
    if method in _UNIT_INTERVAL:
        return [_ALMOST_0, _ALMOST_1]
    if not all(map(is_number, bounds)):
        return []
    if method == "uniform":
        low, high = [*bounds, *(0.0, 1.0)[len(bounds) :]][:2]
        return [low + (high - low) * part for part in (_ALMOST_0, _ALMOST_1)]
    if method in ("randint", "randrange", "integers") and bounds and len(arguments) <= 2:
        low, high = [0, *bounds][-2:]
        return [low, max(low, high - 1)]
    return []


def _fingerprint(value: Any) -> object:
    if is_numpy(value, "ndarray"):
        return value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_fingerprint, value))
    return value if is_plain(value) else id(value)


class _Generator:
    """Stands for a generator of `random` or NumPy."""

    def __init__(self, real: Any, unknowns: Unknowns) -> None:
        self._real, self._unknowns = real, unknowns

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._real, name)
        is_method = callable(member) and not name.startswith("_")
        return functools.partial(self._unknowns.draw, self._real, name) if is_method else member


class _Factory:
    """Stands for what makes a generator. One that is given a seed draws the same in every step."""

    def __init__(self, real: Any, unknowns: Unknowns) -> None:
        self._real, self._unknowns = real, unknowns

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        made = self._real(*map(fixed, arguments), **{key: fixed(value) for key, value in options.items()})
        is_seeded = any(each is not None for each in (*arguments, *options.values()))
        return made if is_seeded and self._real is not random.SystemRandom else _Generator(made, self._unknowns)


class Unknowns:
    """Gives each unknown of a step its first or its chosen value, and collects what the step decides by it."""

    def __init__(self) -> None:
        self.known: dict[str, Unknown] = {}
        self.values: dict[str, Any] = {}
        self.conditions: list[Condition] = []
        self._chosen: Mapping[str, Any] = {}
        self._calls: Counter[Origin] = Counter()
        self._seeded: set[int] = set()
        # A stand-in in a module is seen by other threads too.
        self._thread = threading.get_ident()
        self._times = {clock: clock() for clock in _CLOCKS}

    def begin_step(self, chosen: Mapping[str, Any]) -> None:
        self._chosen = chosen
        self.conditions.clear()
        self._calls.clear()
        self._seeded.clear()

    def number(self, name: str, first: Any, describe: Callable[[], Unknown]) -> Number:
        if name not in self.known:
            self.known[name] = describe()
        self.values[name] = self._chosen.get(name, first)
        return Number(Variable(name), self.values[name], self.conditions)

    def of_call(self, first: Any, candidates: Callable[[], Sequence[Any]], fault: str) -> Number:
        """The result of the call that the user's code is making."""
        origin = user_line()
        self._calls[origin] += 1
        return self.number(f"{origin} #{self._calls[origin]}", first, lambda: Unknown(candidates(), origin, fault))

    def stand_in(self, value: Any) -> Any:
        """For a generator, its method, what makes one, or a clock; otherwise `MISSING`."""
        if is_generator(value):
            return _Generator(value, self)
        if (generator := _generator_of(value)) is not None:
            return functools.partial(self.draw, generator, value.__name__)
        if type(value) is functools.partial and (inner := self.stand_in(value.func)) is not MISSING:
            return functools.partial(inner, *value.args, **value.keywords)
        if any(value is clock for clock in _CLOCKS):
            return functools.partial(self._read_clock, value)
        if (name := _name_in_library(value)) == "seed":
            return functools.partial(self.draw, sys.modules["numpy.random.mtrand"]._rand, name)
        return _Factory(value, self) if name in _FACTORIES else MISSING

    def _read_clock(self, clock: Callable[[], Any]) -> Any:
        if threading.get_ident() != self._thread or not is_watched(sys._getframe(1).f_globals.get("__name__")):
            return clock()
        second = 10**9 if clock.__name__.endswith("_ns") else 1.0
        now = self._times[clock] + second * self._calls.total()
        return self.of_call(
            now, lambda: [now + second * ahead for ahead in STEPS_AHEAD], f"depends on time.{clock.__name__}()"
        )

    def draw(self, generator: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != self._thread:
            return getattr(generator, method)(*arguments, **options)
        arguments, options = tuple(map(fixed, arguments)), {key: fixed(value) for key, value in options.items()}
        if method == "seed" and any(each is not None for each in (*arguments, *options.values())):
            self._seeded.add(id(generator))
        if id(generator) in self._seeded or method == "seed" or method.endswith("state"):
            return getattr(generator, method)(*arguments, **options)
        library = "Python's random" if isinstance(generator, random.Random) else "NumPy"
        fault = f"depends on a draw from {library} ({method})"

        def sample(source: Any) -> Any:
            if method != "shuffle":
                return getattr(source, method)(*arguments, **options)
            shuffled = arguments[0].copy()
            source.shuffle(shuffled, *arguments[1:], **options)
            return shuffled

        first, extremes = sample(_fresh(generator, 0)), _extremes(method, arguments, options)
        if is_number(first) and method != "choice":
            source = _fresh(generator, 1)
            return self.of_call(
                first, lambda: sorted({*(sample(source) for _ in range(_SAMPLES)), *map(type(first), extremes)}), fault
            )

        # Of any other result, the seed is the unknown. Negative ones stand for an array of one extreme.
        def seeds() -> list[int]:
            found = {_fingerprint(first): 0}
            for seed in range(1, _SAMPLES // 4):
                if len(found) < 3:
                    found.setdefault(_fingerprint(sample(_fresh(generator, seed))), seed)
            return [-1, -2] if extremes else list(found.values())

        seed = self.of_call(0, seeds, fault).fixed()
        result = sample(_fresh(generator, max(seed, 0)))
        if seed < 0:
            result[...] = extremes[seed]
        if method != "shuffle":
            return result
        arguments[0][:] = result
        return None


def later_values(before: Any, now: Any) -> list[Any]:
    """What a number that went from `before` to `now` in one step may be in later steps."""
    values = [now + (now - before) * ahead for ahead in STEPS_AHEAD]
    if isinstance(now, float) and before and 0 < now / before < 1:
        values += [now * (now / before) ** ahead for ahead in STEPS_AHEAD]
    return [value for value in values if math.isfinite(value)]
