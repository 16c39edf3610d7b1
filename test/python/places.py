"""The devices and communicators on which the same tests run."""

import os
from dataclasses import dataclass

import pytest
import torch

from programs import LIB, require


@dataclass(frozen=True)
class Place:
    target: str
    shares_gpus: bool = False
    # Whether the stress device talks through the GPU's communicators, with a mock for NCCL itself.
    is_mocked: bool = False

    def require(self, ranks):
        if self.shares_gpus and ranks == 1:
            pytest.skip("one rank has nobody to share a GPU with")
        if self.target == "cuda" or self.is_mocked:
            require(LIB / "libfsdpc_cuda.so")
        needed = 1 if self.shares_gpus else ranks
        if self.target == "cuda" and torch.cuda.device_count() < needed:
            pytest.skip(f"it needs {needed} GPU(s), and this machine has {torch.cuda.device_count()}")

    @property
    def replays(self):
        """Copies through the host cannot be recorded."""
        return not self.shares_gpus

    @property
    def flags(self):
        return ["--share-gpus"] if self.shares_gpus else ["--stress"] if self.target == "cpu" else []

    @property
    def options(self):
        return {"device": self.target, "share_gpus": self.shares_gpus, "stress": self.target == "cpu"}

    @property
    def environment(self):
        mock = {"LD_PRELOAD": "libfsdpc_mock_backend.so", "LD_LIBRARY_PATH": str(LIB)} if self.is_mocked else {}
        # By default cuDNN rounds a convolution's inputs to 11 bits, which the oracle on the CPU does not.
        return {**os.environ, **mock, "NVIDIA_TF32_OVERRIDE": "0"}


REAL_PLACES = {"stress": Place("cpu"), "cuda": Place("cuda"), "cuda-shared": Place("cuda", shares_gpus=True)}
PLACES = {
    **REAL_PLACES,
    "mock-nccl": Place("cpu", is_mocked=True),
    "mock-shared": Place("cpu", shares_gpus=True, is_mocked=True),
}
