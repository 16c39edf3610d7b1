"""Writes symbolic sizes as MLIR affine expressions over the batch dimensions s0, s1, ..."""

from __future__ import annotations

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from .dims import Symbols
from .graph import Size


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
        if isinstance(expr, Max | Min):
            for choice in expr.args:
                if all(gap == 0 for _, gap in self._symbols.points(expr - choice)):
                    return self._write(choice)
        # No affine form: the program is right at the largest sizes only.
        largest = {n: dim.high for n, dim in enumerate(self._symbols.dims)}
        for number, symbol in enumerate(self._symbols.symbols):
            if symbol in expr.free_symbols:
                self._symbols.raise_low(number, None, f"a size in the model is {expr}")
        return str(self._symbols.evaluate(expr, largest))
