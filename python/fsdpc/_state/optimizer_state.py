"""A trainer's optimizer state, in the form of `torch.distributed.checkpoint.state_dict`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._capture.backward import gradient_dtype
from .._capture.program import Capture
from .._capture.update.layout import MASTER, Form, Layout, LayoutError, flatten
from .._capture.update.settings import is_numeric, is_tuple_of_settings
from .._model.inventory import Entry
from .._native.runtime import NativeTrainer, StateInfo
from ..errors import CaptureError
from .placement import is_dtensor, whole_of
from .weights import fill, refuse, value_problem

# By the parameter's name, and a program's flat key.
States = dict[str, dict[str, Any]]

# PyTorch's schedulers add these to the groups of any optimizer.
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
# How many elements of each tensor of state the ranks compare.
_SAMPLES = 64


def _has_master(entry: Entry) -> bool:
    return gradient_dtype(entry.tensor.dtype) != entry.tensor.dtype


def _numeric_keys(group: Mapping[str, Any]) -> set[str]:
    keys = {key for key, value in group.items() if is_numeric(value) or is_tuple_of_settings(value)}
    return keys.difference(_OF_SCHEDULERS, ["params"])


class OptimizerState:
    """`follow_update` has the runtime take a program for the optimizers as they now are, if its own is stale."""

    def __init__(self, native: NativeTrainer, capture: Capture, follow_update: Callable[[], None]) -> None:
        self._native, self._follow_update = native, follow_update
        self._parameters = capture.inventory.parameters
        self._optimizer, self._tracer = capture.optimizer, capture.update

    def take_from_optimizer(self) -> None:
        what, layouts = "the optimizer's state", self._tracer.current().layouts
        with self._native.together("Trainer()"):
            held, with_values = self._optimizer.present_state(), self._optimizer.present_state(with_meta=False)
            # An optimizer of a model on meta creates its state again, if it can.
            lost = [name for name in held if name not in with_values and not layouts[name].starts_empty()]
            states = {name: flatten(held[name])[1] for name in (*with_values, *lost) if layouts[name].forms}
            refuse(what, self._state_problems(states))
            samples = sorted((name, key, _sample(value)) for name in states for key, value in states[name].items())
        self._replace(states)
        # A constructor may have copied this rank's own first weights, where the trainer takes those of rank 0.
        self._native.require_same("the values of the state that their optimizers hold", samples)

    def gather(self, rank0_only: bool, fill_missing: bool) -> dict[str, Any]:
        is_wanted = not rank0_only or self._native.rank == 0
        wholes: dict[tuple[int, str], torch.Tensor] = {}
        states = {}
        with self._native.together("optimizer_state_dict"):
            self._follow_update()
            present: dict[int, dict[str, Any]] = {}
            for info in (each for each in self._native.optimizer_states() if each.is_present and is_wanted):
                present.setdefault(info.parameter, {})[info.key] = value = _empty_for(info)
                wholes.update({} if info.on_host else {(info.parameter, info.key): value})
            groups = self._tracer.described_groups()
        self._native.get_optimizer_state(wholes)
        layouts = self._tracer.current().layouts
        for number, entry in enumerate(self._parameters if is_wanted else ()):
            if entry.name in layouts and (state := self._arranged(entry, present.get(number, {}), fill_missing)):
                states[entry.name] = state
        return {"state": states, "param_groups": groups} if is_wanted else {}

    def _arranged(self, entry: Entry, values: dict[str, Any], fill_missing: bool) -> dict[Any, Any]:
        """Under the optimizer's own keys, and in its own containers."""
        update, master = self._tracer.current(), values.pop(MASTER, None)
        layout, structure = update.layouts[entry.name], update.layouts[entry.name].nearest(frozenset(values))
        if fill_missing and entry.tensor.requires_grad:
            if not values:
                structure = update.next_structure(entry.name)
                values = {key: _filler(layout.forms[key]) for key in structure.keys}
            if master is None and _has_master(entry):
                master = torch.zeros(entry.tensor.shape, dtype=torch.float32, device="cpu")
        for key, form in layout.forms.items():
            if key in values and form.is_number:
                values[key] = form.kind(values[key])
        if structure.keys == values.keys():
            values = {key: value for store in structure.filled(values.__getitem__) for key, value in store.items()}
        return values if master is None else {**values, MASTER: master}

    def load(self, state_dict: Mapping[str, Any]) -> None:
        what = "the optimizer's state dict"
        with self._tracer.undoing_on_error():
            with self._native.together("load_optimizer_state_dict"):
                refuse(what, [f"'{key}' is missing" for key in ("state", "param_groups") if key not in state_dict])
                groups = state_dict["param_groups"]
                names = self._names_of(groups)
                problems = self._group_problems(groups, names)
                states: States = {}
                layouts = self._tracer.current().layouts
                for key, state in state_dict["state"].items():
                    try:
                        states[names.get(key, key)] = _flat(state, layouts.get(names.get(key, key)))
                    except LayoutError as error:
                        problems.append(f"in the state of {key!r}, {error}")
                states = {name: state for name, state in states.items() if state}
                refuse(what, problems + self._state_problems(states))
                self._follow_update()
            self._replace(states)

    def _names_of(self, groups: Sequence[Mapping[str, Any]]) -> dict[Any, str]:
        """The first name for each tied one, and for the numbers that a plain optimizer uses."""
        names: dict[Any, str] = {key: entry.name for entry in self._parameters for key in entry.names}
        for group, members in zip(groups, self._optimizer.members(), strict=False):
            pairs = zip(group.get("params", ()), members, strict=False)
            names.update({key: name for key, name in pairs if isinstance(key, int)})
        return names

    def _group_problems(self, groups: Sequence[Mapping[str, Any]], names: Mapping[Any, str]) -> list[str]:
        """If there are none, the optimizers have taken the groups' settings."""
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
            foreign, lacking = _numeric_keys(group) - present.keys(), _numeric_keys(present) - group.keys()
            if foreign and lacking:
                problems.append(
                    f"group {number} has '{min(foreign)}' and lacks '{min(lacking)}', so it is another optimizer's"
                )
        if not problems:
            try:
                self._tracer.load_groups(groups)
                self._tracer.current().settings()
            except CaptureError as error:
                refuse("the optimizer's state dict", [str(error)])
        return sorted(problems)

    def _state_problems(self, states: States) -> list[str]:
        layouts = self._tracer.current().layouts
        entries = {e.name: e for e in self._parameters if e.name in layouts and e.tensor.is_floating_point()}
        problems = [f"{name!r} is no parameter of the optimizer" for name in states if name not in entries]
        for name, state in ((name, state) for name, state in states.items() if name in entries):
            forms = self._forms(entries[name], layouts[name])
            keys = frozenset(state).intersection(layouts[name].forms)
            problems += [f"'{key}' of '{name}' is missing" for key in sorted(layouts[name].nearest(keys).keys - keys)]
            for key, value in state.items():
                if why := _why_unfit(value, forms[key]) if key in forms else "is no state of this optimizer":
                    problems.append(f"'{key}' of '{name}' {why}")
        return problems

    @staticmethod
    def _forms(entry: Entry, layout: Layout) -> Mapping[str, Form]:
        master = Form(torch.Tensor, torch.float32, tuple(entry.tensor.shape), on_device=True)
        return {**layout.forms, MASTER: master} if _has_master(entry) else layout.forms

    def _replace(self, states: States) -> None:
        layouts = self._tracer.current().layouts
        forms = {e.name: self._forms(e, layouts[e.name]) for e in self._parameters if e.name in states}
        counts = {
            name: {key: float(value) for key, value in sorted(state.items()) if _is_count(value, forms[name][key])}
            for name, state in states.items()
        }
        kinds = sorted(
            (name, counts[name], sorted((k, is_dtensor(v)) for k, v in states[name].items())) for name in states
        )
        self._native.require_same("which parameters have optimizer state, and their steps", kinds)
        declared = {(info.parameter, info.key): info for info in self._native.optimizer_states()}
        present: dict[tuple[int, str], Any] = {}
        for number, entry in enumerate(self._parameters):
            state, own_counts = states.get(entry.name, {}), counts.get(entry.name, {})
            if any(own_counts.values()) or not (
                state and layouts[entry.name].starts_empty() and _is_filler(state, has_counts=bool(own_counts))
            ):
                present.update({(number, key): value for key, value in sorted(state.items())})
        self._native.replace_optimizer_state(
            {place: float(_whole(value)) if declared[place].on_host else 0.0 for place, value in present.items()}
        )
        for (number, key), value in present.items():
            if not declared[number, key].on_host:
                fill(self._native.part(number, declared[number, key].dtype, key), _whole(value))


