"""A trainer follows the Python state that its step reads."""

import argparse
import array as array_module
import configparser
import copy
import dataclasses
import functools
import math
import multiprocessing
import os
import sys
import threading
import types
import warnings
import weakref
from collections import defaultdict

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from fsdpc._capture.graph import Variant
from fsdpc._capture.program import Capture, Example
from fsdpc._model.inventory import Inventory
from models import assert_same_curve, assert_same_weights, numbers, oracle_step

BATCH = {"x": torch.linspace(-2, 3, 24).view(6, 4).sin(), "y": torch.tensor([0, 2, 1, 1, 0, 2])}
SCALE = 1.0
settings = types.ModuleType("settings")


class Net(nn.Module):
    def __init__(self, function=lambda _, h: h, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.act, self.drop, self.last = nn.Linear(4, 5), nn.Tanh(), nn.Dropout(0.0), nn.Linear(5, 3)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.function(self, self.drop(self.act(self.first(x)))))


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)


def capture_of(model, loss_fn=classify):
    """A batch of one sample is the quickest to trace."""
    return Capture(
        Inventory(model), adamw(model), Example.fixed({key: each[:1] for key, each in BATCH.items()}), loss_fn, None
    )


def traced(model, loss_fn=classify):
    """The program's text and its guards."""
    text, state = capture_of(model, loss_fn).program(Variant(), frozenset(), ())
    return text, state.guards()


def assert_follows(build, steps):
    """`build` gives a model, a loss function, and a function that is called with the step's number before each."""
    reference, loss_fn, change = build()
    optimizer, expected = adamw(reference), []
    for step in range(steps):
        change(step)
        expected.append(oracle_step(reference, optimizer, loss_fn(reference, BATCH)))
    model, loss_fn, change = build()
    change(0)
    trainer, actual = fsdpc.Trainer(model, adamw(model), BATCH, loss_fn), []
    for step in range(steps):
        change(step) if step else None
        actual.append(numbers(trainer.step(BATCH)))
    assert_same_curve(actual, expected)
    assert_same_weights(trainer.state_dict(), reference.state_dict())


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Renaming:
    """As the configurations of transformers do."""

    def __init__(self):
        self.inner_name = 1.0

    def __getattribute__(self, name):
        return super().__getattribute__({"scale": "inner_name"}.get(name, name))


def everything_that_can_change(monkeypatch):
    """A model and a loss that read state of every kind, and a change for each kind."""

    class Base:
        shared = 1.0

    class Objective(Base):
        def __init__(self):
            self.own, self.by_name, self.in_vars = 1.0, 1.0, 1.0

        @property
        def doubled(self):
            return 2 * self.own

        @torch.enable_grad()
        def loss(self, model, batch, options, default=1.0, *, keyword=1.0):
            factors = [self.shared, self.doubled, getattr(self, "by_" + options["suffix"]), vars(opened)["hidden"]]
            factors += [default, keyword, cell, SCALE, settings.scale, getattr(model, "optional", 1.0), *weights]
            factors += [slotted.scale, renaming.scale, namespace.scale, nested["loss"]["scale"], nested.get("new", 1.0)]
            factors += [len(members), float(os.environ["FSDPC_TEST_SCALE"]), float(array[1]), listed.tolist()[0]]
            factors += [raw[0], packed[0]]
            factors += [getattr(model.last.bias, "mark", 1.0), torch.ones(()).element_size()]
            return F.cross_entropy(model(batch["x"]), batch["y"], class_weights) * math.prod(factors)

    def set_cell():
        nonlocal cell
        cell = 2.0

    monkeypatch.setattr(settings, "scale", 1.0, raising=False)
    monkeypatch.setenv("FSDPC_TEST_SCALE", "1")
    cell, weights, members, nested = 1.0, [1.0], {"a"}, {"loss": {"scale": 1.0}}
    slotted, renaming, namespace, opened = Slotted(), Renaming(), argparse.Namespace(scale=1.0), Objective()
    opened.hidden = 1.0
    raw, packed = bytearray([1]), array_module.array("d", [1])
    array, listed, class_weights = numpy.ones(3), torch.ones(2), torch.ones(3)
    model, objective = Net(lambda m, h: h * 2 if m.mode == "double" else h, mode="plain"), Objective()
    loss_fn = functools.partial(objective.loss, options={"suffix": "name"})
    function, undo = Objective.loss.__wrapped__, []
    changes = {
        "a string": lambda: setattr(model, "mode", "double"),
        "dropout's p": lambda: setattr(model.drop, "p", 0.5),
        "a patched forward": lambda: setattr(model.act, "forward", torch.sigmoid),
        "a module without parameters": lambda: setattr(model, "act", nn.ReLU()),
        "a patched class": lambda: monkeypatch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight.T),
        "a patched function of torch": lambda: monkeypatch.setattr(F, "dropout", lambda x, *_: x * 3),
        "a forward hook": lambda: model.first.register_forward_hook(lambda *a: a[2] * 3),
        "a pre-hook": lambda: model.last.register_forward_pre_hook(lambda _, x: x[0] + 1),
        "a backward hook": lambda: model.last.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
        "a parameter's hook": lambda: model.last.weight.register_hook(lambda g: g * 2),
        "a global hook": lambda: undo.append(nn.modules.module.register_module_forward_hook(lambda *a: a[2] * 2)),
        "an attribute that was absent": lambda: setattr(model, "optional", 2.0),
        "an attribute of a parameter": lambda: setattr(model.last.bias, "mark", 2.0),
        "a base class's attribute": lambda: setattr(Base, "shared", 2.0),
        "one that hides the class's": lambda: setattr(objective, "shared", 3.0),
        "what a property reads": lambda: setattr(objective, "own", 2.0),
        "a computed name": lambda: setattr(objective, "by_name", 2.0),
        "through vars": lambda: setattr(opened, "hidden", 2.0),
        "a default": lambda: setattr(function, "__defaults__", (2.0,)),
        "a keyword's default": lambda: function.__kwdefaults__.update(keyword=2.0),
        "a partial's argument": lambda: loss_fn.keywords.update(default=5.0),
        "a cell": set_cell,
        "a global": lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0),
        "another module's global": lambda: setattr(settings, "scale", 2.0),
        "a list's item": lambda: weights.__setitem__(0, 2.0),
        "a longer list": lambda: weights.append(2.0),
        "a set": lambda: members.add("b"),
        "a nested dict": lambda: nested["loss"].update(scale=2.0),
        "a key that was absent": lambda: nested.update(new=2.0),
        "a slot": lambda: setattr(slotted, "scale", 2.0),
        "a renamed attribute": lambda: setattr(renaming, "inner_name", 2.0),
        "a namespace": lambda: setattr(namespace, "scale", 2.0),
        "the environment": lambda: monkeypatch.setenv("FSDPC_TEST_SCALE", "2"),
        "an array": lambda: array.fill(2),
        "a bytearray": lambda: raw.__setitem__(0, 2),
        "an array of Python's": lambda: packed.__setitem__(0, 2),
        "a tensor that is read as a list": lambda: listed.mul_(2),
        "a tensor's data": lambda: class_weights.data[0].mul_(2),
        "a tensor through NumPy": lambda: class_weights.numpy().fill(3),
        "the default dtype": lambda: torch.set_default_dtype(torch.float64),
    }
    return model, loss_fn, changes, undo


