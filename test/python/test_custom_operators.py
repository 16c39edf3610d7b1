"""Custom operators train from Python and, if C++ implements them, in executables."""

import os

import pytest
import torch

import fsdpc
from custom_operators import LIBRARY, OPERATORS, case_with, in_cpp, in_python, plain
from models import BATCH, dealt, oracle_on_ranks
from programs import fail
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, command_for, run_executable, train

PLAIN, STEPS = case_with(plain), 3


def samples(size):
    """In the first step, no token of the first rank is marked, unless it is alone."""
    data = PLAIN.data(STEPS * size * BATCH)
    data["marked"][::BATCH, 0] = True
    data["marked"][: BATCH * (size > 1)] = False
    return data


def assert_as_plain(run, size):
    model, optimizer = PLAIN.build()
    assert_same_run(run, oracle_on_ranks(PLAIN, model, optimizer, dealt(samples(size), STEPS, size)), model)


def train_with_each(rank, size):
    os.environ["TRITON_INTERPRET"] = "1"
    runs = [train(rank, case_with(make()), dealt(samples(size), STEPS, size)) for make in OPERATORS.values()]
    return [(curve, trainer.state_dict()) for trainer, curve in runs]


@pytest.mark.parametrize("size", combinations([1, 2, 3], quick=[(2,)]))
def test_a_trainer_calls_each_kind_through_the_dispatcher(size):
    for run in run_ranks(size, train_with_each)[0]:
        assert_as_plain(run, size)


def fail_in_the_operator(_rank, _size):
    messages = []
    for make in (in_cpp, in_python):
        with pytest.raises(fsdpc.StepError) as error:
            train(0, case_with(make(), width=-1.0), dealt(samples(1), 1, 1))
        messages.append(str(error.value))
    return messages


def test_an_operators_own_error_names_the_line_that_calls_it():
    for message in run_ranks(1, fail_in_the_operator)[0]:
        assert "custom_operators.py:" in message
        assert "softsign needs a positive width" in message


def export(make, folder):
    case = case_with(make())
    fsdpc.export(*case.build(), case.data(BATCH), folder, case.loss_fn, precision="fp32")
    return folder


@pytest.fixture(scope="module")
def with_cpp(tmp_path_factory):
    return export(in_cpp, tmp_path_factory.mktemp("extension"))


@pytest.mark.parametrize("size", combinations([1, 2, 3], quick=[(3,)]))
def test_an_executable_trains_with_a_computed_size_and_an_operator_from_a_library(with_cpp, size):
    assert_as_plain(run_executable(with_cpp, samples(size), size, STEPS, "--library", LIBRARY), size)


def test_an_executable_names_the_operator_or_the_library_that_it_lacks(with_cpp):
    command = *command_for(with_cpp, samples(3), 3), "--steps", 1
    assert "defines the operator extension.softsign" in fail(*command)
    assert "cannot load --library" in fail(*command, "--library", with_cpp / "model.mlir")


def test_an_export_refuses_an_operator_that_only_python_implements(tmp_path):
    with pytest.raises(fsdpc.CaptureError, match=r"custom_operators.py:\d+.*only Python implements.* script.softsign"):
        export(in_python, tmp_path)


def test_an_operator_without_shapes_is_refused_with_the_remedy():
    @torch.library.custom_op("script::shapeless", mutates_args=())
    def shapeless(x: torch.Tensor, width: float) -> torch.Tensor:
        return plain(x, width)

    with pytest.raises(fsdpc.CaptureError, match=r"custom_operators.py:\d+.*register_fake"):
        train(0, case_with(shapeless), [])
