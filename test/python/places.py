"""The devices and communicators on which the same tests run."""

import os
from dataclasses import dataclass, replace

import pytest
import torch

from fsdpc._support import install
from programs import LIB, require

STAND_IN = LIB / "standin" / "libcuda.so.1"


@dataclass(frozen=True)
class Place:
    target: str
    shares_gpus: bool = False
    # Whether collectives go through host memory, and not through NCCL.
    is_staged: bool = False
    # Whether the stand-in of test/cuda replaces CUDA and NCCL.
    is_stand_in: bool = False
    # Those of test/cuda/Rules.h.
    faults: str = ""

    def require(self, ranks):
        if self.shares_gpus and ranks == 1:
            pytest.skip("one rank has nobody to share a GPU with")
        if self.target == "cuda":
            require(STAND_IN if self.is_stand_in else install.LIBRARIES / "libfsdpc_cuda.so")
        needed = 1 if self.shares_gpus else ranks
        if self.target == "cuda" and not self.is_stand_in and torch.cuda.device_count() < needed:
            pytest.skip(f"it needs {needed} GPU(s), and this machine has {torch.cuda.device_count()}")

    @property
    def replays(self):
        """Copies through the host cannot be recorded."""
        return not self.is_staged

    @property
    def flags(self):
        return ["--share-gpus"] if self.shares_gpus else ["--stress"] if self.target == "cpu" else []

    @property
    def options(self):
        return {"device": self.target, "share_gpus": self.shares_gpus, "stress": self.target == "cpu"}

    @property
    def variables(self):
        # By default cuDNN rounds a convolution's inputs to 11 bits, which the oracle on the CPU does not.
        variables = {"NVIDIA_TF32_OVERRIDE": "0", "FSDPC_STAGE_COLLECTIVES": str(int(self.is_staged))}
        if self.is_stand_in:
            variables |= {"LD_PRELOAD": str(STAND_IN), "FSDPC_STANDIN_GPUS": "1" if self.shares_gpus else "8"}
            variables["FSDPC_STANDIN_FAULTS"] = self.faults
        return variables

    @property
    def environment(self):
        return {**os.environ, **self.variables}


GPU_PLACES = {
    "cuda": Place("cuda"),
    "cuda-shared": Place("cuda", shares_gpus=True),
    "cuda-staged": Place("cuda", shares_gpus=True, is_staged=True),
}
REAL_PLACES = {"stress": Place("cpu"), **GPU_PLACES}
PLACES = {
    **REAL_PLACES,
    **{name.replace("cuda", "standin"): replace(place, is_stand_in=True) for name, place in GPU_PLACES.items()},
}
