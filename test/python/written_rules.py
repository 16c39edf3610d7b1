"""Writes a Python function as an optimizer rule, call by call, and runs the kernel that the compiler makes of it.

The function itself is the oracle. It takes tensors and numbers by name, and returns the tensors that it sets.
"""

import ctypes
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from emulated import call_aten
from fsdpc._capture.syntax import element_type, literal
from fused_step import evaluate, read_op, tensors_of
from programs import BIN, succeed
from ptx import Module

# Those of fsdpc/update_abi.h.
THREADS, BLOCK_ELEMENTS, TABLE_RANGES, TABLE_WORDS = 256, 16384, 64, 448
NUMBERS = {"a": 0.9, "b": 0.03, "c": 1e-3}


def type_of(tensor):
    strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
    return f"{element_type(tensor.dtype)}{list(tensor.shape)}{strides}"


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.lines, self.names = [], {}

    def define(self, tensor, op):
        # Holding the tensor keeps its id from being used again.
        self.names[id(tensor)] = f"%{len(self.lines)}", tensor
        self.lines.append(f"%{len(self.lines)} = {op}")

    def text_of(self, value):
        if isinstance(value, torch.Tensor):
            return self.names[id(value)][0]
        if isinstance(value, list):
            return f"[{', '.join(map(self.text_of, value))}]"
        if isinstance(value, torch.dtype):
            return element_type(value)
        return literal(value) if isinstance(value, int | float) else "none"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        inputs = ", ".join(type_of(each) for each in args if isinstance(each, torch.Tensor))
        if operator.is_view:
            offset = result.storage_offset() - args[0].storage_offset()
            self.define(result, f"compute.view {self.text_of(args[0])} offset {offset} : {inputs} -> {type_of(result)}")
        else:
            arguments = ", ".join(map(self.text_of, [*args, *[result.dtype] * ("dtype" in (kwargs or {}))]))
            callee = str(operator).removesuffix(".default")
            self.define(result, f'compute.call "{callee}"({arguments}) : ({inputs}) -> {type_of(result)}')
        return result


@dataclass(frozen=True)
class Rule:
    function: Callable
    dtype: torch.dtype = torch.float32
    # Each key's dtype, or its dtype and its shape if that is not the parameter's.
    state: dict = field(default_factory=dict)
    shape: tuple = (3, 5)

    @property
    def wide(self):
        return torch.promote_types(self.dtype, torch.float32)

    def state_tensors(self):
        kinds = {key: kind if isinstance(kind, tuple) else (kind, self.shape) for key, kind in self.state.items()}
        return {key: torch.zeros(shape, dtype=dtype) for key, (dtype, shape) in kinds.items()}

    def numbers(self):
        return {key: torch.tensor(value, dtype=self.wide) for key, value in NUMBERS.items()}

    def text(self, name):
        recorder, state, numbers = _Recorder(), self.state_tensors(), self.numbers()
        tensors = {key: torch.ones(self.shape, dtype=self.wide) for key in ("weights", "gradient")} | state
        places = {key: f'state "{key}"' if key in state else key for key in tensors}
        for key, tensor in tensors.items():
            recorder.define(tensor, f"fsdp.get {places[key]} : {type_of(tensor)}")
        for key, number in numbers.items():
            recorder.lines.append(f'%{key} = fsdp.get setting "{key}" : f64')
            recorder.define(number, f"fsdp.upload %{key} : {type_of(number)}")
        with recorder:
            results = self.function(**tensors, **numbers)
        sets = [f"fsdp.set {places[key]} to {recorder.text_of(new)} : {type_of(new)}" for key, new in results.items()]
        states = [f'fsdp.state "{key}" of @{name} : {type_of(tensor)}' for key, tensor in state.items()]
        return "\n".join([*states, f"fsdp.rule for [[@{name}]] {{", *recorder.lines, *sets, "}"])


