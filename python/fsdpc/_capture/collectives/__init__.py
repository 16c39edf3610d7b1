"""Collectives inside a model or its loss."""

from .distributed import Collectives

__all__ = ["Collectives"]
