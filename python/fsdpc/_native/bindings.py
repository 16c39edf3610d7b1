"""The runtime's C interface. tools/dev format generates this from runtime/include/fsdpc/trainer.h."""

# ruff: noqa: E501
# fmt: off
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any


class ErrorCode(IntEnum):
    NONE = 0
    DISAGREEMENT = 1
    OTHER_NUMBER = 2
    TIED_DIMENSIONS = 3
    MORE_MICRO_BATCHES = 4
    OVER_BUDGET = 5
    OTHER_OPTION = 6
    UNMET_REQUIREMENT = 7
    OTHER_FORM = 8


class Status(IntEnum):
    OK = 0
    ERROR = 1
    AGREED_ERROR = 2
    COMMUNICATION_ERROR = 3


class fsdpc_store(Structure):
    _fields_ = (
        ("set", CFUNCTYPE(c_int64, c_char_p, c_void_p, c_int64)),
        ("get", CFUNCTYPE(c_int64, c_char_p, c_void_p, c_int64)),
    )


class fsdpc_job(Structure):
    _fields_ = (
        ("rank", c_int64),
        ("size", c_int64),
        ("store", POINTER(fsdpc_store)),
        ("timeout_seconds", c_double),
    )


class fsdpc_device(Structure):
    _fields_ = (
        ("target", c_char_p),
        ("index", c_int64),
        ("gemm", c_char_p),
        ("share_gpus", c_int64),
        ("no_cuda_graphs", c_int64),
        ("stress", c_int64),
    )


class fsdpc_fact(Structure):
    _fields_ = (
        ("description", c_char_p),
        ("value", c_char_p),
        ("code", c_int),
    )


fsdpc_blob_fn = CFUNCTYPE(None, c_char_p, c_void_p, c_int64)


class fsdpc_tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class fsdpc_tensors(Structure):
    _fields_ = (
        ("count", c_int64),
        ("items", POINTER(fsdpc_tensor)),
    )


class fsdpc_part(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("first_element", c_int64),
        ("elements", c_int64),
        ("steps", c_int64),
    )


class Space(IntEnum):
    DEVICE = 0
    HOST = 1
    DISK = 2


class State(IntEnum):
    WEIGHTS = 0


class fsdpc_state_info(Structure):
    _fields_ = (
        ("number", c_int64),
        ("parameter", c_int64),
        ("tensor", fsdpc_tensor),
        ("on_host", c_int64),
        ("is_number", c_int64),
        ("is_present", c_int64),
        ("value", c_double),
    )


fsdpc_state_fn = CFUNCTYPE(None, POINTER(fsdpc_state_info))


fsdpc_report_fn = CFUNCTYPE(None, c_char_p, c_double)


fsdpc_tensor_fn = CFUNCTYPE(None, POINTER(fsdpc_tensor))


class fsdpc_run(Structure):
    _fields_ = (
        ("program", c_int64),
        ("dim_count", c_int64),
        ("dims", POINTER(c_int64)),
        ("is_idle", c_int64),
        ("seed", c_uint64),
        ("saved", c_void_p),
        ("saved_bytes", c_int64),
    )


class fsdpc_whole(Structure):
    _fields_ = (
        ("parameter", c_int64),
        ("dtype", c_char_p),
        ("data", c_void_p),
        ("adds", c_int64),
    )


