"""Tells the custom operators that an executable can call from those that only Python implements."""

from __future__ import annotations

import torch

from ..errors import CaptureError
from .graph import Call, Graph
from .schemas import overload_of

_DEVICE_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def _has_native_kernel(call: Call) -> bool:
    name = overload_of(call).name()
    in_python = {
        key.rpartition("/")[2] for key in torch.library._impls if key.rpartition("/")[0] == name.replace("::", "/")
    }
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _DEVICE_KEYS if key not in in_python
    )


def refuse_python_operators(graph: Graph) -> None:
    for call in (node for node in graph.nodes if isinstance(node, Call)):
        if not call.operator.startswith(("aten.", "fsdpc.")) and not _has_native_kernel(call):
            raise CaptureError(
                f"{call.origin}: only Python implements the operator {call.operator}, and an executable has no Python; "
                "register a C++ kernel for it and pass that library with --library, or use a Trainer"
            )
