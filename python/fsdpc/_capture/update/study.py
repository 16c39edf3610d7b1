"""What is known about an update, and grows while its paths are traced."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._model.inventory import Inventory
from ...errors import CaptureError
from .. import syntax
from ..backward import gradient_dtype
from ..graph import Origin
from ..recorder import storage_key
from . import nodes
from .family import Family, step_of
from .layout import Form, Layout, Structure, flatten
from .nodes import ROOT, Node, Owner
from .settings import Counter, Holder, Setting, signature


class Restart(BaseException):
    """Something has been learnt that the paths so far were traced without."""


class Entangled(BaseException):
    """The step of one optimizer in a list uses a parameter of another."""


class Untraceable(CaptureError):
    """It may go away once the branches on settings are fixed as they now go."""


@dataclass(frozen=True)
class Subject:
    """What to trace. `earlier` has state that parameters may hold already, and `initial` what they start with."""

    inventory: Inventory
    families: Sequence[Family]
    # The parameters of all optimizers, and those that get a gradient.
    optimized: Collection[str]
    with_gradient: Collection[str]
    earlier: Mapping[str, Layout] = field(default_factory=dict)
    initial: Mapping[str, tuple[Structure, Mapping[str, Any]]] = field(default_factory=dict)
    # Those of an earlier trace. One that the first step has created by now stays late, so that the text stays.
    counters: Sequence[Counter] = ()

    @property
    def name(self) -> str:
        return " and ".join(type(family.optimizer).__name__ for family in self.families)

    @property
    def place(self) -> str:
        """Where a refusal points to, if no single line is at fault."""
        code = getattr(inspect.unwrap(step_of(self.families[0].optimizer)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno} ({self.name})" if code else self.name

    def representatives(self) -> dict[str, str]:
        """For each parameter, the first of its group that has the same type, and state of the same kind."""
        names = {id(entry.tensor): entry.name for entry in self.inventory.parameters}
        firsts: dict[object, str] = {}
        representatives = {}
        with torch._C.DisableTorchFunction():
            for holder in (holder for family in self.families for holder in family.groups):
                for tensor in holder.items["params"]:
                    name, earlier = names[id(tensor)], self.earlier.get(names[id(tensor)])
                    state = earlier and (earlier.structures, *earlier.forms.items()), repr(self.initial.get(name))
                    table = self.inventory.tables.get(name)
                    kind = holder, tensor.shape, tensor.dtype, name in self.with_gradient, state, table
                    representatives[name] = firsts.setdefault(kind, name)
        # A parameter that a group lists twice takes two steps.
        listed = sum(len(each.items["params"]) for family in self.families for each in family.groups)
        is_twice = len(representatives) < listed
        return {name: name for name in representatives} if is_twice else representatives


class Study:
    """`is_specialised` says, by a setting's name, whether the branches on it go only as they do now.

    With `representatives`, the step sees only the parameters that represent themselves.
    """

    def __init__(
        self, subject: Subject, is_specialised: Callable[[str], bool], representatives: Mapping[str, str] | None = None
    ) -> None:
        self.subject, self.is_specialised, self.representatives = subject, is_specialised, representatives
        entries = subject.inventory.parameters + subject.inventory.buffers
        self.entries = {id(entry.tensor): entry for entry in entries}
        self.holders = [holder for family in subject.families for holder in family.holders]
        self.stores = {family: family.stores() for family in subject.families}
        self.groups = {each.group: Owner(ROOT, each.group) for each in self.holders if not each.prefix}
        # Groups with the same fixed options fail alike.
        self.options: dict[Owner, object] = {}
        self.parameters: dict[int, Owner] = {}
        self.tensors: dict[Owner, Tensor] = {}
        self.family_of: dict[Owner, Family] = {}
        for family, holder in ((outer, each) for outer in subject.families for each in outer.groups):
            fixed = (signature(value) for _, value in holder.all_settings())
            self.options[self.groups[holder.group]] = tuple(each for each in fixed if each not in (int, float))
            for tensor in holder.items["params"]:
                name = self.entries[id(tensor)].name
                if representatives is not None and representatives[name] != name:
                    continue
                owner = Owner(self.groups[holder.group], len(self.parameters), name)
                owner = self.parameters.setdefault(id(tensor), owner)
                self.tensors[owner], self.family_of[owner] = tensor, family
        self.with_gradient = {owner for owner in self.tensors if owner.name in subject.with_gradient}
        self.weights = {owner: self._leaf_like("weights", owner) for owner in self.tensors}
        self.gradients = {owner: self._leaf_like("gradient", owner) for owner in self.with_gradient}
        self.empty = {family: flatten([{}] * len(stores))[0] for family, stores in self.stores.items()}

        self.forms: dict[Owner, dict[str, Form]] = defaultdict(dict)
        # What is expected of keys that have not been seen yet.
        self.hints: Mapping[Owner, Mapping[str, Form]] = {}
        self.counters: dict[Setting, Counter] = {}
        for counter, holder in itertools.product(subject.counters, self.holders):
            if counter.is_late and counter.fits() and counter.setting.holder.items is holder.items:
                setting = replace(counter.setting, holder=holder)
                self.counters[setting] = replace(counter, setting=setting)
        # Keys of state whose numbers the step needs as they are, with the refusal in case they change.
        self.pinned: dict[str, str] = {}
        # The values of those, and of truth values that have never been seen to change.
        self.pinned_values: dict[tuple[Owner, str], Any] = {}
        self.changing_flags: set[tuple[Owner, str]] = set()
        # Functions of settings that must keep their present values.
        self.fixed: dict[Node, tuple[float, Origin]] = {}
        # For each parameter, the row lengths of the matrices that the step reshapes it to.
        self.blocks: dict[Owner, set[int]] = defaultdict(set)
        # By the id of a tensor that the step reads.
        self.constants: dict[int, tuple[Tensor, Node]] = {}
        # Attributes that the step assigns something else than a number, and whether it prints.
        self.lost_attributes: dict[tuple[Holder, str], None] = {}
        self.prints = False

    def _leaf_like(self, kind: str, owner: Owner) -> Node:
        with torch._C.DisableTorchFunction():
            tensor = self.tensors[owner]
            return nodes.leaf(kind, owner, None, gradient_dtype(tensor.dtype), tuple(tensor.shape), on_device=True)

    def state(self, owner: Owner, key: str, form: Form | None = None) -> Node:
        form = form or self.forms[owner][key]
        return nodes.leaf(
            "state", owner, key, form.dtype if form.on_device else torch.float64, form.shape, form.on_device
        )

    def expected(self, owner: Owner, key: str, form: Form) -> Form:
        hint = self.hints.get(owner, {}).get(key)
        return (hint and form.joined(hint)) or form

    def setting(self, setting: Setting) -> Node:
        return nodes.leaf("setting", ROOT if setting.holder.prefix else self.groups[setting.holder.group], setting)

    @functools.cached_property
    def _storages(self) -> set[int]:
        return {storage_key(entry.tensor) for entry in self.entries.values()}

    def is_alias_of_model(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._storages

    def constant(self, tensor: Tensor) -> Node:
        if id(tensor) not in self.constants:
            if tensor.dim() or tensor.is_complex():
                data = syntax.tensor_bytes(tensor)
                name = "optimizer/" + hashlib.sha256(f"{tensor.dtype}{tensor.shape}{data}".encode()).hexdigest()[:16]
                node = nodes.make("buffer", (), tensor.dtype, tuple(tensor.shape), (name, data))
            else:
                node = nodes.const(tensor.item(), tensor.dtype)
            self.constants[id(tensor)] = tensor, node
        return self.constants[id(tensor)][1]
