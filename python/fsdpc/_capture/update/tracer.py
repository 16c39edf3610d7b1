"""Keeps the traced update in step with the optimizers, and their Python side in step with the program."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._model.inventory import Inventory
from ...errors import CaptureError
from ..backward import gradient_dtype
from ..optimizer import OptimizerView
from ..python_state.holders import MISSING
from .family import Family, step_of
from .hooks import Hooks, name_of, numbers_of, tables_of
from .layout import Form, Layout, LayoutError, Structure, flatten
from .settings import ATTRIBUTE_PREFIX, Holder, Settings, is_numeric, is_tuple_of_settings, signature
from .staged_state import Initial
from .study import Subject
from .update import Update

_TRACES_BEFORE_WARNING = 8


class UpdateTracer:
    """For an export, all hooks are traced, and the state that the optimizers now hold is where the program starts."""

    def __init__(self, view: OptimizerView, inventory: Inventory, is_export: bool) -> None:
        self._view, self._inventory, self._is_export = view, inventory, is_export
        self._hooks = Hooks(inventory, is_export)
        # What the parameters' state may be from the optimizers' own steps, or from earlier programs.
        self._earlier: dict[str, Layout] = {}
        self._initial: dict[str, tuple[Structure, Mapping[str, Any]]] = {}
        self._note_held_state()
        self._update: Update | None = None
        self._signature: object = None
        self._blank_settings: list[Settings] = []
        # The texts that programs have been made of, by the parameters that get a gradient.
        self._texts: dict[frozenset[str], list[str]] = {}
        self._traces: collections.Counter[str] = collections.Counter()
        self._warned: set[str] = set()
        # It counts the traces that need other programs than the one before.
        self.revision = 0

    def _note_held_state(self) -> None:
        entries = {entry.name: entry.tensor for entry in self._inventory.parameters}
        held = {}
        for name, stores in self._view.present_state().items():
            try:
                held[name] = structure, values = flatten(stores)
            except LayoutError as error:
                raise CaptureError(
                    f"in the optimizer's state of '{name}', {error}; it may be a dict of tensors, numbers, strings, "
                    "and lists or dicts of those"
                ) from None
            forms = {key: _widened(Form.of(value), entries[name]) for key, value in values.items()}
            self._earlier[name] = Layout((structure,), forms)
        if not self._is_export:
            return
        for name, (structure, values) in held.items():
            known = self._earlier[name].forms
            self._initial[name] = structure, {k: _as_initial(v, known[k], entries[name]) for k, v in values.items()}
        if any(value is None for _, values in self._initial.values() for value in values.values()):
            self._initial.clear()
        self._earlier.clear()

    def current(self) -> Update:
        """Traces the step again if anything has changed that the last trace depends on."""
        old, families = self._update, self._view.families()
        changes = [] if old is None else old.changes()
        if old is not None and not changes and self._signature == _signature(families, old):
            return old
        group_of = self._view.group_of()
        real = [e.name for e in self._inventory.parameters if e.name in group_of and e.tensor.is_floating_point()]
        known = dict(self._earlier), self._initial, () if old is None else old.counters
        subject = Subject(self._inventory, families, group_of, frozenset(real), *known)
        with torch.inference_mode(False):
            new = Update(subject, self._hooks)
        if old is not None and not self._is_equivalent(old, new):
            self.revision += 1
            self._texts.clear()
        self._update, self._signature = new, _signature(families, new)
        self._blank_settings = new.settings(is_blank=True)
        self._earlier.update(new.layouts)
        self._warn(new, changes)
        return new

    def _is_equivalent(self, old: Update, new: Update) -> bool:
        with contextlib.suppress(CaptureError):
            is_same = (
                old.subject.optimized == new.subject.optimized
                and self._blank_settings == new.settings(is_blank=True)
                and old.all_lines == new.all_lines
            )
            return is_same and all(new.lines(names) == text for names, text in self._texts.items())
        return False

    def _warn(self, update: Update, changes: Sequence[str]) -> None:
        messages = [
            f"{each.subject.name}.step() runs only while it is traced, so it will not {what}"
            for each in update.traces
            for what in each.omissions
        ]
        self._traces.update(changes[:1])
        if changes and self._traces[changes[0]] == _TRACES_BEFORE_WARNING:
            messages.append(
                f"{changes[0]} keeps changing, and the optimizer's step is traced again each time, which is slow; "
                "a number in a group that only takes part in arithmetic would not cost that"
            )
        for message in (each for each in messages if each not in self._warned):
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def lines(self, with_gradient: Collection[str]) -> list[str]:
        """The state and the rules of a Trainer's program."""
        with torch.inference_mode(False):
            self._texts[frozenset(with_gradient)] = lines = self.current().lines(with_gradient)
        return lines

    def lines_for_export(self, trained: Collection[str], left_out: Collection[str]) -> tuple[list[str], set[str]]:
        update = self.current()
        for name, layout in update.layouts.items():
            if name in trained and not layout.starts_empty():
                raise CaptureError(
                    f"the optimizer's step() needs state of '{name}' that it does not create itself, and an executable "
                    "starts without any; create it in step(), where it is found missing"
                )
        if not self._initial and self._view.present_state(with_meta=False):
            warnings.warn(
                "the export leaves out the state that the optimizer holds, and so starts afresh", stacklevel=4
            )
        return update.lines_for_export(trained, left_out)

    def run_hooks(self, is_pre: bool) -> None:
        """Runs those that are not traced. A program takes all optimizers' steps at once, so they run around that."""
        update = self._update or self.current()
        if not any(table for family in update.families for table, _ in tables_of(family.members.values())):
            return
        update = self.current() if is_pre else update
        families = list(update.families)
        for call in (call for each in update.traces for call in each.hook_calls if call.is_pre == is_pre):
            at = next(n for n, each in enumerate(families) if any(call.optimizer is o for o in each.members.values()))
            # In PyTorch, these would see a change one step later or earlier.
            others = (families[:at] if is_pre else families[at + 1 :]) + [families[at]] * (not call.is_outermost)
            before = [numbers_of(each) for each in others], not call.is_outermost and update.changes()
            self._hooks.run(call)
            if before != ([numbers_of(each) for each in others], not call.is_outermost and update.changes()):
                raise CaptureError(
                    f"{name_of(call.hook)} changes a setting in the middle of the step, which a program takes as a "
                    "whole; make it the first pre-hook of the first optimizer, or the last post-hook of the last"
                )

    def load_settings(self, groups: Sequence[Settings], only_counters: bool) -> None:
        """Gives the optimizers what a program has assigned, or a checkpoint holds."""
        update = self._update
        assert update is not None
        for counter in update.counters:
            counter.load(groups[counter.setting.holder.group])
        for setting in () if only_counters else update.declared:
            if not setting.holder.prefix and groups[setting.holder.group].get(setting.name) is not None:
                setting.load(groups[setting.holder.group][setting.name])

    def has_counters(self) -> bool:
        return self._update is not None and bool(self._update.counters)

    def described_groups(self) -> list[dict[str, Any]]:
        """Copies, with names in place of the parameters. What an optimizer counts itself is in its first group."""
        groups = self._view.described_groups()
        for setting in (counter.setting for counter in self.current().counters if counter.setting.holder.prefix):
            if setting.get() is not MISSING:
                groups[setting.holder.group][setting.name] = copy.deepcopy(setting.get())
        return groups

    def load_groups(self, described: Sequence[Mapping[str, Any]]) -> None:
        for group, new in zip(self._view.groups(), described, strict=True):
            own = (key for key in new if key != "params" and not str(key).startswith(ATTRIBUTE_PREFIX))
            group.update({key: copy.deepcopy(new[key]) for key in own})
        for counter in self.current().counters:
            setting, new = counter.setting, described[counter.setting.holder.group]
            if setting.holder.prefix and setting.name in new:
                setting.put(copy.deepcopy(new[setting.name]))
            elif counter.is_late and (setting.name if setting.holder.prefix else setting.key) not in new:
                setting.put(counter.blank)

    @contextlib.contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """If the block raises, the optimizers get their settings back."""
        holders = [holder for family in self._view.families() for holder in family.groups + family.attributes]
        saved, earlier = [(holder.items, dict(holder.items)) for holder in holders], dict(self._earlier)
        try:
            yield
        except BaseException:
            self._earlier = earlier
            for items, contents in saved:
                items.clear()
                items.update(contents)
            raise


