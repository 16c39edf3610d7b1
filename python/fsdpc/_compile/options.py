"""A trainer's options for the compiler: checked once, agreed on by the ranks, and turned into flags."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._capture.settings import check_precision
from .._support.files import PathLike
from .planning import Pins, Planning

# test_compile_options.py holds these choices to those of `fsdp-compile --help`.
STRATEGIES = ("full_shard", "shard_grad_op", "shard_optimizer", "hybrid_shard", "no_shard")
LAYOUTS = ("flat", "per_param")
QUANTIZED_FORMATS = ("nf4", "nf4-single", "int8")

# "host", a folder, or a list of both.
OffloadTo = PathLike | Sequence[PathLike]
# A format, or a module pattern -> its format, or None for none.
QuantizeFrozen = str | Mapping[str, str | None]

# The ranks along some of `MESH_AXES`, or "auto".
Mesh = Mapping[str, int] | str
MESH_AXES = ("tensor", "context", "expert")
# The fields that are passed as the flag of the same name, unless they are None.
_FLAGS = ("world_size", "target", "strategy", "shard_size", "layout", "bucket_bytes")


def mesh_text(mesh: object, world_size: int) -> str:
    """As the compiler's flag takes it. It is empty if all ranks are data-parallel."""
    if mesh is None or mesh == "auto":
        return "" if mesh is None else "auto"
    if not isinstance(mesh, Mapping):
        raise TypeError(f"mesh must be 'auto', or map axes to their ranks, as in {{'tensor': 2}}, not {mesh!r}")
    for axis, ranks in mesh.items():
        if axis not in MESH_AXES:
            raise ValueError(
                f"a mesh has the axes {', '.join(MESH_AXES)}, and not {axis!r}; the remaining ranks are data-parallel"
            )
        if isinstance(ranks, bool) or not isinstance(ranks, numbers.Integral) or int(ranks) < 1:
            raise ValueError(f"the axis {axis} needs a whole number of ranks from 1, not {ranks!r}")
    text = ",".join(f"{axis}={mesh[axis]}" for axis in MESH_AXES if mesh.get(axis, 1) > 1)
    if world_size % math.prod(mesh.values()):
        raise ValueError(f"the mesh {text} has {math.prod(mesh.values())} ranks, which does not divide {world_size}")
    return text


