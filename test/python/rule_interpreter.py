"""Runs the state and the rules that the tracer writes, from their text, with neither the compiler nor the runtime."""

import ast
import collections
import re
import struct

import torch

from fsdpc._capture.optimizer import OptimizerView
from fsdpc._capture.update.layout import flatten
from fsdpc._capture.update.tracer import UpdateTracer
from fsdpc._model.inventory import Inventory

DTYPES = {
    **{"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16, "i1": torch.bool},
    **{"i8": torch.int8, "ui8": torch.uint8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
}
TYPE = r"(\w+)(\[[\d, ]*\])(?: strides (\[[\d, ]*\]))?"
PLACE = r'(\w+)(?: "([^"]*)")?(?: of (\d+))?(?: group (\d+))?'
HOST = {
    **{"addf": "add", "subf": "sub", "mulf": "mul", "divf": "div", "negf": "neg", "remf": "fmod", "powf": "pow"},
    **{"maximumf": "maximum", "minimumf": "minimum", "absf": "abs", "roundeven": "round", "select": "where"},
    **{"andi": "logical_and", "ori": "logical_or", "xori": "logical_xor"},
}


class Refused(Exception):
    pass


def types_in(text):
    return [(DTYPES[d], ast.literal_eval(s), t and ast.literal_eval(t)) for d, s, t in re.findall(TYPE, text)]


def literals(text, values):
    text = re.sub(r"0x(\w{16})(?: : f64)?", lambda m: f"float('{struct.unpack('>d', bytes.fromhex(m[1]))[0]}')", text)
    return eval(
        "[" + re.sub(r"%(\d+)", r"v['%\1']", text) + "]",
        {**DTYPES, "v": values, "none": None, "true": True, "false": False},
    )


def call(name, arguments, types):
    _, packet, *overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet), overload[0] if overload else "default")
    named = dict(zip(op._schema.arguments, arguments, strict=False))
    options = {each.name: value for each, value in named.items() if each.kwarg_only and each.name != "memory_format"}
    results = op(*(value for each, value in named.items() if not each.kwarg_only), **options)
    results = list(results) if isinstance(results, tuple | list) else [results]
    assert [(each.dtype, list(each.shape)) for each in results] == [type[:2] for type in types], name
    return [each.clone(memory_format=torch.contiguous_format) for each in results]


