"""A trainer's optimizer state, in the form of `torch.distributed.checkpoint.state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._capture.backward import gradient_dtype
from .._capture.optimizer import OptimizerView
from .._capture.settings import Settings
from .._model.inventory import Entry, Inventory
from .._native.runtime import STATES, NativeTrainer, Record
from ..errors import CaptureError
from .placement import is_dtensor, whole_of
from .weights import fill, refuse, value_problem

States = Mapping[str, Mapping[str, Any]]

# Settings that only one kind of optimizer has.
_ALGORITHM_MARKS = ("betas", "dampening", "ns_steps")


def _is_adam(settings: Settings) -> bool:
    return settings["algorithm"] in ("adamw", "adam")


def _tensor_keys(entry: Entry, settings: Settings) -> list[str]:
    """The tensors that a parameter's state may hold."""
    is_narrow = gradient_dtype(entry.tensor.dtype) != entry.tensor.dtype
    return (["exp_avg", "exp_avg_sq"] if _is_adam(settings) else ["momentum_buffer"]) + ["master"] * is_narrow


def _without_blanks(states: Mapping[Any, Mapping[str, Any]]) -> dict[Any, dict[str, Any]]:
    """SGD may list a momentum buffer of None."""
    kept = {name: {key: value for key, value in state.items() if value is not None} for name, state in states.items()}
    return {name: state for name, state in kept.items() if state}


class OptimizerState:
    def __init__(self, native: NativeTrainer, inventory: Inventory, optimizer: OptimizerView) -> None:
        self._native = native
        self._parameters = inventory.parameters
        self._optimizer = optimizer

    def take_from_optimizer(self) -> None:
        states = _without_blanks(self._optimizer.present_state())
        with self._native.together("Trainer()"):
            refuse("the optimizer's state", self._state_problems(states))
        self._replace(states)

    def gather(self, rank0_only: bool, fill_missing: bool) -> dict[str, Any]:
        is_wanted = not rank0_only or self._native.rank == 0
        states: dict[str, dict[str, torch.Tensor]] = {}
        with self._native.together("optimizer_state_dict"):
            settings_of = self._settings_by_name() if is_wanted else {}
            for number, entry in enumerate(self._parameters):
                if entry.name in settings_of and (state := self._blank(number, settings_of[entry.name], fill_missing)):
                    states[entry.name] = state
        self._native.get_optimizer_state({key: {n: s[key] for n, s in states.items() if key in s} for key in STATES})
        return {"state": states, "param_groups": self._optimizer.described_groups()} if is_wanted else {}

    def _settings_by_name(self) -> dict[str, Settings]:
        settings = self._optimizer.settings()
        return {name: settings[number] for name, number in self._optimizer.group_of().items()}

    def _blank(self, number: int, settings: Settings, fill_missing: bool) -> dict[str, torch.Tensor]:
        """A parameter's state, with room for what is to be gathered."""
        entry, record = self._parameters[number], self._native.record_of(number)
        state = {}
        for key in _tensor_keys(entry, settings):
            is_kept = key != "momentum_buffer" or settings["algorithm"] == "muon" or settings["momentum"] != 0
            if key in record.states or (fill_missing and entry.tensor.requires_grad and is_kept):
                make = torch.empty if key in record.states else torch.zeros
                state[key] = make(entry.tensor.shape, dtype=gradient_dtype(entry.tensor.dtype), device="cpu")
        has_step = state and _is_adam(settings)
        return {"step": torch.tensor(record.steps, dtype=torch.float32, device="cpu"), **state} if has_step else state

    def load(self, state_dict: Mapping[str, Any]) -> None:
        what = "the optimizer's state dict"
        with self._native.together("load_optimizer_state_dict"):
            refuse(what, [f"'{key}' is missing" for key in ("state", "param_groups") if key not in state_dict])
            groups = state_dict["param_groups"]
            names = self._names_of(groups)
            states = {names.get(key, key): state for key, state in _without_blanks(state_dict["state"]).items()}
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
            if foreign := sorted(set(_ALGORITHM_MARKS).intersection(group).difference(present)):
                problems.append(f"group {number} has '{foreign[0]}', so it is another optimizer's")
        try:
            self._optimizer.settings(groups)
        except CaptureError as error:
            problems.append(str(error))
        return sorted(problems)

    def _state_problems(self, states: States) -> list[str]:
        settings_of = self._settings_by_name()
        entries = {e.name: e for e in self._parameters if e.name in settings_of and e.tensor.is_floating_point()}
        problems = [f"{name!r} is no parameter of the optimizer" for name in states if name not in entries]
        for name, state in ((name, state) for name, state in states.items() if name in entries):
            settings, keys = settings_of[name], _tensor_keys(entries[name], settings_of[name])
            required = ["step", "exp_avg", "exp_avg_sq"] if _is_adam(settings) else []
            problems += [f"'{key}' of '{name}' is missing" for key in required if key not in state]
            problems += [
                f"{key!r} of '{name}' is no state of {settings['algorithm']}"
                for key in state
                if key not in keys + required
            ]
            steps = float(state.get("step", 0))
            if steps < 0 or not steps.is_integer():
                problems.append(f"'step' of '{name}' is {steps}")
            for key in (key for key in keys if key in state):
                shape = list(entries[name].tensor.shape)
                if why := value_problem(state[key]):
                    problems.append(f"'{key}' of '{name}' {why}")
                elif list(state[key].shape) != shape:
                    problems.append(f"'{key}' of '{name}' has the shape {list(state[key].shape)}, not {shape}")
        return problems

    def _replace(self, states: States) -> None:
        # Only Adam counts steps, and its state at step 0 is none.
        steps = {name: int(state.get("step", 1)) for name, state in states.items()}
        keys = {name: [key for key in STATES if key in state and steps[name]] for name, state in states.items()}
        kinds = sorted(
            (name, steps[name], [(key, is_dtensor(states[name][key])) for key in keys[name]]) for name in states
        )
        self._native.require_same("which parameters have optimizer state, and their steps", kinds)
        for number, entry in enumerate(self._parameters):
            record = Record(steps.get(entry.name, 0), keys.get(entry.name, []))
            self._native.set_record(number, record)
            for key in record.states:
                fill(
                    self._native.part(number, gradient_dtype(entry.tensor.dtype), key),
                    whole_of(states[entry.name][key]),
                )