def parse_mesh(text: str) -> Mesh:
    """The inverse of `mesh_text`, which then checks the axes."""
    if text == "auto":
        return text
    pairs = [[word.strip() for word in item.split("=")] for item in text.split(",") if text]
    if not all(len(pair) == 2 and pair[1].isdecimal() for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError(f"a mesh is auto, or names each axis once, as in tensor=2,context=2; not {text!r}")
    return {axis: int(ranks) for axis, ranks in pairs}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The fields are `Trainer`'s keywords of the same names, and the job's `world_size` and device type."""

    world_size: int
    target: str
    strategy: str
    shard_size: int | None
    layout: str
    precision: str
    bucket_bytes: int | None
    compiler_flags: Sequence[str]
    memory_budget: int | str | None
    micro_batches: int
    pins: Pins | None
    offload_to: OffloadTo | None = None
    quantize_frozen: QuantizeFrozen | None = None
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        self._check_sharding()
        check_precision(self.precision)
        self._check_planning()
        self._offload_places()
        self._quantizing()

    def _check_sharding(self) -> None:
        for name, value, choices in (("strategy", self.strategy, STRATEGIES), ("layout", self.layout, LAYOUTS)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if (self.strategy == "hybrid_shard") != (self.shard_size is not None):
            raise ValueError("hybrid_shard needs a shard_size, and no other strategy takes one")
        if self.shard_size is not None and (self.shard_size < 1 or self.world_size % self.shard_size):
            raise ValueError(f"shard_size={self.shard_size} does not divide the {self.world_size} ranks")
        mesh_text(self.mesh, self.shard_size if self.shard_size and self.shard_size > 1 else self.world_size)

    def with_mesh(self, mesh: str, shards: int) -> CompileOptions:
        """These options with what the mesh "auto" has chosen."""
        chosen = dataclasses.replace(self, mesh=parse_mesh(mesh))
        if self.strategy == "full_shard" and shards < self.world_size:
            return dataclasses.replace(chosen, strategy="hybrid_shard", shard_size=shards)
        return chosen

    @property
    def splits_weights(self) -> bool:
        return self.strategy not in ("shard_optimizer", "no_shard") and self.shard_size != 1

    def _check_planning(self) -> None:
        budget: object = self.memory_budget
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real | str | None):
            raise TypeError(f"memory_budget must be a number of bytes or a size such as '6GiB', not {budget!r}")
        if not isinstance(self.micro_batches, int) or self.micro_batches < 1:
            raise ValueError(f"micro_batches must be a whole number from 1, not {self.micro_batches!r}")
        pins = {} if self.pins is None else self.pins
        if not isinstance(pins, Mapping) or not all(isinstance(each, Mapping) for each in pins.values()):
            raise TypeError("pins must map module patterns to choices, as in {'layers.*': {'recompute': 'all'}}")

    def _offload_places(self) -> tuple[bool, PathLike | None]:
        """Whether the host is one, and the folder."""
        given: object = [] if self.offload_to is None else self.offload_to
        places: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in places):
            raise TypeError(f"offload_to must be 'host', a folder, or a list of both, not {given!r}")
        folders = [each for each in places if each != "host"]
        if len(folders) > 1:
            raise ValueError(f"offload_to can have one folder, not {len(folders)}")
        if folders and folders[0] == "cpu":
            raise ValueError("offload_to takes 'host' for the CPU's memory; for a folder named cpu, write './cpu'")
        return "host" in places, next(iter(folders), None)

    @property
    def offload_folder(self) -> PathLike | None:
        return self._offload_places()[1]

    def _offloading(self) -> list[str]:
        """The runtime gets each rank's own folder, so that all compile the same program."""
        to_host, folder = self._offload_places()
        return ["--offload-to=host"] * to_host + ["--offload-to=."] * (folder is not None)

    @property
    def offloads(self) -> bool:
        return bool(self._offloading())

    def _quantizing(self) -> list[str]:
        given: object = {} if self.quantize_frozen is None else self.quantize_frozen
        formats = given.values() if isinstance(given, Mapping) else [given]
        if not all(each is None or each in QUANTIZED_FORMATS for each in formats):
            raise ValueError(
                f"quantize_frozen must be one of {', '.join(QUANTIZED_FORMATS)}, or map module patterns to those or to "
                f"None, not {given!r}"
            )
        values = [f"{key}={each or 'none'}" for key, each in given.items()] if isinstance(given, Mapping) else [given]
        return [f"--quantize-frozen={value}" for value in values]

    def planning(self) -> Planning:
        """The options that only a plan takes."""
        budget = self.memory_budget
        size = budget if isinstance(budget, str | None) else f"{float(budget):.0f}"
        choices = (self.pins or {}).items()
        pins = tuple(f"{pattern}:{name}={value}" for pattern, each in choices for name, value in each.items())
        return Planning(size, pins, self.micro_batches)

    def flags(self) -> list[str]:
        """The flags of every program. There is none for the precision, since only one precision is traced."""
        values = {name.replace("_", "-"): getattr(self, name) for name in _FLAGS}
        values["mesh"] = mesh_text(self.mesh, self.world_size) or None
        own = (f"--{flag}={value}" for flag, value in values.items() if value is not None)
        return [*own, *self._offloading(), *self._quantizing(), *self.compiler_flags]

    def call_flags(self) -> list[str]:
        """Those of a module call on the same state. It has no plan, and no backward to keep weights for."""
        strategy = "full_shard" if self.strategy == "shard_grad_op" else self.strategy
        return dataclasses.replace(self, strategy=strategy).flags() + ["--disable=keep-rounded"] * (
            self.memory_budget is not None
        )

    def facts(self) -> dict[str, object]:
        """The value of each keyword, in the form in which the ranks compare it."""
        planning = self.planning()
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["world_size"], values["target"]
        return values | {
            "compiler_flags": list(self.compiler_flags),
            "memory_budget": planning.budget,
            "pins": planning.pins,
            "mesh": mesh_text(self.mesh, self.world_size),
            "offload_to": ["a folder" if each.endswith(".") else "host" for each in self._offloading()],
            "quantize_frozen": [each.partition("=")[2] for each in self._quantizing()],
        }
