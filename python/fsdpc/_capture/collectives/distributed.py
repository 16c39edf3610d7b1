"""Traces the collectives of `torch.distributed`, in their plain, functional and autograd forms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

from ...errors import CaptureError
from ..data.regions import Regions
from ..graph import Graph, Value, to_size
from ..recorder import Recorder, storage_key
from .exchange import Gathered, exchange

_JOIN = (torch.cat, torch.concat, torch.concatenate, torch.stack)
_NO_EFFECT = ("barrier", "monitored_barrier", "check_for_nan")


@dataclass
class _Gather:
    """A plain all-gather, which passes no gradient."""

    source: Value
    # With a part for each rank. The second is the same, once the model has put its own part back.
    gathered: Tensor
    attached: Tensor | None = None


def _reduction_name(op: Any) -> str:
    if isinstance(op, str):
        return op.lower()
    kind = getattr(op, "op", op)
    kind = distributed.ReduceOp.RedOpType(kind()) if isinstance(op, torch.ScriptObject) else kind
    return str(kind.name).lower()


def _have_one_shape(tensors: Sequence[Tensor]) -> bool:
    return all(
        each.dim() == tensors[0].dim() and statically_known_true(sym_eq(each.shape, tensors[0].shape))
        for each in tensors
    )


class Collectives:
    """`ranks` is None where the program must serve any number of ranks. Without `may_communicate`, none is traced."""

    def __init__(
        self, graph: Graph, recorder: Recorder, regions: Regions, ranks: int | None, may_communicate: bool
    ) -> None:
        self._graph, self._recorder, self._regions = graph, recorder, regions
        self._known_ranks, self._ranks, self._may_communicate = ranks, ranks or 1, may_communicate
        # By the storage of a gather's output: the gather, the output, and the rank whose part it is, unless it has all.
        self._gathers: dict[int, tuple[_Gather, Tensor, int | None]] = {}
        recorder.communicate = self._communicate

    def admits(self, group: Any) -> bool:
        """Whether a layer may take its statistics over this process group, which is None for all ranks."""
        if not self._may_communicate:
            self._graph.communicates = self._graph.communicates or self._recorder.origin()
            return False
        if self._regions.is_inside():
            raise self._refusal("stands in a branch on data, which the ranks may take differently; move it out of that")
        if group is not None and group.size() != self._known_ranks:
            raise self._refusal(
                f"is among {group.size()} ranks, but a compiled one is among all; use the default group"
            )
        return True

    def has_gathered(self) -> bool:
        return bool(self._gathers)

    def _refusal(self, cause: str) -> CaptureError:
        return CaptureError(f"{self._recorder.origin()}: a collective {cause}")

    def _admit(self, group: Any) -> None:
        if self._may_communicate and self._known_ranks is None:
            raise self._refusal(
                "makes the code depend on its rank and their number, and an export does not; use a Trainer"
            )
        if isinstance(group, str):
            group = distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined,arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = distributed.ProcessGroup.unbox(group)
        if not self.admits(group or distributed.group.WORLD):
            raise CaptureError(f"{self._graph.communicates}: the module communicates with the other ranks itself")

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[..., Any]) -> Any:
        """For any torch function."""
        if distributed.is_available() and func is distributed.all_to_all_single:
            # Its operator takes the sizes as plain numbers.
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            self._admit(given.get("group"))
            with torch.no_grad():
                self._alltoall_base(
                    given["output"], given["input"], given.get("output_split_sizes"), given.get("input_split_sizes")
                )
            return torch._C._distributed_c10d.FakeWork() if given.get("async_op") else None
        if self._gathers and torch.is_grad_enabled():
            if func in _JOIN and args:
                args = [[self._with_gradient(each, args[0]) for each in args[0]], *args[1:]]
            elif func is Tensor.__setitem__ or func is Tensor.copy_:
                base = args[0] if args[0]._base is None else args[0]._base
                if not base.requires_grad and (attached := self._with_gradient(base, args[-1:])) is not base:
                    base.copy_(attached)
        return run(func, args, kwargs)

    def _with_gradient(self, tensor: Any, beside: Sequence[Any]) -> Any:
        """If the model puts its own part `beside` what it has gathered, it means the gradient of the global batch.

        The other ranks' losses depend on that part too, so the gradients of the gathered parts go back to their ranks.
        """
        found = (
            self._gathers.get(storage_key(tensor)) if isinstance(tensor, Tensor) and not tensor.requires_grad else None
        )
        if found is None:
            return tensor
        gather, output, rank = found
        owns = [
            each
            for each in beside
            if isinstance(each, Tensor) and each.requires_grad and self._source_of(each) is gather.source
        ]
        if not owns:
            return tensor
        if gather.attached is None:
            gather.attached = Gathered.apply(owns[0], gather.gathered)
        whole = (gather.attached if rank is None else gather.attached[rank]).reshape(output.shape)
        if tensor is output:
            return whole
        offset = whole.storage_offset() + tensor.storage_offset() - output.storage_offset()
        return whole.as_strided(tensor.shape, tensor.stride(), offset)

    def _source_of(self, tensor: Tensor) -> Value:
        """The value of a tensor, or of the one that it is a plain copy of."""
        value = self._recorder.value_of(tensor, self._recorder.origin())
        while getattr(node := self._recorder.producers[value], "operator", "") == "aten.clone":
            value = node.operands()[0]  # type: ignore[union-attr]
        return value

    def _communicate(self, op: OpOverload, given: dict[str, Any]) -> Any:
        name, arguments = op.overloadpacket.__name__, list(given.values())
        if name in ("wait_tensor", "wait_tensors", "_wrap_tensor_autograd"):
            return arguments[0]
        self._admit(given.get("process_group", given.get("group_name")))
        if op.namespace != "c10d":
            result = self._functional(name.removesuffix("_").removesuffix("_out"), given)
            target = given.get("out", arguments[0] if name.endswith("_") else None)
            return result if target is None else target.copy_(result)
        if name.strip("_") not in _NO_EFFECT:
            self._plain(name.strip("_"), given, arguments)
        work = torch._C._distributed_c10d.FakeWork().boxed()
        return (None, work, (arguments[0], work))[len(op._schema.returns)]

    def _functional(self, name: str, given: dict[str, Any]) -> Any:
        if name.endswith("_coalesced"):
            return [
                self._functional(name.removesuffix("_coalesced"), given | {"input": each}) for each in given["inputs"]
            ]
        input: Any = given.get("input")
        match name:
            case "all_reduce":
                return self._all_reduce(input, given["reduce_op"])
            case "all_gather_into_tensor":
                return self._checked(input, "all_gather").flatten(0, min(1, input.dim())).clone()
            case "reduce_scatter_tensor":
                return self._reduce_scatter(input.unflatten(0, (self._ranks, -1)), given["reduce_op"])
            case "broadcast":
                return self._checked(input, "broadcast", given["src"])
            case "all_to_all_single":
                output = input.new_empty(sum(given["output_split_sizes"]), *input.shape[1:])
                self._alltoall_base(output, input, given["output_split_sizes"], given["input_split_sizes"])
                return output
        raise self._unsupported(name)

    def _plain(self, name: str, given: dict[str, Any], arguments: Sequence[Any]) -> None:
        outputs, inputs, rank = arguments[0], arguments[1], distributed.get_rank()
        match name:
            case "allreduce" | "allreduce_coalesced" | "reduce":
                for each in outputs:
                    reduced = self._all_reduce(each, given["reduce_op"])
                    if given.get("root_rank", rank) == rank:
                        each.copy_(reduced)
            case "broadcast":
                outputs[0].copy_(self._checked(outputs[0], "broadcast", given["root_rank"]))
            case "allgather":
                self._all_gather(outputs[0], inputs[0])
            case "allgather_base":
                gather = _Gather(self._source_of(inputs), self._checked(inputs, "all_gather"))
                outputs.copy_(gather.gathered.view(outputs.shape))
                self._gathers[storage_key(outputs)] = gather, outputs, None
            case "reduce_scatter":
                outputs[0].copy_(self._reduce_scatter(torch.stack(inputs[0]), given["reduce_op"]))
            case "reduce_scatter_base":
                outputs.copy_(self._reduce_scatter(inputs.reshape(self._ranks, *outputs.shape), given["reduce_op"]))
            case "scatter":
                parts = torch.stack(inputs[0]) if inputs else outputs[0].new_zeros(self._ranks, *outputs[0].shape)
                outputs[0].copy_(self._checked(parts, "all_to_all")[given["root_rank"]])
            case "alltoall":
                self._all_to_all(outputs, inputs)
            case "alltoall_base":
                self._alltoall_base(outputs, inputs, given["output_split_sizes"], given["input_split_sizes"])
            case _:
                raise self._unsupported(name)

    def _unsupported(self, name: str) -> CaptureError:
        return self._refusal(
            f"of the kind '{name}' cannot be compiled; "
            "use all_gather, all_reduce, reduce_scatter, all_to_all or broadcast"
        )

    def _check_sizes(self, sent: Sequence[Any], expected: Sequence[Any]) -> None:
        """Of the parts for each rank, and from each. In backward, they follow from those of forward."""
        if torch._C._current_autograd_node() is not None:
            return
        # A rank without a micro-batch sends 0.
        own, wanted = (
            torch.stack([torch.scalar_tensor(n + 1, dtype=torch.int64) for n in each]) for each in (sent, expected)
        )
        origin, agree = self._recorder.origin(), (exchange(own, "all_to_all", self._ranks) == wanted).all()
        message = "a collective gets a tensor of another size from some rank, or that rank has no micro-batch"
        self._recorder.sizes.check(self._recorder.value_of(agree, origin), lambda: message, origin)

    def _checked(self, input: Tensor, kind: str, root: int = 0) -> Tensor:
        """A rank without a micro-batch adds zeros to a sum, and needs no check where all shapes are constant."""
        if kind not in ("all_reduce", "reduce_scatter") or not isinstance(to_size(input.numel()), int):
            self._check_sizes(*[[input.numel()] * self._ranks] * 2)
        return exchange(input, kind, self._ranks, root)

    def _all_reduce(self, input: Tensor, op: Any) -> Tensor:
        match name := _reduction_name(op):
            case "sum":
                return self._checked(input, "all_reduce")
            case "avg":
                return self._checked(input, "all_reduce") / self._ranks
            case "max":
                return self._checked(input, "maximum")
            case "min":
                return (-self._checked(-input.double(), "maximum")).to(input.dtype)
            case "product":
                return self._checked(input, "all_gather").prod(0).to(input.dtype)
        raise self._refusal(f"cannot reduce by '{name}'; use SUM, AVG, MAX, MIN or PRODUCT")

    def _reduce_scatter(self, parts: Tensor, op: Any) -> Tensor:
        if (name := _reduction_name(op)) not in ("sum", "avg"):
            return self._all_reduce(parts, op)[distributed.get_rank()].clone()
        total = self._checked(parts, "reduce_scatter")
        return total if name == "sum" else total / self._ranks

    def _all_gather(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        if not _have_one_shape([input, *outputs]):
            return self._all_to_all(outputs, [input] * self._ranks)
        gather = _Gather(self._source_of(input), self._checked(input, "all_gather"))
        for rank, output in enumerate(outputs):
            output.copy_(gather.gathered[rank])
            self._gathers[storage_key(output)] = gather, output, rank
        return None

    def _alltoall_base(self, output: Tensor, input: Tensor, received: Any, sent: Any) -> None:
        outputs, inputs = [
            list(each.split(list(sizes)) if sizes else each.unflatten(0, (self._ranks, -1)).unbind())
            for each, sizes in ((output, received), (input, sent))
        ]
        self._all_to_all(outputs, inputs, bound=input.numel())

    def _all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], bound: Any = None) -> None:
        self._check_sizes([each.numel() for each in inputs], [each.numel() for each in outputs])
        if _have_one_shape([*inputs, *outputs]):
            for output, part in zip(
                outputs, exchange(torch.stack(list(inputs)), "all_to_all", self._ranks), strict=True
            ):
                output.copy_(part)
            return
        # All ranks must pad alike, so this takes the bounds of the sizes.
        sizes = [
            self._graph.at_bounds(to_size(n)) for n in (bound or 0, *(each.numel() for each in (*inputs, *outputs)))
        ]
        if None in sizes:
            raise self._refusal("has a size that nothing bounds; state a bound, as in torch._check(n <= 512)")
        longest = max(self._recorder.sizes.highest(size or 0) for size in sizes)
        padded = torch.stack(
            [functional.pad(each.flatten(), (0, longest - each.numel())).view(longest) for each in inputs]
        )
        for output, part in zip(outputs, exchange(padded, "all_to_all", self._ranks).unbind(), strict=True):
            output.copy_(part.as_strided([output.numel()], [1]).view(output.shape))
