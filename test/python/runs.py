"""Trains a case with fsdpc, from Python or as an executable, on the batches that the oracle gets."""

from safetensors.torch import load_file, save_file

import fsdpc
from models import BATCH, assert_same_curve, assert_same_weights, numbers
from programs import compile_executable, read_curve, succeed


def train(rank, case, steps, build=None, **options):
    """`steps` is as for `oracle_on_ranks`. Returns the trainer and its curve."""
    model, optimizer = (build or case.build)()
    trainer = fsdpc.Trainer(model, optimizer, case.data(BATCH), case.loss_fn, **{"bucket_bytes": 0, **options})
    return trainer, [numbers(trainer.step(step[rank])) for step in steps]


def command_for(folder, data, size, *compiler_flags):
    """An exported model's executable, with the flags that have it take `data` in order."""
    save_file({key: tensor.contiguous() for key, tensor in data.items()}, folder / "data")
    inputs = "--weights", folder / "weights.safetensors", "--data", folder / "data", "--no-shuffle"
    return compile_executable(folder, size, "--bucket-bytes=0", *compiler_flags), *inputs


def run_executable(folder, data, size, steps, *flags, compiler_flags=()):
    """Returns the curve and the weights."""
    (folder / "metrics").unlink(missing_ok=True)
    outputs = "--metrics", folder / "metrics", "--save-weights", folder / "out"
    succeed(*command_for(folder, data, size, *compiler_flags), *outputs, "--steps", steps, *flags)
    return read_curve(folder / "metrics"), load_file(folder / "out")


def assert_same_run(actual, curve, model):
    """`actual` is a curve and weights. Files leave out all but one name of a tied tensor."""
    expected = model.state_dict()
    assert_same_curve(actual[0], curve)
    assert {expected[key].data_ptr() for key in actual[1]} == {tensor.data_ptr() for tensor in expected.values()}
    assert_same_weights(actual[1], {key: expected[key] for key in actual[1]})


def distance(weights, reference):
    floats = [key for key in weights if reference[key].is_floating_point()]
    return sum((weights[key].double() - reference[key].double()).square().sum() for key in floats).sqrt().item()
