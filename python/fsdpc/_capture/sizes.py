"""Writes symbolic sizes as MLIR affine expressions over the dimensions s0, s1, ..."""

from __future__ import annotations

from collections.abc import Mapping

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ..errors import CaptureError
from .dims import Point, Symbols
from .graph import Computed, Size, computed_in
from .origins import portable_path


class SizeWriter:
    """The computed symbols are numbered after the batch's dimensions, as they come."""

    def __init__(self, symbols: Symbols, computed: Mapping[sympy.Symbol, Computed]) -> None:
        self._symbols, self._computed = symbols, computed
        self._aliases = {symbol: sympy.S(each.alias) for symbol, each in computed.items() if each.alias is not None}
        self._units = {
            symbol: dim.unit for symbol, dim in zip(symbols.symbols, symbols.dims, strict=True) if dim.unit > 1
        }
        self.computed: list[Computed] = []
        self._names = {symbol: f"s{number}" for number, symbol in enumerate(symbols.symbols)}
        self._cache: dict[Size, str] = {}

    def __call__(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self._cache:
            self._cache[size] = self._write(size.xreplace(self._aliases))
        return self._cache[size]

    def of_input(self, size: Size) -> str:
        """A key's size is the dimension itself, and not so many of its units."""
        symbols = sympy.S(size).free_symbols & self._units.keys()
        return self._names[symbols.pop()] if symbols else self(size)

    def highest(self, size: Size) -> int:
        expr = sympy.S(size).xreplace(self._aliases)
        bounds = dict(zip(self._symbols.symbols, self._symbols.dims, strict=True)) | dict(self._computed)
        return int(
            bound_sympy(
                expr, {each: ValueRanges(bounds[each].low, bounds[each].high) for each in expr.free_symbols}
            ).upper
        )

    def _factor(self, expr: sympy.Expr) -> str:
        text = self._write(expr)
        return f"({text})" if " " in text else text

    def _write(self, expr: sympy.Expr) -> str:
        if expr.is_Integer:
            return str(int(expr))
        if expr in self._computed and expr not in self._names:
            self._names[expr] = f"s{len(self._names)}"
            self.computed.append(self._computed[expr])
        if unit := self._units.get(expr):
            return f"{self._names[expr]} floordiv {unit}"
        if expr in self._names:
            return self._names[expr]
        if isinstance(expr, sympy.Add):
            return " + ".join(self._write(term) for term in expr.args)
        if isinstance(expr, sympy.Mul) and all(factor.is_integer for factor in expr.args):
            return " * ".join(self._factor(factor) for factor in expr.args)
        if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
            return " * ".join([self._factor(expr.base)] * int(expr.exp))
        if isinstance(expr, FloorDiv | Mod | PythonMod):
            operator = "floordiv" if isinstance(expr, FloorDiv) else "mod"
            return f"{self._factor(expr.args[0])} {operator} {self._factor(expr.args[1])}"
        for symbol in computed_in(expr):
            raise CaptureError(
                f"{self._computed[symbol].origin}: a later size is {expr}, which a program cannot compute from this "
                "one; compute it with tensors, and read it with .item()"
            )
        largest = {n: dim.high for n, dim in enumerate(self._symbols.dims)}
        if isinstance(expr, Max | Min):
            return self._write(self._branch_of(expr, largest))
        # No affine form: the program is right at the largest sizes only.
        for number, symbol in enumerate(self._symbols.symbols):
            if symbol in expr.free_symbols:
                self._symbols.raise_low(number, None, f"{self._origin_of(expr)} makes a size that is not affine in it")
        return str(self._symbols.evaluate(expr, largest))

    def _branch_of(self, expr: sympy.Expr, largest: Point) -> sympy.Expr:
        """The argument that a maximum or minimum takes at the largest sizes. Others are ruled out, if they differ."""
        symbols = self._symbols
        failing = {
            choice: symbols.failures(sympy.Eq(expr, choice, evaluate=False))
            for choice in expr.args
            if symbols.evaluate(choice, largest) == symbols.evaluate(expr, largest)
        }
        best = min(failing, key=lambda choice: len(failing[choice]))
        if failing[best]:
            reason = f"at smaller sizes, a tensor is empty or a slice is cut short in {self._origin_of(expr)}"
            symbols.exclude(failing[best], reason)
        return best

    def _origin_of(self, expr: sympy.Expr) -> str:
        found = (origin for size, origin in self._symbols.origins.items() if sympy.S(size).has(expr))
        origin = next((origin for origin in found if origin.file), None)
        return f"the code at {portable_path(origin.file)}:{origin.line}" if origin else "the model"