def _empty_for(info: StateInfo) -> Any:
    """State on the host has its value already."""
    if not info.on_host:
        return torch.empty(info.shape, dtype=info.dtype, device="cpu")
    return info.value if info.is_number else torch.tensor(info.value, dtype=info.dtype, device="cpu")


def _flat(state: object, layout: Layout | None) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise LayoutError(f"there is a {type(state).__name__} in place of a dict")
    structure, values = flatten([{key: value for key, value in state.items() if key != MASTER}])
    known = {pair for each in (layout.structures if layout else ()) for pair in each.constants}
    for key, value in sorted(structure.constants - known, key=str):
        if key in dict(known):
            raise LayoutError(f"'{key}' is {value!r}, which this optimizer's step() does not give it")
    return values if state.get(MASTER) is None else {**values, MASTER: state[MASTER]}


def _why_unfit(value: Any, form: Form) -> str:
    if isinstance(value, torch.Tensor) and (why := value_problem(value)):
        return why
    shape = tuple(value.shape) if isinstance(value, torch.Tensor) else ()
    if shape != form.shape and (form.shape or value.numel() != 1):
        return f"has the shape {list(shape)}, not {list(form.shape)}"
    return ""


def _is_count(value: Any, form: Form) -> bool:
    return not form.on_device and not is_dtensor(value)


def _whole(value: Any) -> torch.Tensor:
    return (
        whole_of(value) if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
    )


def _sample(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or is_dtensor(value):
        return ""
    return str(zlib.crc32(repr(value.reshape(-1)[:: max(1, value.numel() // _SAMPLES)].tolist()).encode()))


def _filler(form: Form) -> Any:
    """Negative zeros tell it from the state of an optimizer that counts no steps, in which zeros may be real."""
    return form.value(-0.0 if form.on_device else 0)


def _is_filler(state: Mapping[str, Any], has_counts: bool) -> bool:
    """State that `fill_missing` has given is none."""

    def is_filler(key: str, value: torch.Tensor) -> bool:
        is_unmarked = has_counts or key == MASTER or not value.is_floating_point()
        return not value.any() and (is_unmarked or bool(value.signbit().all()))

    # DTensors come first, since all ranks find the same in those, and so gather the same ones.
    keys = sorted(state, key=lambda key: (not is_dtensor(state[key]), key))
    return all(is_filler(key, _whole(state[key])) for key in keys)
