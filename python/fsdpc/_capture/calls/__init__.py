"""Captures one call of a module, for a caller that owns the loss and the optimizer."""
