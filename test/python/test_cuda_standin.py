"""Runs the GoogleTest cases that need the stand-in for CUDA, and holds its rules against those of the docs."""

import re

import pytest

from programs import BIN, LIB, ROOT, require, succeed

TESTS = BIN / "fsdpc-standin-tests"
SUITES = {
    "rules": "*Rules.*",
    "backend": "Cuda*-*Rules.*",
    "collectives": "*/Nccl?:*/NcclRegistered2:*/SharedGpu2:*/SharedGpuStaged2-*ABucket*3:Faults*Gpu2",
    "more-collectives": pytest.param("*/Nccl*:*/SharedGpu*", marks=pytest.mark.soak),
}
# These have one name and one ABI in CUDA 12.6 and 13. cudaPointerGetAttributes, for one, has only the name.
PORTABLE_CALLS = """
    cudaDeviceSynchronize cudaDriverGetVersion cudaEventCreateWithFlags cudaEventDestroy cudaEventElapsedTime
    cudaEventQuery cudaEventRecord cudaEventSynchronize cudaGetDeviceCount cudaGetDriverEntryPointByVersion
    cudaGetErrorString cudaGetLastError cudaGraphDestroy cudaHostRegister cudaHostUnregister cudaMemGetInfo
    cudaLaunchHostFunc
    cudaMemcpyAsync cudaMemsetAsync cudaRuntimeGetVersion cudaSetDevice cudaStreamBeginCapture cudaStreamEndCapture
    cudaStreamIsCapturing cudaStreamQuery cudaStreamSynchronize cudaStreamWaitEvent cudaThreadExchangeStreamCaptureMode
"""


@pytest.mark.parametrize("cases", SUITES.values(), ids=SUITES)
def test_the_back_end_on_the_stand_in(cases):
    require(TESTS)
    assert re.search(r"PASSED  \] [1-9]", succeed(TESTS, "--gtest_brief=1", f"--gtest_filter={cases}").stdout)


def test_each_documented_rule_is_enforced_and_has_a_planted_fault():
    require(TESTS)
    section = (ROOT / "docs" / "gpu.md").read_text().split("## Rules that we rely on")[1]
    rows = [row for row in re.findall(r"^\| (.*?) \|", section, re.MULTILINE) if row != "Name"]
    documented = {row.strip("`") for row in rows}
    listing = succeed(TESTS, "--gtest_list_tests", f"--gtest_filter={SUITES['rules']}").stdout
    planted = {name.replace("_", "-") for name in re.findall(r"[ /](\w+?)__", listing)}
    sources = "".join(path.read_text() for path in (ROOT / "test" / "cuda").glob("*.cpp") if "Test" not in path.name)
    enforced = set(re.findall(r'(?:require|breakRule|expect)\([^;]*?"([a-z-]+)",\s+(?:"|concat|kernel)', sources))
    assert len(rows) == len(documented) > 10
    assert documented == planted == enforced


def test_the_back_end_calls_only_what_cuda_12_and_13_share():
    require(LIB / "libfsdpc_cuda.so")
    symbols = succeed("nm", "--dynamic", "--undefined-only", LIB / "libfsdpc_cuda.so").stdout
    calls = set(re.findall(r" U (_*cu(?:da)?[A-Z]\w+)", symbols))
    assert "cudaSetDevice" in calls
    assert calls <= set(PORTABLE_CALLS.split())