def model_text(rules):
    """A model with a parameter for each rule, under the rule's name."""
    declarations, gradients, emits = [], [], []
    for name, rule in rules.items():
        stored, wide = (type_of(torch.empty(rule.shape, dtype=dtype)) for dtype in (rule.dtype, rule.wide))
        declarations.append(f"fsdp.parameter @{name} : {stored} group 0")
        gradients.append(f'%{name} = compute.call "aten.eye.m"({rule.shape[0]}, {rule.shape[1]}) : () -> {wide}')
        gradients.append(f"fsdp.gradient %{name} of @{name} : {wide}")
        emits += [f"%{name} = fsdp.read_parameter @{name} : {stored}", f"fsdp.emit %{name} as @{name} : {stored}"]
    settings = ", ".join(f"{key} = {literal(value)}" for key, value in NUMBERS.items())
    lines = [
        "fsdp.format version 4",
        'fsdp.input "x" : f64[]',
        *declarations,
        f'fsdp.optimizer "written" [{{{settings}}}]',
        *[rule.text(name) for name, rule in rules.items()],
        'fsdp.func "micro_batch" {',
        '%x = fsdp.read_batch "x" : f64[]',
        'fsdp.tally "loss" sum %x count %x',
        "fsdp.backward",
        *gradients,
        '}\nfsdp.func "update" {',
        "%totals = fsdp.totals : f64[2]",
        "%count = compute.view %totals offset 1 : f64[2] -> f64[]",
        "%squares = fsdp.optimizer_step count %count",
        'fsdp.report %squares as "grad_norm"',
        '}\nfsdp.func "gather_weights" {',
        *emits,
        "}",
    ]
    return "\n".join(lines)


class _Program(ctypes.Structure):
    """The start of `fsdpc_program`."""

    _fields_ = (("others", ctypes.c_void_p * 6), ("kernels", ctypes.POINTER(ctypes.c_void_p)))


