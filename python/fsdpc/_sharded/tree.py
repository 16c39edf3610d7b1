"""A root and the units below it, with the runtime that holds their shards."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._capture import syntax
from .._capture.calls.step import Sharded
from .._capture.calls.trace import Callee
from .._capture.calls.writer import Declarations, write_layout
from .._capture.graph import Graph, Read
from .._capture.rounding import used_unrounded
from .._compile.call_cache import CallCache
from .._compile.call_programs import CallPrograms
from .._compile.compiler import compile_library
from .._model.inventory import ModuleInventory
from .._native.calls import NativeCalls, Run
from .._native.runtime import NativeTrainer, return_freed_memory
from .._support.device import DeviceRequest
from ..errors import CaptureError
from .shards import Shard
from .tensors import placements_on
from .turns import Subject
from .unit import IGNORED, Place, Unit, units_in
from .whole import WholeParameters

# A collective between CPUs starts quickly, so the compiler's larger buckets would only take memory.
_CPU_BUCKET_BYTES = 4 << 20


class Tree:
    """Creating it is collective. `on_gradient` is told of a tree whose whole parameters have got a gradient."""

    def __init__(self, root: Unit, on_gradient: Callable[[Tree], None]) -> None:
        self.root, options = root, root.options
        request = DeviceRequest(root.device, options.gemm, options.share_gpus, False, options.stress)
        native = NativeTrainer(request, options.timeout, 0, root.mesh.mesh.flatten().tolist())
        self.calls = NativeCalls(native)
        named = [pair for top in root.modules for pair in top.named_modules()]
        self.paths = {module: path for path, module in reversed(named)}
        self.subjects: dict[nn.Module, Subject] = {m: (root.number, n) for n, (_, m) in enumerate(named)}
        self.units = [unit for top in root.modules for unit in units_in(top) if unit.root() is root]
        self.units = list(dict.fromkeys(self.units))
        self._flags = self._compiler_flags()
        self._blocks: dict[Shard, str] = {}
        self._dtypes: dict[Shard, set[torch.dtype]] = {}
        with native.together("starting a sharded model", CaptureError):
            self._shard_at = self._find_shards()
            self.shards = {shard.name: shard for shard in self._shard_at.values()}
            self._refuse_unsharded()
        layout = self._declarations("fp32", frozenset())
        native.require_same("the sharded parameters", list(layout.parameters.values()))
        with native.together("starting a sharded model", CaptureError):
            self.calls.load(compile_library(write_layout(layout), [*self._flags, "--split-backward"]))
            self.adopt()
        return_freed_memory()
        # The garbage collector does not look into a tensor's hooks, and so would never free a cycle through them.
        own = weakref.ref(self)

        def notify() -> None:
            if tree := own():
                on_gradient(tree)

        self.wholes = {
            unit: WholeParameters(unit, self.subjects[unit.modules[0]], self._shard_at, self.calls, notify)
            for unit in self.units
        }
        self._leaves = {key: shard for whole in self.wholes.values() for key, shard in whole.leaves().items()}
        eager = {module for unit in self.units if not unit.compiles for module in unit.modules}
        inside = {module for top in eager for module in top.modules()}
        # The modules that the user has not kept from being compiled, nor anything in them.
        self.compilable = {
            module for module in self.paths if module not in inside and eager.isdisjoint(module.modules())
        }
        self.programs: dict[str, CallPrograms] = {}
        self._caches: dict[nn.Module, CallCache] = {}
        self._spare: Tensor | None = None

    def _compiler_flags(self) -> list[str]:
        mesh, options = self.root.mesh, self.root.options
        # The script's optimizer writes the weights, so a rounded copy of them would have to be renewed at each call.
        flags = [
            f"--world-size={mesh.size()}",
            f"--target={mesh.device_type}",
            "--layout=per_param",
            "--disable=keep-rounded",
        ]
        flags += ["--strategy=hybrid_shard", f"--shard-size={mesh.shape[-1]}"] if mesh.ndim == 2 else []
        flags += [f"--mesh={options.mesh}"] if options.mesh else []
        bucket_bytes = (
            _CPU_BUCKET_BYTES if options.bucket_bytes is None and mesh.device_type == "cpu" else options.bucket_bytes
        )
        flags += [] if bucket_bytes is None else [f"--bucket-bytes={bucket_bytes}"]
        return [*flags, *options.compiler_flags]

    def _name_of(self, place: Place) -> str:
        return f"{self.paths.get(place[0], type(place[0]).__name__)}.{place[1]}".removeprefix(".")

    def _find_shards(self) -> dict[Place, Shard]:
        by_id: dict[int, Shard] = {}
        found: dict[Place, Shard] = {}
        for unit in self.units:
            for place, dtype in unit.places.items():
                tensor, name = place[0]._parameters.get(place[1]), self._name_of(place)
                if place[0] not in self.paths:
                    continue
                if not isinstance(tensor, DTensor) or tensor.placements != placements_on(unit.mesh, tensor.dim()):
                    raise CaptureError(
                        f"the parameter '{name}' was removed, or replaced by one that is not sharded; change the model "
                        "before fully_shard, and load weights with load_state_dict"
                    )
                if (found_on := tensor._local_tensor.device) != (device := unit.shard_device):
                    owner = "CPUOffloadPolicy keeps it" if unit.offloads else "the mesh"
                    raise CaptureError(
                        f"the parameter '{name}' is on {found_on}, but {owner} on {device}; "
                        f"call model.to_empty(device='{device}') for a model on meta, and initialise or load it"
                    )
                if id(tensor) not in by_id:
                    name += "'" * sum(each.name.rstrip("'") == name for each in by_id.values())
                    by_id[id(tensor)] = Shard(len(by_id), name, tensor, unit.reduction)
                shard = found[place] = by_id[id(tensor)]
                self._blocks.setdefault(shard, self.paths[unit.modules[0]])
                self._dtypes.setdefault(shard, set()).add(dtype or tensor.dtype)
            unit.places = {place: dtype for place, dtype in unit.places.items() if place in found}
        return found

    def _refuse_unsharded(self) -> None:
        for module in self.paths if self.root.mesh.size() > 1 else ():
            for key, tensor in module._parameters.items():
                is_local = tensor is not None and tensor.requires_grad and not isinstance(tensor, DTensor)
                if is_local and key not in vars(module).get(IGNORED, ()):
                    raise CaptureError(
                        f"the parameter '{self._name_of((module, key))}' was added after fully_shard, so each rank "
                        "would train its own; add it before, or name it in ignored_params"
                    )

    def is_current(self) -> bool:
        """Whether the modules still have the parameters that the runtime has laid out."""
        for (module, key), shard in self._shard_at.items():
            tensor = module._parameters.get(key)
            if tensor is not shard.parameter and self._leaves.get(id(tensor)) is not shard:
                return False
            if shard.parameter.dtype != shard.dtype or shard.parameter._local_tensor.device != shard.device:
                return False
        return True

    def adopt(self) -> None:
        for shard in self.shards.values():
            shard.adopt(self.calls)

    def whole_at(self, subject: Subject) -> WholeParameters:
        return next(whole for whole in self.wholes.values() if whole.subject == subject)

    def cache_of(self, module: nn.Module) -> CallCache:
        if module not in self._caches:
            self._caches[module] = CallCache(self.calls, self._flags, self.programs)
        return self._caches[module]

    def memory_for(self, run: Run) -> Tensor:
        """For what a forward saves. The host's allocator would get fresh pages from the system in each step."""
        size, spare = self.calls.saved_bytes(run), self._spare
        if spare is None or spare.nbytes < size or torch._C._storage_Use_Count(spare.untyped_storage()._cdata) > 2:
            self._spare = None
            spare = torch.empty(size, dtype=torch.uint8, device=self.root.device)
            self._spare = spare if spare.is_cpu and not spare.is_inference() else None
        return spare[:size]

    def callee(self, module: nn.Module, function: Callable[[Sequence[Any], Mapping[str, Any]], object]) -> Callee:
        inventory, sharded = ModuleInventory(module), {}
        for entry in inventory.parameters:
            if shard := self._shard_at.get(inventory.places_of(entry)[0]):
                dtype, *others = self._dtypes[shard]
                if others or dtype not in (shard.dtype, torch.bfloat16):
                    raise CaptureError(f"'{shard.name}' is cast to {dtype}, and programs cast to bfloat16 only")
                sharded[id(entry.tensor)] = Sharded(shard.name, shard.dtype, dtype, shard.shape)
        return Callee(inventory, function, sharded, self._declare, self.root.device.type)

    def _declare(self, graph: Graph) -> Declarations:
        reads = [node for node in graph.nodes if isinstance(node, Read) and node.kind == "parameter"]
        if any(read.result.type.dtype != self.shards[read.name].dtype for read in reads):
            return self._declarations("bf16-params", frozenset())
        # Where autocast rounds a weight before each use, it is gathered rounded.
        exact = used_unrounded(graph)
        is_autocast = any(read.result.type.dtype == torch.float32 and read.name not in exact for read in reads)
        return self._declarations("bf16", exact) if is_autocast else self._declarations("fp32", frozenset())

    def _declarations(self, precision: str, exact: frozenset[str]) -> Declarations:
        lines = {}
        for name, shard in self.shards.items():
            line = f"fsdp.parameter {syntax.symbol(name)} : {syntax.element_type(shard.dtype)}{list(shard.shape)}"
            line += f" in {syntax.quoted(self._blocks[shard])}" if self._blocks[shard] else ""
            lines[name] = (
                line
                + " exact" * (name in exact and len(shard.shape) > 1)
                + " frozen" * (not shard.dtype.is_floating_point)
                + " {fsdp.offloaded}" * (shard.device != self.root.device)
            )
        return Declarations(lines, precision)