class Interpreter:
    """Takes an optimizer's steps for it, on its model's parameters and gradients."""

    def __init__(self, model, optimizers, is_export=False):
        inventory = Inventory(model)
        self.parameters = {entry.name: entry.tensor for entry in inventory.parameters}
        view = OptimizerView(optimizers, inventory)
        self.tracer, self.view, self.is_export = UpdateTracer(view, inventory, is_export), view, is_export
        # By a parameter's name and a flat key.
        self.state, self.held = {}, view.present_state()
        for name, stores in {} if is_export else self.held.items():
            self.state.update({(name, key): torch.as_tensor(v).clone() for key, v in flatten(stores)[1].items()})
        self.texts = []

    def text(self):
        names = {name for name, parameter in self.parameters.items() if parameter.grad is not None}
        lines = self.tracer.lines_for_export(names, ())[0] if self.is_export else self.tracer.lines(names)
        text = "\n".join(lines)
        self.texts += [text] * (text not in self.texts)
        return text

    @torch.no_grad()
    def step(self):
        self.tracer.run_hooks(is_pre=True)
        text, self.settings = self.text(), self.tracer.current().settings()
        self.buffers = dict(re.findall(r'fsdp.buffer @"(.*?)" : .* constant = "0x(\w*)"', text))
        self.declared = {
            (name, key): rest for key, name, rest in re.findall(r'fsdp.state "(.*?)" of @"(.*?)" : (.*)', text)
        }
        changes, applied = [], collections.Counter()
        for applications, body in re.findall(r"fsdp.rule for (.*) \{\n((?:  .*\n)*)\}", text):
            for members in ast.literal_eval(applications.replace("@", "")):
                if all(self.parameters[name].grad is not None for name in members):
                    found = self.apply(members, [line.strip() for line in body.splitlines()])
                    changes += found or []
                    applied.update(members if found is not None else ())
        assert set(applied.values()) <= {1}
        for (kind, owner, key), value in changes:
            if kind == "weights":
                self.parameters[owner].copy_(value)
            elif kind == "state":
                self.state[owner, key] = value
            else:
                self.settings[owner][key] = value.item()
        self.tracer.load_settings(self.settings, only_counters=True)
        self.tracer.run_hooks(is_pre=False)

    def place(self, members, kind, key, member, group):
        if kind == "setting":
            return kind, int(group) if group else self.view.group_of()[members[0]], key
        return kind, members[int(member or 0)], key

    def get(self, place, type):
        kind, owner, key = place
        if kind == "setting":
            assert isinstance(self.settings[owner][key], float)
            return torch.tensor(self.settings[owner][key], dtype=torch.float64)
        if kind in ("weights", "gradient"):
            return (self.parameters[owner] if kind == "weights" else self.parameters[owner].grad).clone()
        assert kind == "presence" or ("in host" in self.declared[owner, key]) == (type == "f64")
        if kind == "presence":
            return torch.tensor((owner, key) in self.state)
        dtype, shape, _ = types_in(type + "[]")[0]
        return self.state.get((owner, key), torch.zeros(shape)).to(dtype)

    def apply(self, members, body):
        """Returns what it sets, or None if it does not apply."""
        values, changes = {}, []
        # As in the runtime, the host's part comes first.
        for line in sorted(body, key=lambda line: bool(re.search(r"\]( loc.*)?$", line))):
            names, _, rest = line.partition(" = ") if line[0] == "%" else ("", "", line)
            op, _, rest = rest.partition(" ")
            if op == "fsdp.only_if" and not values[rest]:
                return None
            if op == "fsdp.require" and not values[rest.partition(",")[0]]:
                raise Refused(rest)
            if op == "fsdp.set":
                *place, name = re.match(PLACE + r" to (%\d+)", rest).groups()
                changes.append((self.place(members, *place), values[name]))
            elif names:
                values.update(zip(names.split(", "), self.compute(members, op, rest, values), strict=True))
        return changes

    def compute(self, members, op, rest, values):
        text, _, type = rest.rpartition(" : ")
        operands = [values[name] for name in re.findall(r"%\d+", text)]
        if op == "fsdp.get":
            return [self.get(self.place(members, *re.match(PLACE, text).groups()), type)]
        if op == "compute.call":
            name, arguments = re.match(r'"(.*?)"\((.*)\)', text).groups()
            given, results = map(types_in, type.split(" -> "))
            assert [(each.dtype, list(each.shape)) for each in operands] == [each[:2] for each in given]
            return call(name, literals(arguments, values), results)
        if op == "compute.view":
            _, shape, strides = types_in(type)[1]
            strides = strides or torch.empty(shape, device="meta").stride()
            return [operands[0].as_strided(shape, strides, int(text.partition(" offset ")[2] or 0))]
        if op == "fsdp.read_buffer":
            [(dtype, shape, _)] = types_in(type)
            return [torch.frombuffer(bytearray.fromhex(self.buffers[text[2:-1]]), dtype=dtype).view(shape)]
        if op == "arith.constant":
            return [torch.tensor(literals(text or rest, {})[0], dtype=DTYPES[type if text else "i1"])]
        if op == "fsdp.upload" or " to " in type:
            assert operands[0].dtype == DTYPES[type.split(" to ")[0] if " to " in type else "f64"]
            return [operands[0].to(DTYPES[type.split(" ")[-1].removesuffix("[]")])]
        assert {each.dtype for each in operands[op == "arith.select" :]} == {DTYPES[type]}
        name = text[1:3] if op == "arith.cmpf" else op.partition(".")[2]
        return [getattr(torch, HOST.get(name, name))(*operands)]
