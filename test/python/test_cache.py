"""The compile cache, when it is damaged, shared or exposed."""

import fcntl
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import fsdpc
from fsdpc._compile.compiler import compile_library
from models import BATCH, CASES
from programs import ROOT

MLP = CASES["mlp"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDPC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def build(cache, exported):
    return lambda: compile_library((exported("mlp") / "model.mlir").read_text(), [])


@pytest.mark.parametrize("name", ["program.so", "model.mlir", "checksums"])
def test_a_damaged_entry_is_made_again(name, build):
    path = build().with_name(name)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with pytest.warns(UserWarning, match="is damaged, and is made again"):
        build()
    with warnings.catch_warnings(action="error"):
        build()
    assert len(path.read_bytes()) == len(whole)


def test_concurrent_writers_share_one_private_entry(build, cache, exported):
    exported("mlp")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: build().stat().st_ino, range(4)))) == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700}


@pytest.mark.parametrize("levels", [0, 1])
def test_code_that_others_could_have_written_is_not_loaded(levels, build, cache):
    build().parents[levels].chmod(0o777)
    with pytest.warns(UserWarning, match="compiling without the cache, because .* may write into"):
        assert cache not in build().parents


def test_an_entry_that_stays_locked_is_passed_over(build, cache, monkeypatch):
    monkeypatch.setattr("fsdpc._compile.cache.LOCK_SECONDS", 0.1)
    with build().with_name("lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.warns(UserWarning, match="another process has held"):
            assert cache not in build().parents


def test_an_unusable_cache_is_named(build, cache):
    cache.write_text("a file")
    with pytest.raises(fsdpc.CompileError, match="FSDPC_CACHE_DIR moves it"):
        build()


def test_it_may_be_deleted_during_a_run(cache):
    model, optimizer = MLP.build()
    trainer = fsdpc.Trainer(
        model,
        optimizer,
        MLP.data(BATCH),
        MLP.loss_fn,
        memory_budget="1g",
        machine=ROOT / "test" / "formats" / "machine-v1.json",
    )
    for is_trained in (False, True):
        shutil.rmtree(cache)
        model[0].requires_grad_(is_trained)
        trainer.step(MLP.data(BATCH))
    shutil.rmtree(cache)
    assert trainer.evaluate(MLP.data(BATCH)).loss.isfinite()
    assert trainer.optimizer_state_dict()["state"]["0.weight"]["step"] == 1