# Each function's result, and then its arguments.
FUNCTIONS: dict[str, list[Any]] = {
    "fsdpc_last_error": [c_char_p],
    "fsdpc_last_error_code": [c_int],
    "fsdpc_trainer_create": [c_int, POINTER(fsdpc_job), POINTER(fsdpc_device), c_uint64, POINTER(c_void_p)],
    "fsdpc_trainer_destroy": [None, c_void_p],
    "fsdpc_trainer_rank": [c_int64, c_void_p],
    "fsdpc_trainer_size": [c_int64, c_void_p],
    "fsdpc_trainer_device_index": [c_int64, c_void_p],
    "fsdpc_trainer_threads": [c_int64, c_void_p],
    "fsdpc_trainer_ranks_on_host": [c_int64, c_void_p],
    "fsdpc_trainer_agree": [c_int, c_void_p, c_char_p, c_char_p, c_int64, POINTER(fsdpc_fact)],
    "fsdpc_trainer_refuse": [c_int, c_void_p, c_char_p, c_char_p, c_int],
    "fsdpc_trainer_exchange": [c_int, c_void_p, c_void_p, c_int64, fsdpc_blob_fn],
    "fsdpc_trainer_use": [c_int, c_void_p, c_char_p],
    "fsdpc_trainer_follow_rank_zero": [c_int, c_void_p, POINTER(fsdpc_tensors)],
    "fsdpc_trainer_offload_to": [None, c_void_p, c_char_p],
    "fsdpc_trainer_space_of": [c_int64, c_void_p, c_void_p],
    "fsdpc_trainer_read": [c_int, c_void_p, c_void_p, c_void_p, c_int64],
    "fsdpc_trainer_write": [c_int, c_void_p, c_void_p, c_void_p, c_int64],
    "fsdpc_trainer_quantized_bytes": [c_int, c_void_p, c_int64, POINTER(c_int64)],
    "fsdpc_trainer_quantize": [c_int, c_void_p, c_int64, c_void_p, c_void_p],
    "fsdpc_trainer_dequantize": [c_int, c_void_p, c_int64, c_void_p, c_void_p],
    "fsdpc_trainer_part": [c_int, c_void_p, c_int64, c_int64, POINTER(fsdpc_part)],
    "fsdpc_trainer_return_parts": [c_int, c_void_p],
    "fsdpc_trainer_load_weights": [c_int, c_void_p, c_char_p, c_char_p, fsdpc_blob_fn],
    "fsdpc_trainer_load_fitting_weights": [c_int, c_void_p, c_char_p, c_char_p, c_int64, POINTER(c_char_p), fsdpc_blob_fn],
    "fsdpc_trainer_share_buffers": [c_int, c_void_p, POINTER(fsdpc_tensors)],
    "fsdpc_trainer_get_weights": [c_int, c_void_p, POINTER(fsdpc_tensors)],
    "fsdpc_trainer_optimizer_states": [c_int, c_void_p, fsdpc_state_fn],
    "fsdpc_trainer_replace_optimizer_state": [c_int, c_void_p, c_int64, POINTER(c_int64), POINTER(c_double)],
    "fsdpc_trainer_get_optimizer_state": [c_int, c_void_p, POINTER(c_int64), POINTER(fsdpc_tensors)],
    "fsdpc_trainer_settings": [c_int, c_void_p, fsdpc_blob_fn],
    "fsdpc_trainer_step": [c_int, c_void_p, c_int64, POINTER(fsdpc_tensors), c_char_p, c_char_p, fsdpc_report_fn],
    "fsdpc_trainer_evaluate": [c_int, c_void_p, c_int64, POINTER(fsdpc_tensors), c_char_p, fsdpc_report_fn],
    "fsdpc_trainer_forward": [c_int, c_void_p, POINTER(fsdpc_tensors), POINTER(c_void_p)],
    "fsdpc_forward_results": [None, c_void_p, fsdpc_tensor_fn],
    "fsdpc_forward_destroy": [None, c_void_p],
    "fsdpc_trainer_backward": [c_int, c_void_p, c_void_p, POINTER(c_double)],
    "fsdpc_trainer_gradient_part": [c_int, c_void_p, c_int64, POINTER(fsdpc_part)],
    "fsdpc_trainer_clear_gradients": [None, c_void_p],
    "fsdpc_trainer_update": [c_int, c_void_p, c_char_p, fsdpc_report_fn],
    "fsdpc_trainer_load_call": [c_int, c_void_p, c_char_p, POINTER(c_int64)],
    "fsdpc_trainer_saved_bytes": [c_int, c_void_p, POINTER(fsdpc_run), POINTER(c_int64)],
    "fsdpc_trainer_call_forward": [c_int, c_void_p, POINTER(fsdpc_run), POINTER(fsdpc_tensors), POINTER(fsdpc_tensors)],
    "fsdpc_trainer_call_backward": [c_int, c_void_p, POINTER(fsdpc_run), c_int64, POINTER(fsdpc_tensors), POINTER(fsdpc_tensors)],
    "fsdpc_trainer_gradient_memory": [c_int, c_void_p, c_int64, POINTER(fsdpc_part)],
    "fsdpc_swap_storages": [c_int, c_void_p, c_void_p],
    "fsdpc_trainer_gather": [c_int, c_void_p, c_int64, POINTER(fsdpc_whole), POINTER(c_int64)],
    "fsdpc_trainer_reduce": [c_int, c_void_p, c_int64, POINTER(fsdpc_whole), POINTER(c_int64)],
    "fsdpc_trainer_wait": [c_int, c_void_p, c_int64],
    "fsdpc_trainer_numbers": [c_int, c_void_p, fsdpc_blob_fn],
    "fsdpc_trainer_warnings": [c_int, c_void_p, fsdpc_blob_fn],
    "fsdpc_trainer_counters": [c_int, c_void_p, fsdpc_report_fn],
    "fsdpc_trainer_start_profile": [c_int, c_void_p],
    "fsdpc_trainer_end_profile": [c_int, c_void_p, fsdpc_blob_fn],
    "fsdpc_trainer_save": [c_int, c_void_p, c_char_p, c_char_p, POINTER(fsdpc_tensors), c_int64, c_int64],
    "fsdpc_trainer_omit_frozen": [None, c_void_p, c_int64],
    "fsdpc_trainer_finish_save": [c_int, c_void_p],
    "fsdpc_trainer_find_checkpoint": [c_int, c_void_p, c_char_p, c_int64, c_char_p, fsdpc_blob_fn],
    "fsdpc_trainer_restore": [c_int, c_void_p],
}