class CompiledRules:
    def __init__(self, rules, target, folder, disabled=None):
        model, self.output, self.target = folder / "model.mlir", folder / "kernels", target
        model.write_text(model_text(rules))
        kind = "ptx" if target == "cuda" else "library"
        options = [f"target={target}", *[f"disable={disabled}"] * bool(disabled)]
        succeed(BIN / "fsdp-compile", model, *[f"--{each}" for each in options], f"--emit={kind}", "-o", self.output)
        self.mlir = succeed(BIN / "fsdp-opt", model, f"--fsdp-pipeline={' '.join(options)}").stdout

    @functools.cached_property
    def module(self):
        return Module(self.output.read_text())

    def cpu_kernel(self, name, prototype):
        program = _Program.in_dll(ctypes.CDLL(str(self.output)), "fsdpc_compiled_program")
        return prototype(program.kernels[re.findall(r"func\.func @(\w+)", self.mlir).index(name)])

    def map_of(self, name):
        """The kernel of a rule, the keys of its numbers, and those of its tensors."""
        body = self.mlir.partition(f"fsdp.rule for [[@{name}]]")[2].partition("\n  }")[0]
        [(kernel, operands, lists)] = re.findall(r'fsdp\.map "(\w+)"\((.*)\) (.*)', body)
        settings = dict(re.findall(r'(%\w+) = fsdp.get setting "(\w+)"', body))
        tensors = dict.fromkeys(["gradient", *re.findall(r'"(?:state/)?(\w+)"', lists)])
        return kernel, [settings[each] for each in re.findall(r"%\w+", operands)], list(tensors)

    def update(self, name, ranges, scale, skip=None):
        """Each range has its flat tensors by their keys. Returns the sum of squares."""
        kernel, keys, tensors = self.map_of(name)
        numbers = torch.tensor([NUMBERS[key] for key in keys], dtype=torch.float64)
        ranges = [[each[key] for key in tensors] for each in ranges]
        if self.target == "cuda":
            return self._launch(kernel, ranges, numbers, scale, skip)
        pointer, real = ctypes.c_void_p, ctypes.c_double
        function = self.cpu_kernel(kernel, ctypes.CFUNCTYPE(real, pointer, pointer, real, ctypes.c_int64))
        tables = [torch.tensor([tensor.data_ptr() for tensor in each]) for each in ranges]
        return sum(
            function(table.data_ptr(), numbers.data_ptr(), scale, len(each[0]))
            for table, each in zip(tables, ranges, strict=True)
        )

    def _launch(self, kernel, ranges, numbers, scale, skip):
        first_blocks, words, blocks = (ctypes.c_int32 * TABLE_RANGES)(*[2**31 - 1] * TABLE_RANGES), [], 0
        for number, tensors in enumerate(ranges):
            first_blocks[number] = blocks
            blocks += -(-len(tensors[0]) // BLOCK_ELEMENTS)
            words += [len(tensors[0]), numbers.data_ptr(), *[tensor.data_ptr() for tensor in tensors]]
        table = bytes(first_blocks) + bytes((ctypes.c_int64 * TABLE_WORDS)(*words))
        partials = torch.full([blocks], torch.nan, dtype=torch.float64)
        scalars = [0 if each is None else torch.tensor(each, dtype=torch.float64) for each in (scale, skip)]
        reaches = [numbers, *[tensor for tensors in ranges for tensor in tensors]]
        self.module.launch(kernel, blocks, THREADS, table, *scalars, partials, reaches=reaches)
        return partials.sum().item()

    def apply_rules(self, tensors, scale):
        """Runs the rules that are no update kernel, on one rank. `tensors` has each one's tensors by their keys."""
        self._run("apply_rules", [torch.tensor(each, dtype=torch.float64) for each in (scale, 0)], tensors)

    def _run(self, function, arguments, tensors):
        header, *lines = self.mlir.partition(f'fsdp.func "{function}"')[2].partition("\n  }")[0].splitlines()
        values = {
            f"%arg{number}": given.view(-1)[: like.numel()].view(like.shape)
            for number, (given, like) in enumerate(zip(arguments, tensors_of(header, []), strict=True))
        }
        for op in map(read_op, lines):
            results = tensors_of(op.result_types, [], "cpu")
            if op.name == "fsdp.read":
                slot, name, key = re.match(r'(\w+) @"?(\w+)/?(\w*)', op.operands).groups()
                results = [tensors[name][key or slot]]
            elif op.name == "fsdp.invoke":
                callee, operands = re.match(r'"(.*?)"\((.*?)\)', op.operands).groups()
                self._run(callee, evaluate(f"[{operands}]", [], values), tensors)
            elif op.name == "compute.view":
                source, _, offset = op.operands.partition(" offset ")
                start = values[source].storage_offset() + int(offset or 0)
                results = [values[source].as_strided(results[0].shape, results[0].stride(), start)]
            else:
                results = self._call(op, results, values)
            values.update(zip(op.results, results, strict=False))

    def _call(self, op, results, values):
        operands, destinations = re.match(r'".*?"\((.*?)\)(?: into\((.*?)\))?', op.operands).groups()
        for number, name in enumerate(destinations.split(", ") if destinations else []):
            results[number] = values.get(name, results[number])
        arguments = evaluate(f"[{operands}]", [], values)
        if not op.kernel:
            results[0].copy_(call_aten(op.callee, arguments)[0])
        elif self.target == "cuda":
            self.module.launch(*arguments, *results)
        else:
            pointer, integer = ctypes.c_void_p, ctypes.c_int64
            table = torch.tensor([tensor.data_ptr() for tensor in (*arguments[3:], *results)])
            for part in range(3):
                kernel = self.cpu_kernel(op.kernel, ctypes.CFUNCTYPE(None, pointer, pointer, integer, integer))
                kernel(table.data_ptr(), None, part, 3)
        return results