@pytest.mark.parametrize("traces_again", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_each_kind_of_change_fails_the_guards(traces_again, monkeypatch):
    model, loss_fn, changes, undo = everything_that_can_change(monkeypatch)
    text, state = capture_of(model, loss_fn).program(Variant(), frozenset(), ())
    try:
        for name, change in changes.items():
            guards = state.guards()
            assert not guards.changes(), name
            change()
            assert guards.changes(), name
            if traces_again:
                before, (text, state) = text, capture_of(model, loss_fn).program(Variant(), frozenset(), ())
                assert text != before, name
    finally:
        torch.set_default_dtype(torch.float32)
        for handle in undo:
            handle.remove()


class Options:
    __match_args__ = ("mode",)

    def __init__(self):
        self.mode, self.unnamed = "plain", 1.0


def test_settings_that_are_read_indirectly_fail_the_guards(tmp_path):
    @functools.cache
    def singleton():
        return {"scale": 1.0}

    @functools.lru_cache
    def cached():
        return 1.5

    def unpacked():
        return [math.prod(each for each in options.__dict__.values() if each != "plain") for options in listed]

    def matching():
        match matched:
            case Options("plain"):
                return 1.0
        return 2.0

    def function(model, h):
        factors = [singleton()["scale"], cached(), *unpacked(), matching(), vars(copy.deepcopy(copied))["unnamed"]]
        factors += [shared.value, 1 + event.is_set(), parser.getfloat("loss", "scale"), weak[model]]
        return h * math.prod(factors) * float(file.read_text())

    listed, matched, copied, model = [Options()], Options(), Options(), Net(function)
    shared, event, weak = multiprocessing.Value("d", 1), threading.Event(), weakref.WeakKeyDictionary({model: 1})
    parser, file = configparser.ConfigParser(), tmp_path / "scale"
    parser["loss"] = {"scale": "1"}
    file.write_text("1")
    state = capture_of(model).program(Variant(), frozenset(), ())[1]
    for number, change in enumerate(
        [
            lambda: singleton().update(scale=2.0),
            cached.cache_clear,
            lambda: vars(listed[0]).update(other=2.0),
            lambda: setattr(matched, "mode", "other"),
            lambda: setattr(copied, "unnamed", 2.0),
            lambda: setattr(shared, "value", 2),
            event.set,
            lambda: parser.set("loss", "scale", "2"),
            lambda: weak.update({model: 2}),
            lambda: file.write_text("2.0"),
        ]
    ):
        guards = state.guards()
        assert not guards.changes(), number
        change()
        assert guards.changes(), number


def test_evaluation_in_inference_mode_leaves_training_possible():
    model = Net()
    expected = classify(model, BATCH)
    trainer = fsdpc.Trainer(model, adamw(model), BATCH, classify)
    with torch.inference_mode():
        torch.testing.assert_close(trainer.evaluate(BATCH).loss, expected)
    torch.testing.assert_close(trainer.step(BATCH).loss, expected)


def test_a_late_optimizer_hook_runs_and_a_late_buffer_is_refused():
    model = Net(lambda m, h: h if m.table is None else h * m.table)
    model.register_buffer("table", None)
    optimizer = adamw(model)
    trainer = fsdpc.Trainer(model, optimizer, BATCH, classify)
    calls = []
    with optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments)):
        trainer.step(BATCH)
    trainer.step(BATCH)
    assert calls == [(optimizer, (optimizer,), {})]
    model.table = torch.ones(5)
    with pytest.raises(fsdpc.StepError, match="'table' got its tensor after Trainer"):
        trainer.step(BATCH)