def _widened(form: Form, parameter: torch.Tensor) -> Form:
    """State that follows a 16-bit parameter's dtype is float32 in a program."""
    return dataclasses.replace(form, dtype=gradient_dtype(form.dtype)) if form.dtype is parameter.dtype else form


def _as_initial(value: Any, form: Form, parameter: torch.Tensor) -> Any:
    """It is None if a program cannot hold it."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta or value.is_complex() or not value.numel():
        return None
    if bool((value == (first := value.flatten()[0])).all()):
        return Initial(form, float(first))
    is_copy = (
        value.shape == parameter.shape and not parameter.is_meta and bool((value == parameter.to(value.device)).all())
    )
    return Initial(form, None) if is_copy else None


def _signature(families: Sequence[Family], update: Update) -> object:
    """All about the optimizers that a trace depends on, unless it watches that itself."""
    assigned = {(id(setting.holder.items), setting.key) for setting in update.assigned}
    is_watched = any(each.guards is not None for each in update.traces)

    def of_holder(holder: Holder) -> object:
        items, defaults = holder.items, getattr(holder.optimizer, "defaults", ())
        if holder.prefix:
            keys = [
                key for key, value in items.items() if is_watched and (is_numeric(value) or is_tuple_of_settings(value))
            ]
        else:
            keys = [key for key in items if key != "params" and (is_watched or key in defaults)]
        parameters = () if holder.prefix else list(map(id, items["params"]))
        return id(items), parameters, {k: signature(items[k]) for k in keys if (id(items), k) not in assigned}

    return [
        (
            step_of(family.optimizer),
            [list(table.values()) for table, _ in tables_of(family.members.values())],
            [of_holder(holder) for holder in family.groups + family.attributes],
        )
        for family in families
    ]
