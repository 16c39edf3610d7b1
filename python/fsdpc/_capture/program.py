"""The one entry to capture: a model, an optimizer and a loss in, MLIR text out."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from .._optimizer import Optimizers, OptimizerView
from ..errors import CaptureError
from .dims import MaxShapes
from .indices import index_ranges
from .inventory import Inventory
from .loss import LossFn
from .token_roles import token_roles
from .trace import Tracer
from .writer import ProgramWriter, Training


class Capture:
    """Captures a model as it now is, as often as its flags change."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        example_batch: Mapping[str, torch.Tensor],
        loss_fn: LossFn | None,
        max_shapes: MaxShapes | None,
    ) -> None:
        self.inventory = Inventory(model)
        self.optimizer = OptimizerView(optimizer, self.inventory)
        self._tracer = Tracer(self.inventory, example_batch, loss_fn, max_shapes)
        self._starts_frozen = self._frozen(self.optimizer.group_of())

    def flags(self) -> tuple[object, ...]:
        """Everything that can change between steps and needs another program."""
        group_of = self.optimizer.group_of()
        modes = tuple(module.training for module in self.inventory.model.modules())
        gradients = tuple(entry.tensor.requires_grad for entry in self.inventory.parameters)
        return modes, gradients, tuple(group_of.items()), len(self.optimizer.groups())

    def program(self, labels: str | None = None, *, standalone: bool = False) -> str:
        """The MLIR text.

        A standalone program holds the values of unsaved buffers, and the gradients of the optimizer's
        frozen parameters, which a freeze schedule may unfreeze.
        """
        group_of = self.optimizer.group_of()
        frozen = self._frozen(group_of)
        for entry in self.inventory.parameters:
            if entry.name not in frozen and entry.tensor.dtype != torch.float32:
                raise CaptureError(f"'{entry.name}' is {entry.tensor.dtype}; only float32 parameters can be trained")
        graph, symbols = self._tracer.trace(group_of if standalone else ())
        ranges = index_ranges(graph)
        training = Training(self.optimizer.settings(), group_of, frozen, self._starts_frozen)
        roles = token_roles(self._tracer.batch, ranges, labels)
        return ProgramWriter(graph, symbols, self.inventory, standalone).text(training, ranges, roles)

    def _frozen(self, group_of: Mapping[str, int]) -> frozenset[str]:
        parameters = self.inventory.parameters
        return frozenset(e.name for e in parameters if not e.tensor.requires_grad or e.name not in group_of)
