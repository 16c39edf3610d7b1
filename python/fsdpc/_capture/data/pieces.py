"""Follows a tensor that Python takes apart into a varying number of pieces, and then puts together again.

Models do so with the images of a batch, and to keep attention inside each image. One piece stands for all. It is the
whole tensor, so only work that is the same on the whole as on each piece may touch it. Any other needs a real loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ..._support.torch_functions import used_name
from ..attention import scaled_dot_product_attention
from ..graph import Computed, Graph, computed_in, to_size
from ..recorder import Recorder
from .findings import Course, Findings
from .tape import Site, leaves_of

_DESCRIBE = frozenset(
    {"shape", "size", "dim", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad", "is_floating_point"}
)
_REARRANGE = frozenset({"transpose", "permute", "unsqueeze", "contiguous", "clone", "to", "float", "type_as"})
_RESHAPE = frozenset({"view", "reshape"})
_ON_LAST_AXIS = (functional.linear, functional.gelu, functional.relu, functional.silu)
_JOIN = (torch.cat, torch.concat, torch.concatenate, torch.stack)


class Lengths:
    """What `tolist` gives for a vector of integers whose length varies. `split` takes it, and little else does."""

    def __init__(
        self,
        tensor: Tensor,
        site: Site,
        iterate: Callable[[Lengths], Iterator[Any]],
        refuse: Callable[[Lengths], NoReturn],
    ) -> None:
        self.tensor, self.site, self._iterate, self._refuse = tensor, site, iterate, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self)

    def _use(self, *_: object) -> NoReturn:
        self._refuse(self)

    __len__ = __getitem__ = __add__ = __radd__ = __eq__ = __contains__ = _use


@dataclass(frozen=True)
class _Split:
    site: Site
    lengths: Tensor
    whole: Any


class Pieces:
    def __init__(self, graph: Graph, recorder: Recorder, findings: Findings, course: Course) -> None:
        self._graph, self._recorder, self._findings, self._course = graph, recorder, findings, course
        # By the symbol that stands for the length of each piece.
        self._splits: dict[sympy.Symbol, _Split] = {}
        # By a row's id: the row, the tensor that has all rows, and where that was taken apart.
        self._rows: dict[int, tuple[Tensor, Tensor, Site]] = {}
        findings.loose = set()

    def _count_at(self, site: Site) -> int:
        findings = self._findings
        if site not in findings.pieces and (self._course.merges or self._course.flips):
            findings.pieces[site], findings.is_explored = None, False
        findings.loose.add(site)
        return 2 if site in self._course.doubled else 1

    def rows_of(self, tensor: Tensor, site: Site) -> list[Tensor]:
        with torch._C.DisableTorchFunction():
            rows = [tensor.as_strided(tensor.shape[1:], tensor.stride()[1:]) for _ in range(self._count_at(site))]
        self._rows |= {id(row): (row, tensor, site) for row in rows}
        return rows

    def split(self, tensor: Tensor, lengths: Lengths, dim: int = 0) -> tuple[Tensor, ...]:
        whole, sizes, origin = tensor.shape[dim], self._recorder.sizes, self._recorder.origin()
        adds_up = (lengths.tensor.sum() == whole) & (lengths.tensor >= 0).all()
        message = f"the sizes of a split do not add up to {whole}"
        sizes.check(self._recorder.value_of(adds_up, origin), lambda: message, origin)
        # Tensors that are split alike have pieces of one length.
        symbol = next((s for s, each in self._splits.items() if self._is_alike(each, lengths.tensor, whole)), None)
        if symbol is None:
            symbol = sizes.env.create_unbacked_symint().node.expr
            bound = self._graph.at_bounds(to_size(whole))
            self._graph.computed[symbol] = Computed(origin, bound=bound, alias=to_size(whole))
            for known in (symbol >= 0, symbol <= sizes.highest(bound or 0)):
                sizes.env.take_as_known(known)
            self._splits[symbol] = _Split(lengths.site, lengths.tensor, whole)
        return tuple(self._resized(tensor, dim, sizes.env.symint(symbol)) for _ in range(self._count_at(lengths.site)))

    def _is_alike(self, split: _Split, lengths: Tensor, whole: Any) -> bool:
        origin = self._recorder.origin()
        is_same = self._recorder.value_of(split.lengths, origin) is self._recorder.value_of(lengths, origin)
        return is_same and statically_known_true(split.whole == whole)

    @staticmethod
    def _resized(tensor: Tensor, dim: int, size: Any) -> Tensor:
        resized: Tensor = _Resize.apply(tensor, dim % tensor.dim(), size)
        return resized

    def symbols_in(self, leaves: Sequence[Any]) -> set[sympy.Symbol]:
        if not self._splits:
            return set()
        sizes = (size for leaf in leaves for size in (leaf.shape if isinstance(leaf, Tensor) else [leaf]))
        return self._splits.keys() & computed_in(
            *(s.node.expr for s in sizes if isinstance(s, torch.SymInt | torch.SymFloat))
        )

    def is_about_length(self, condition: sympy.Basic) -> bool:
        return not self._splits.keys().isdisjoint(computed_in(condition))

    def touch(self, leaves: Sequence[Any]) -> bool:
        return any(id(leaf) in self._rows for leaf in leaves) or bool(self.symbols_in(leaves))

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[..., Any]) -> Any:
        """For a call that `touch` is true of."""
        leaves, name = leaves_of([args, kwargs]), used_name(func)
        if name in _DESCRIBE:
            return run(func, args, kwargs)
        rows = [self._rows[id(leaf)] for leaf in leaves if id(leaf) in self._rows]
        symbols = self.symbols_in(leaves)
        sites = [*(site for _, _, site in rows), *(self._splits[symbol].site for symbol in symbols)]
        if rows:
            result = None if symbols else self._join_rows(func, rows, *args, **kwargs)
        else:
            result = self._on_split(func, symbols.pop(), args, kwargs, run) if len(symbols) == 1 else None
        if result is None:
            raise self.refusal(*sites)
        if func in _JOIN:
            self._findings.loose.difference_update(sites)
        return result

    def refusal(self, *sites: Site) -> BaseException:
        if self._course.merges or self._course.flips:
            return self._findings.need_loop(*sites)
        return RuntimeError("it loops over a varying number of pieces at some sizes only")

    def _join_rows(
        self, func: Any, rows: Sequence[Any], tensors: Any = None, *rest: Any, **options: Any
    ) -> Tensor | None:
        whole, site = rows[0][1:]
        is_all = (
            func in _JOIN and len(tensors) == len(rows) == self._count_at(site) and all(r[1] is whole for r in rows)
        )
        if not is_all or [*rest, *options.values()] not in ([], [0]):
            return None
        joined: Tensor = whole.clone(memory_format=torch.contiguous_format)
        return joined if func is torch.stack else joined.flatten(0, 1)

    def _on_split(
        self, func: Any, symbol: sympy.Symbol, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[..., Any]
    ) -> Any:
        split, name = self._splits[symbol], used_name(func)

        def axis_of(tensor: object) -> int | None:
            shape = tensor.shape if isinstance(tensor, Tensor) else ()
            axes = [axis for axis, size in enumerate(shape) if symbol in computed_in(to_size(size))]
            return axes[0] if len(axes) == 1 and to_size(shape[axes[0]]) == symbol else None

        if func in _JOIN and func is not torch.stack:
            pieces, dim = args[0], [*args[1:], *kwargs.values(), 0][0]
            if len(pieces) != self._count_at(split.site) or any(axis_of(each) != dim % each.dim() for each in pieces):
                return None
            return self._resized(pieces[0], dim, split.whole).clone(memory_format=torch.contiguous_format)
        if func is functional.scaled_dot_product_attention:
            has_mask = [*args[3:4], kwargs.get("attn_mask")][0] is not None
            if has_mask or len(args) < 3 or any(axis_of(each) != 2 or each.dim() != 4 for each in args[:3]):
                return None
            length = self._recorder.sizes.env.symint(symbol)
            groups = torch.searchsorted(split.lengths.cumsum(0), torch.arange(length), right=True)
            return scaled_dot_product_attention(*args, **kwargs, groups=groups.expand(args[0].shape[0], length))
        axis = axis_of(args[0]) if args else None
        if axis is None or (name not in _RESHAPE and self.symbols_in(leaves_of([args[1:], kwargs]))):
            return None
        if name not in _REARRANGE | _RESHAPE and not (func in _ON_LAST_AXIS and axis < args[0].dim() - 1):
            return None
        result = run(func, args, kwargs)
        after = axis_of(result)
        is_mixed = after is None or math.prod(result.shape[:after]) != math.prod(args[0].shape[:axis])
        return None if name in _RESHAPE and is_mixed else result


class _Resize(torch.autograd.Function):
    """The same tensor, with another name for one of its sizes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, size: Any) -> Tensor:
        ctx.dim, ctx.size = dim, tensor.shape[dim]
        return _with_size(tensor, dim, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return _with_size(gradient, ctx.dim, ctx.size), None, None


def _with_size(tensor: Tensor, dim: int, size: Any) -> Tensor:
    return tensor.as_strided([*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]], tensor.stride())
