"""Gives a loss and its metrics the meaning that they have on the global batch."""

from .loss import Loss
from .results import LossFn, default_loss

__all__ = ["Loss", "LossFn", "default_loss"]
