"""Runs a micro-batch that was compiled for CUDA: its kernels in the PTX interpreter, and other calls in PyTorch.

Each tensor has storage of its own, so an access outside a kernel's operands is an error.
"""

import functools
import re

import torch
from torch.utils._pytree import tree_leaves

import fsdpc
from fused_step import FusedStep, evaluate, tensors_of
from ptx import Module

# These passes call operators that only the runtime has.
DISABLED = ("fuse-loss", "fold-products")


def call_aten(callee, arguments):
    _, name, *overload = callee.split(".")
    operator = getattr(getattr(torch.ops.aten, name), overload[0] if overload else "default")
    pairs = list(zip(operator._schema.arguments, arguments, strict=False))
    named = {each.name: value for each, value in pairs if each.kwarg_only and value is not None}
    return tree_leaves(operator(*[value for each, value in pairs if not each.kwarg_only], **named))


class EmulatedStep(FusedStep):
    def __init__(self, model, batch, loss_fn, folder, precision="fp32", **options):
        fsdpc.export(model, torch.optim.SGD(model.parameters()), batch, folder, loss_fn, precision=precision, **options)
        super().__init__(folder, precision, DISABLED)
        self.model = model

    @functools.cached_property
    def module(self):
        return Module(self.ptx)

    def callees(self):
        return {op.callee for op in self.ops}

    def tilings(self):
        return [self.tiling_of(op.kernel) for op in self.kernel_calls]

    def _dims_of(self, batch):
        dims = {}
        for key, sizes in re.findall(r'fsdp.input "(.*?)" : \w+\[(.*?)\]', self.mlir):
            dims.update(zip(sizes.split(", "), batch[key].shape, strict=True))
        return [dims[f"s{number}"] for number in range(self.mlir.count("compute.dim "))]

    def _constants(self):
        constants = {}
        for name, text, digits in re.findall(r'fsdp.buffer @"?(\S+?)"? : (.*?) constant = "0x(\w*)"', self.mlir):
            [constants[name]] = tensors_of(text, [], "cpu")
            constants[name].untyped_storage().copy_(torch.ByteTensor([*bytes.fromhex(digits)]).untyped_storage())
        return constants

    def _call(self, op, dims, values):
        arguments = evaluate(f"[{op.operands.partition('(')[2].rpartition(')')[0]}]", dims, values)
        results = tensors_of(op.result_types, dims, "cpu")
        if op.kernel:
            for result in results:
                result.untyped_storage().fill_(0xFF)
            if arguments[1] > 0:
                self.module.launch(*arguments, *results)
        else:
            for result, value in zip(results, call_aten(op.callee, arguments), strict=False):
                result.copy_(value)
        return results

    @torch.no_grad()
    def run(self, batch):
        """Returns the gradients and the buffers' new values, by name."""
        dims, values, outputs = self._dims_of(batch), {}, {}
        state = self._constants() | dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for op in self.ops:
            words = [word.strip('@"') for word in op.operands.split(maxsplit=2)]
            results = tensors_of(op.result_types, dims)
            if op.callee:
                results = self._call(op, dims, values)
            elif op.name == "compute.view":
                source = values[words[0]]
                offset = source.storage_offset() + (evaluate(words[2], dims) if words[1:] else 0)
                results = [source.as_strided(results[0].shape, results[0].stride(), offset)]
            elif op.name in ("fsdp.read_batch", "fsdp.read_parameter", "fsdp.read_buffer"):
                source = batch if op.name == "fsdp.read_batch" else state
                results = [torch.empty_like(results[0], device="cpu").copy_(source[words[0]])]
            elif op.name == "fsdp.read_counts":
                # A loss that is a plain sum counts only the micro-batches.
                results = [torch.ones(1, dtype=torch.float64)]
            elif op.name in ("fsdp.gradient", "fsdp.write_buffer"):
                outputs[words[2]] = values[words[0]]
            else:
                assert op.name in ("fsdp.backward", "fsdp.tally"), op
            values.update(zip(op.results, results, strict=False))
        return outputs
