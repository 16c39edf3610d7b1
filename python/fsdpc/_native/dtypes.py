"""The dtypes that programs may have. tools/dev format generates this from schema/Dtype.h."""

import torch

# Their spelling in the IR.
ELEMENT_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
