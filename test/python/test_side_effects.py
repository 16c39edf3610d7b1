"""What a step may do to `requires_grad`, the optimizer, files and imported modules."""

import logging
import os

import pytest
import torch

import fsdpc
from fsdpc._capture.graph import Variant
from test_carried_state import model_with
from test_python_state import Net, assert_follows, capture_of, classify, traced

REGISTRY = {}


def test_a_step_may_freeze_for_good_or_for_a_moment_but_not_unfreeze():
    def loss_fn(model, batch):
        model.last.requires_grad_(False)
        held = classify(model, batch)
        model.last.requires_grad_(True)
        loss = held + classify(model, batch).square()
        if model.flag is not None:
            model.first.weight.requires_grad = model.flag
        return loss

    assert_follows(lambda: (Net(flag=False), loss_fn, lambda _: None), 2)
    model = Net(flag=None)
    capture = capture_of(model, loss_fn)
    capture.program(Variant(), frozenset(), ())
    for model.flag, model.first.weight.requires_grad in (False, True), (True, False):
        with pytest.raises(
            fsdpc.CaptureError, match=r"effects\.py:\d+: the step changes requires_grad of 'first\.weight'"
        ):
            capture.program(Variant(), frozenset(), ())


def test_a_step_may_not_change_the_optimizer():
    def function(_, h):
        groups[0]["lr"] /= 2
        return h

    capture = capture_of(Net(function))
    groups = capture.optimizer.groups()
    with pytest.raises(fsdpc.CaptureError, match="changes the optimizer's 'lr'"):
        capture.program(Variant(), frozenset(), ())
    assert groups[0]["lr"] == 0.05


def test_a_branch_that_only_later_steps_take_writes_no_file(tmp_path, capsys, caplog):
    def function(m, h):
        m.calls += 1
        if m.calls % 1000 == 0:
            print("saving")
            torch.save(h, tmp_path / "kept")
            (tmp_path / "kept").write_text("replaced")
            logging.getLogger().error("saved")
            log.write("saved")
            (tmp_path / "new").mkdir()
            os.remove(tmp_path / "kept")
        return h

    (tmp_path / "kept").write_text("kept")
    with (tmp_path / "log").open("w") as log:
        traced(model_with(function))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "kept", "log": ""}
    assert capsys.readouterr().out == caplog.text == ""


def test_what_an_import_in_the_step_registers_stays(tmp_path, monkeypatch):
    def function(_, h):
        import registers_itself  # noqa: F401

        return REGISTRY["act"](h)

    (tmp_path / "registers_itself.py").write_text(f"import torch, {__name__} as m\nm.REGISTRY['act'] = torch.sin\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "aten.sin" in traced(Net(function))[0]
    assert list(REGISTRY) == ["act"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_scripted_functions_are_traced_and_scripted_modules_refused():
    @torch.jit.script
    def soften(value: torch.Tensor) -> torch.Tensor:
        return value * torch.sigmoid(value + 1.0)

    assert_follows(lambda: (Net(), lambda model, batch: soften(classify(model, batch)), lambda _: None), 1)
    model = Net()
    model.last = torch.jit.script(model.last)
    with pytest.raises(fsdpc.CaptureError, match="'last' is a TorchScript module"):
        capture_of(model, classify)
    outside = torch.jit.script(torch.nn.LeakyReLU())
    with pytest.raises(fsdpc.CaptureError, match="'outside' is a TorchScript module"):
        capture_of(Net(), lambda model, batch: outside(classify(model, batch))).program(Variant(), frozenset(), ())