def test_the_order_in_which_tables_are_computed_is_not_part_of_the_program():
    def function(m, h):
        tables = {name: getattr(torch.arange(5.0) + len(name), name)() for name in m.names}
        return h * tables["cos"] + tables["sqrt"]

    assert traced(Net(function, names=["cos", "sqrt"]))[0] == traced(Net(function, names=["sqrt", "cos"]))[0]


def test_what_the_step_does_not_read_fails_no_guard():
    def loss_fn(model, batch):
        run["losses"].append(loss := classify(model, batch) * run["weight"] * model.options[0] * run.get("more", 1))
        model.kept = loss.detach()
        return loss

    model, run = Net(options=[1.0], global_step=0), {"weight": 0.5, "step": 0, "losses": []}
    _, guards = traced(model, loss_fn)
    for step in range(3):
        model.global_step, model.notes, model.kept, run["step"], run[f"epoch {step}"] = step, [step], step, step, step
        run["losses"].append(step)
        # Equal values, in new objects.
        run["weight"], model.options = float("0.5"), [1.0]
        assert not guards.changes()
    model.options[0] = 2.0
    assert [change.label for change in guards.changes()] == ["options[0]"]


def test_a_change_compiles_once_and_changing_it_back_reuses_the_program(programs):
    def build():
        model, handles = Net(lambda m, h: h.square() if m.squares else h, squares=False), []

        def change(step):
            model.squares, model.global_step = step in (1, 3), step
            if step == 5:
                handles.append(model.last.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)))
                handles.append(model.first.register_forward_hook(lambda *arguments: 3 * arguments[2]))
            while step == 6 and handles:
                handles.pop().remove()

        return model, classify, change

    assert_follows(build, 8)
    assert len(programs) == 3


def test_a_replaced_parameter_and_edits_of_the_optimizers_state_are_refused():
    model = Net()
    optimizer, old = adamw(model), dict(model.last.named_parameters())
    trainer = fsdpc.Trainer(model, optimizer, BATCH, classify)
    optimizer.state.clear()
    trainer.step(BATCH)
    model.last.load_state_dict(nn.Linear(5, 3).state_dict(), assign=True)
    for call in (trainer.step, trainer.evaluate):
        with pytest.raises(fsdpc.StepError, match=r"the parameter 'last.weight' was replaced"):
            call(BATCH)
    model.last.weight, model.last.bias = old["weight"], old["bias"]

    state, weight = optimizer.state, model.last.weight
    edits = [state.clear, lambda: state.pop(weight, None), lambda: state.__delitem__(weight)]
    edits += [lambda: state.update({weight: {}}), lambda: state[weight].update(step=0), lambda: state[weight].clear()]
    edits += [lambda: [each["exp_avg"].zero_() for each in state.values()]]
    for edit in edits:
        with pytest.raises(fsdpc.StateError, match=r"optimizer.state is sharded.*load_optimizer_state_dict"):
            edit()
    optimizer.state = defaultdict(dict)
    with pytest.raises(fsdpc.StepError, match=r"optimizer.state was replaced"):
        trainer.step(BATCH)
    trainer.load_optimizer_state_dict({**trainer.optimizer_state_dict(), "state": {}})
    trainer.step(BATCH)
    assert trainer.optimizer_state_dict()["state"]["last.bias"]["step"] == 1


def test_a_step_that_is_traced_again_and_again_says_why(programs):
    model = Net(lambda m, h: h if m.phase else -h, phase="0")
    trainer = fsdpc.Trainer(model, adamw(model), {key: each[:1] for key, each in BATCH.items()}, classify)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step in range(1, 11):
            model.phase = str(step)
            trainer.step({key: each[:1] for key, each in BATCH.items()})
    assert [(str(each.message)[:20], each.filename) for each in seen] == [("phase keeps changing", __file__)]
    assert len(set(programs)) == 1
