"""Scripts for FSDP2 give its numbers with only the import changed: compiled, and in PyTorch on our collectives."""

import functools
import types

import pytest
import torch
from torch.distributed import fsdp
from torch.utils._pytree import tree_flatten_with_path

import fsdp2_scripts
import fsdpc
from drop_in import counting, run_in_group


def uncompiled():
    api = types.SimpleNamespace(**{name: getattr(fsdpc, name) for name in fsdpc.__all__ if name != "prepare"})
    api.fully_shard, api.__name__ = functools.partial(fsdpc.fully_shard, compile=False), "uncompiled"
    return api


def race(rank, size, script, folder):
    results = []
    for api in (fsdp, fsdpc, uncompiled()):
        torch.manual_seed(0)
        with counting() as counts:
            results.append(script(api, rank, size, folder))
        assert (counts["forwards"] > 0, counts.warnings) == (api is fsdpc, []), (counts, counts.warnings)
    return results


def assert_close(actual, expected, tolerance):
    """Each tensor is held to a fraction of its largest element."""
    (ours, structure), (theirs, expected_structure) = map(tree_flatten_with_path, (actual, expected))
    assert structure == expected_structure
    for (path, one), (_, other) in zip(ours, theirs, strict=True):
        if isinstance(other, torch.Tensor) and other.numel():
            limit = tolerance * float(other.detach().abs().max())
            torch.testing.assert_close(one, other, rtol=0, atol=limit, msg=lambda text, path=path: f"{path}: {text}")
        elif not isinstance(other, torch.Tensor):
            assert one is other or one == other, path


def check(script, size, folder, tolerance):
    for expected, *ours in run_in_group(size, folder, race, script, folder):
        for actual in ours:
            assert_close(actual, expected, tolerance)


@pytest.mark.soak(but="-3$|^tutorial-")
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("script", fsdp2_scripts.SCRIPTS, ids=lambda script: script.__name__)
def test_script(script, size, tmp_path):
    check(script, size, tmp_path, 1e-5)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("script", fsdp2_scripts.IN_BFLOAT16, ids=lambda script: script.__name__)
def test_script_in_bfloat16(script, size, tmp_path):
    # Fused kernels round less often than PyTorch's, so a few units in the last place remain.
    check(script, size, tmp_path, 4 * 2**-8)


@pytest.mark.parametrize(
    ("script", "size"),
    [(fsdp2_scripts.tutorial, 1), (fsdp2_scripts.meshes, 4), (fsdp2_scripts.part_of_the_ranks, 4)],
    ids=["one rank", "two replicas of two shards", "two jobs in one"],
)
def test_other_sizes(script, size, tmp_path):
    check(script, size, tmp_path, 1e-5)
