"""PyTorch's shape environment, changed so that a trace hears what it assumes about computed sizes."""

from __future__ import annotations

from typing import Any, Protocol

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ..graph import Size, computed_in


class Listener(Protocol):
    def assume(self, condition: sympy.Basic) -> bool:
        """Has the program check the condition. Returns whether all later code may rely on it."""

    def choose(self, condition: sympy.Basic) -> bool:
        """Which way the code that branches on the condition goes in this trace."""

    def note_unknown(self) -> None:
        """Called before the error of code that needs a computed size as a plain number."""


class Env(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False)
        self.listener: Listener | None = None
        # The largest and the traced size of each of the batch's dimensions, and those that are 0 in some micro-batches.
        self.highs: dict[sympy.Symbol, int] = {}
        self.hints: dict[sympy.Symbol, sympy.Integer] = {}
        self.emptiable: set[sympy.Symbol] = set()
        # The computed symbols that code has asked about, whether or not their bounds gave the answer.
        self.asked: set[sympy.Symbol] = set()

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        self.asked |= computed_in(sym_node._expr)
        try:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if self.listener is None:
                raise
            if sym_node.pytype is not bool:
                self.listener.note_unknown()
                raise
        return sympy.sympify(self.listener.choose(sym_node.expr))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        is_open = computed_in(orig_expr) and self._maybe_evaluate_static(orig_expr) is None
        if is_open and self.listener is not None and not self.listener.assume(orig_expr):
            return True
        return bool(super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node))

    def symint(self, size: Size) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        hint = None if computed_in(size) else int(size.xreplace(self.hints))
        return self.create_symintnode(size, hint=hint)

    def take_as_known(self, condition: sympy.Basic) -> None:
        """For what holds by construction, or by the check of a dimension's bounds."""
        super().guard_or_defer_runtime_assert(condition, "")

    def range_of(self, symbol: sympy.Symbol) -> tuple[int | None, int | None]:
        """None stands for no bound. PyTorch writes some of those as the largest integers."""
        found = self.var_to_range[symbol]
        low, high = (
            int(each) if each.is_Integer and abs(each) < 2**62 else None for each in (found.lower, found.upper)
        )
        return low, high
