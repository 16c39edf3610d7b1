"""A trainer's optimizer state, in the form of `torch.distributed.checkpoint.state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._capture.inventory import Inventory
from ._optimizer import OptimizerView, settings_of
from ._placement import is_dtensor, whole_of
from ._runtime import STATES, NativeTrainer
from ._weights import fill, refuse, value_problem
from .errors import CaptureError

_AVERAGES = STATES[1:]

States = Mapping[str, Mapping[str, Any]]


class OptimizerState:
    def __init__(self, native: NativeTrainer, inventory: Inventory, optimizer: OptimizerView) -> None:
        self._native = native
        self._parameters = inventory.parameters
        self._optimizer = optimizer

    def take_from_optimizer(self) -> None:
        states = self._optimizer.present_state()
        with self._native.together("Trainer()"):
            refuse("the optimizer's state", self._state_problems(states))
        self._replace(states)

    def gather(self, rank0_only: bool, fill_missing: bool) -> dict[str, Any]:
        is_wanted = not rank0_only or self._native.rank == 0
        states: dict[str, dict[str, torch.Tensor]] = {}
        with self._native.together("optimizer_state_dict"):
            group_of = self._optimizer.group_of()
            for number, entry in enumerate(self._parameters):
                steps = self._native.steps_of(number)
                if is_wanted and entry.name in group_of and (steps or (fill_missing and entry.tensor.requires_grad)):
                    make = torch.empty if steps else torch.zeros
                    averages = {key: make(entry.tensor.shape, dtype=torch.float32) for key in _AVERAGES}
                    states[entry.name] = {"step": torch.tensor(steps, dtype=torch.float32), **averages}
        self._native.get_optimizer_state(*({name: state[key] for name, state in states.items()} for key in _AVERAGES))
        return {"state": states, "param_groups": self._optimizer.described_groups()} if is_wanted else {}

    def load(self, state_dict: Mapping[str, Any]) -> None:
        what = "the optimizer's state dict"
        with self._native.together("load_optimizer_state_dict"):
            refuse(what, [f"'{key}' is missing" for key in ("state", "param_groups") if key not in state_dict])
            groups = state_dict["param_groups"]
            names = self._names_of(groups)
            states = {names.get(key, key): state for key, state in state_dict["state"].items() if state}
            refuse(what, self._group_problems(groups, names) + self._state_problems(states))
        self._replace(states)
        self._optimizer.update_groups(groups)

    def _names_of(self, groups: Sequence[Mapping[str, Any]]) -> dict[Any, str]:
        """The first name for each tied one, and for the numbers that a plain optimizer uses."""
        names: dict[Any, str] = {key: entry.name for entry in self._parameters for key in entry.names}
        for group, members in zip(groups, self._optimizer.members(), strict=False):
            pairs = zip(group.get("params", ()), members, strict=False)
            names.update({key: name for key, name in pairs if isinstance(key, int)})
        return names

    def _group_problems(self, groups: Sequence[Mapping[str, Any]], names: Mapping[Any, str]) -> list[str]:
        own = self._optimizer.described_groups()
        if len(groups) != len(own):
            return [f"it has {len(groups)} group(s), but the optimizer has {len(own)}"]
        problems = []
        for number, (group, present) in enumerate(zip(groups, own, strict=True)):
            members = [names.get(key, key) for key in group.get("params", ())]
            problems += [f"'{name}' is missing from group {number}" for name in set(present["params"]) - set(members)]
            problems += [
                f"{name!r} is not in the optimizer's group {number}" for name in set(members) - set(present["params"])
            ]
            try:
                settings_of(number, {**present, **group})
            except CaptureError as error:
                problems.append(str(error))
        return sorted(problems)

    def _state_problems(self, states: States) -> list[str]:
        group_of = self._optimizer.group_of()
        tensors = {e.name: e.tensor for e in self._parameters if e.name in group_of and e.tensor.dtype == torch.float32}
        problems = [f"{name!r} is no float32 parameter of the optimizer" for name in states if name not in tensors]
        for name, state in ((name, state) for name, state in states.items() if name in tensors):
            problems += [f"'{key}' of '{name}' is missing" for key in ("step", *_AVERAGES) if key not in state]
            problems += [f"{key!r} of '{name}' is not AdamW's" for key in state if key not in ("step", *_AVERAGES)]
            steps = float(state.get("step", 0))
            if steps < 0 or not steps.is_integer():
                problems.append(f"'step' of '{name}' is {steps}")
            for key in (key for key in _AVERAGES if key in state):
                shape = list(tensors[name].shape)
                if why := value_problem(state[key]):
                    problems.append(f"'{key}' of '{name}' {why}")
                elif list(state[key].shape) != shape:
                    problems.append(f"'{key}' of '{name}' has the shape {list(state[key].shape)}, not {shape}")
        return problems

    def _replace(self, states: States) -> None:
        kinds = sorted((name, int(s["step"]), [is_dtensor(s[key]) for key in _AVERAGES]) for name, s in states.items())
        self._native.require_same("which parameters have optimizer state, and their steps", kinds)
        for number, entry in enumerate(self._parameters):
            steps = int(states[entry.name]["step"]) if entry.name in states else 0
            self._native.set_steps(number, steps)
            for key in _AVERAGES if steps else ():
                fill(self._native.part(number, torch.float32, key), whole_of(states[entry.name][key]))
