"""Writes symbolic sizes as MLIR affine expressions over the batch dimensions s0, s1, ..."""

from __future__ import annotations

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from .dims import Point, Symbols
from .graph import Size
from .origins import portable_path


class SizeWriter:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._names = {symbol: f"s{number}" for number, symbol in enumerate(symbols.symbols)}
        self._cache: dict[Size, str] = {}

    def __call__(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self._cache:
            self._cache[size] = self._write(size)
        return self._cache[size]

    def _factor(self, expr: sympy.Expr) -> str:
        text = self._write(expr)
        return f"({text})" if " " in text else text

    def _write(self, expr: sympy.Expr) -> str:
        if expr.is_Integer:
            return str(int(expr))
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
