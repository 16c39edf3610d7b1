"""Refuses steps that leave a parameter's `requires_grad` otherwise than they found it, where that changes training."""

from __future__ import annotations

from collections.abc import Collection

from ..._model.inventory import Inventory
from ...errors import CaptureError
from ..summary import Summary


class SetFlags:
    """A trace sets the flags of stand-ins only, so the next step finds the model's own unchanged."""

    def __init__(self) -> None:
        # By name: the line of a step that freezes the parameter.
        self._frozen_at: dict[str, str] = {}
        # The parameters that some step trains without having set their flag itself.
        self._relying: set[str] = set()

    def check(self, inventory: Inventory, summary: Summary, in_optimizer: Collection[str]) -> None:
        frozen_at, relying = dict(self._frozen_at), set(self._relying)
        for entry in (entry for entry in inventory.parameters if entry.name in in_optimizer):
            flag, line = summary.set_flags.get(entry.name, (entry.is_trainable, ""))
            if entry.is_trainable and not flag:
                frozen_at[entry.name] = line
            if entry.is_trainable and not line and entry.name in summary.gradients:
                relying.add(entry.name)
            if (flag and not entry.is_trainable) or (entry.name in relying and entry.name in frozen_at):
                raise CaptureError(
                    f"{line or frozen_at[entry.name]}: the step changes requires_grad of '{entry.name}', and leaves it "
                    "so; set it between steps, as with set_adapter, or put it back within the step"
                )
        self._frozen_at, self._relying = frozen_at, relying
