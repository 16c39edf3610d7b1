"""Says which tensors and numbers of a trace grow with the number of samples."""

from .comparison import Comparison
from .degrees import FromSymbols, Growth

__all__ = ["Comparison", "FromSymbols", "Growth"]
