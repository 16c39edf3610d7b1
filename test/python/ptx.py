"""Runs PTX on CPU tensors, through the interpreter of test/ptx."""

import ctypes
import functools

import torch

from programs import LIB


class PtxError(Exception):
    pass


@functools.cache
def _library():
    library = ctypes.CDLL(str(LIB / "libfsdpc_ptx.so"))
    pointer, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    for name, result, arguments in [
        ("error", text, []),
        ("parse", pointer, [text]),
        ("free", None, [pointer]),
        ("kernel", pointer, [pointer, size]),
        ("name", text, [pointer]),
        ("parameter_bytes", size, [pointer, size]),
        ("launch", ctypes.c_int, [pointer, pointer, pointer, size, pointer, pointer, size]),
    ]:
        function = getattr(library, f"fsdpc_ptx_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _listed(function, owner):
    items = []
    while item := function(owner, len(items)):
        items.append(item)
    return items


def _dim3(sizes):
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return (ctypes.c_uint32 * 3)(*sizes, *[1] * (3 - len(sizes)))


def _encode(argument, size):
    if isinstance(argument, torch.Tensor):
        argument = argument.data_ptr()
    if isinstance(argument, int):
        return argument.to_bytes(size, "little", signed=argument < 0)
    if isinstance(argument, float):
        argument = ctypes.c_float(argument) if size == 4 else ctypes.c_double(argument)
    assert len(bytes(argument)) == size, f"a parameter of {size} bytes got {len(bytes(argument))}"
    return bytes(argument)


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


class Module:
    def __init__(self, text):
        self._library = _library()
        self._handle = self._library.fsdpc_ptx_parse(text.encode())
        if not self._handle:
            raise PtxError(self._library.fsdpc_ptx_error().decode())
        kernels = _listed(self._library.fsdpc_ptx_kernel, self._handle)
        self.kernels = {self._library.fsdpc_ptx_name(kernel).decode(): kernel for kernel in kernels}

    def __del__(self):
        self._library.fsdpc_ptx_free(self._handle)

    def parameter_bytes(self, name):
        return _listed(self._library.fsdpc_ptx_parameter_bytes, self.kernels[name])

    def launch(self, name, grid, block, *arguments, shared_bytes=0, reaches=()):
        """An argument is a tensor, a number, bytes or a ctypes value.

        The kernel may touch only the tensors among the arguments, and those in `reaches`.
        """
        sizes = self.parameter_bytes(name)
        values = [ctypes.create_string_buffer(_encode(*pair)) for pair in zip(arguments, sizes, strict=True)]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        spans = [_span(each) for each in (*arguments, *reaches) if isinstance(each, torch.Tensor)]
        allowed = (ctypes.c_size_t * (2 * len(spans) + 1))(*[number for span in spans for number in span])
        shape = _dim3(grid), _dim3(block), shared_bytes
        if self._library.fsdpc_ptx_launch(self.kernels[name], *shape, addresses, allowed, len(spans)) != 0:
            raise PtxError(self._library.fsdpc_ptx_error().decode())
