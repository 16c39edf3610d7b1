"""Puts stand-ins in place of the numbers in an optimizer's groups and attributes for one run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ..python_state.holders import MISSING, is_same
from . import nodes, operators
from .elementwise import node_of
from .layout import Form
from .nodes import Node, Owner
from .settings import IMPLEMENTATION_OPTIONS, Counter, Holder, Setting, can_count, is_numeric, is_tuple_of_settings
from .staged_state import stand_in_for
from .study import Study
from .tensors import StandIn

# PyTorch's schedulers set this one when the optimizer steps.
_BOOKKEEPING = ("_opt_called",)
# These methods ask for the current stream, which would start a CUDA context on the first GPU in every rank.
_GRAPH_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")


class StagedSettings:
    def __init__(self, study: Study, context: operators.Context) -> None:
        self._study, self._context = study, context
        # The present values of the settings that no step changes.
        self.constants: dict[Node, float] = {}
        # What the holders had when the step began, and the values of the stand-ins in them.
        self._staged: dict[Holder, dict[Any, Any]] = {}
        self._given: dict[Setting, tuple[Any, Node | None]] = {}
        self._originals: dict[Setting, Any] = {}
        self._parameters: dict[Holder, list[int]] = {}
        self._lengths: dict[tuple[Holder, Any], int] = {}

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        saved = [(holder.items, dict(holder.items)) for holder in self._study.holders]
        try:
            for holder in self._study.holders:
                self._stage(holder)
            yield
        finally:
            for items, contents in saved:
                items.clear()
                items.update(contents)

    def _stage(self, holder: Holder) -> None:
        study, counters = self._study, self._study.counters
        if holder.is_group:
            holder.items.update({key: False for key in IMPLEMENTATION_OPTIONS if key in holder.items})
            if study.representatives is not None:
                holder.items["params"] = [each for each in holder.items["params"] if id(each) in study.parameters]
            self._parameters[holder] = list(map(id, holder.items["params"]))
        else:
            holder.items.update(dict.fromkeys(_GRAPH_CHECKS, lambda: None))
        lists = {key: list(value) for key, value in holder.items.items() if type(value) is list and key != "params"}
        holder.items.update({key: value for key, value in lists.items() if is_tuple_of_settings(value)})
        settings = dict(holder.all_settings())
        self._lengths.update({(holder, each.key): each.index + 1 for each in settings if each.index is not None})
        settings.update({each: each.get() for each in counters if each.holder is holder})
        for setting, value in settings.items():
            self._originals[setting] = value
            if setting in counters:
                counter = counters[setting]
                is_set = not counter.is_late or stand_in_for(study.setting(counter.flag), _FLAG, self._context)
                value = stand_in_for(study.setting(setting), counter.form, self._context) if is_set else counter.blank
                setting.put(value)
            elif is_numeric(value):
                self.constants[study.setting(setting)] = float(value)
                setting.put(value := stand_in_for(study.setting(setting), Form.of(value), self._context))
            self._given[setting] = value, node_of(value) if is_numeric(value) else None
        self._staged[holder] = dict(holder.items)

    def collect(self, values: dict[Owner, dict[Node, Node]]) -> bool:
        """Adds what the step has assigned. Returns whether that was not known of some setting, or not its form."""
        has_learnt = False
        for holder, staged in self._staged.items():
            if holder.is_group and list(map(id, holder.items.get("params", ()))) != self._parameters[holder]:
                self._context.refuse("step() changes which parameters a group has; do that between steps")
            for key in {**staged, **holder.items}:
                value = holder.items.get(key, MISSING)
                # What happens inside any other object is watched from outside.
                is_other = value is self._given.get(Setting(holder, key, None, f"{holder.prefix}{key}"), (None,))[0]
                if key == "params" or key in _BOOKKEEPING or (is_other and type(value) is list):
                    continue
                if is_tuple_of_settings(value) and len(value) < self._lengths.get((holder, key), 0):
                    self._note_loss(holder, key)
                    continue
                for setting, item in holder.settings(key, value):
                    given, node = self._given.get(setting, (MISSING, None))
                    if not (
                        node_of(item) is node
                        if node and is_numeric(item) and _is_staged(item)
                        else is_same(item, given)
                    ):
                        has_learnt |= self._note_assignment(setting, item, staged.get(key, MISSING), values)
        return has_learnt

    def _note_loss(self, holder: Holder, key: Any) -> None:
        """The step has given the key a value that no program can keep."""
        if holder.is_group or key == "param_groups":
            self._context.refuse(
                f"step() assigns {holder.describe(key)} something else than a number; "
                "keep tensors in optimizer.state[p], and set options between steps"
            )
        self._study.lost_attributes[holder, key] = None

    def _note_assignment(
        self, setting: Setting, value: Any, staged: Any, values: dict[Owner, dict[Node, Node]]
    ) -> bool:
        study, holder, original = self._study, setting.holder, self._originals.get(setting, MISSING)
        is_late = original is MISSING or original is None
        fits = is_tuple_of_settings(staged) == (setting.index is not None) and (
            setting.index is None or setting in self._given
        )
        if not (fits and can_count(value) and (is_late or can_count(original))):
            self._note_loss(holder, setting.key)
            return False
        value = value if _is_staged(value) else self._context.stand_in_for(value)
        known = study.counters.get(setting)
        counter = known or Counter(setting, Form.of(value if is_late else original), is_late, original)
        form = counter.form.joined(Form.of(value)) or counter.form
        study.counters[setting] = counter = dataclasses.replace(
            counter, form=dataclasses.replace(form, on_device=False)
        )
        leaf = study.setting(setting)
        assert leaf.owner is not None
        values[leaf.owner][leaf] = nodes.cast(nodes.view(node_of(value), ()), torch.float64)
        if counter.is_late:
            values[leaf.owner][study.setting(counter.flag)] = nodes.const(1)
        return counter != known


_FLAG = Form.of(True)


def _is_staged(value: Any) -> bool:
    return type(value) is StandIn or not isinstance(value, torch.Tensor)
