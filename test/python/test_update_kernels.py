"""The kernels of optimizer rules give ATen's bits, on the CPU and in the interpreter of PTX."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sass
from formulas import whole_range
from written_rules import BLOCK_ELEMENTS, CompiledRules, Rule

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
SCALE = 0.3


def adam(weights, gradient, first, second, a, b, c):
    first = first + (gradient - first) * b
    second = second * a + gradient * gradient * (1 - a)
    return {"weights": weights * (1 - b * c) - first / (second.sqrt() + c) * b, "first": first, "second": second}


def descent(weights, gradient, b, **_):
    return {"weights": weights - gradient * b}


def swap(weights, gradient, old, **_):
    """Each set must see the values from before the step."""
    return {"old": weights.view(-1).clone().view(weights.shape), "weights": old + gradient}


def divided(gradient, c, **_):
    return {"weights": gradient / c}


# Each has the weights as `x` and the gradient as `y`.
FORMULAS = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("sign", "round", "floor", "ceil", "trunc")},
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("isnan", "isinf", "logical_not")},
    **{name: getattr(torch, name) for name in ("logical_and", "logical_or", "logical_xor", "copysign")},
    "bitwise": lambda x, y: ((x > 0) & ~(y < 1)) | ((x < -1) ^ (y > 2)),
    "clamp_min": lambda x, y: x.clamp_min(0),
    "clamp_max": lambda x, y: x.clamp_max(-0.0),
    "clamp_to_nan": lambda x, y: x.clamp(math.nan, 2),
    "clamp_tensors": lambda x, y: x.clamp(-y.abs() - 1, y.abs() + 2),
    "full": lambda x, y: torch.where(x > 1, torch.full_like(x, -2.5), torch.ones(x.shape)),
    "full_bytes": lambda x, y: torch.where(x > 1, torch.full_like(x, 200, dtype=torch.uint8), y.to(torch.uint8)),
    **{str(dtype)[6:]: lambda x, y, dtype=dtype: x.to(dtype) for dtype in (torch.int8, torch.uint8, torch.bool, BF16)},
    "signed": lambda x, y: x.to(torch.int8) * y,
    "unsigned": lambda x, y: x.to(torch.uint8).float(),
    "half": lambda x, y: x.half(),
    "through_half": lambda x, y: x.half().bfloat16(),
    "halves": lambda x, y: torch.where(x.half() < y.half(), x.half(), y.half()),
}


def rule_of(formula):
    dtype = formula(torch.ones(1), torch.ones(1)).dtype
    return Rule(lambda weights, gradient, **_: {"result": formula(weights, gradient)}, state={"result": dtype})


STEPS = {
    **{f"adam_{str(dtype)[6:]}": Rule(adam, dtype, {"first": F32, "second": F32}) for dtype in (F32, BF16, F16)},
    "adam_float64": Rule(adam, F64, {"first": F64, "second": F64}),
    "descent": Rule(descent),
    "swap": Rule(swap, state={"old": F32}),
}
RULES = {
    **STEPS,
    **{name: rule_of(formula) for name, formula in FORMULAS.items()},
    "divided": Rule(divided),
    "widened": Rule(lambda half, **_: {"weights": half.float()}, state={"half": F16}),
}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def compiled(request, tmp_path_factory):
    return CompiledRules(RULES, request.param, tmp_path_factory.mktemp(request.param))


class ExactRoots(TorchDispatchMode):
    """With MKL, ATen's square roots are not correctly rounded."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.sqrt.default:
            np.sqrt(args[0].numpy(), out=result.numpy())
        return result


def assert_same_bits(actual, expected, name=""):
    """All NaNs count as the same."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}")
    if expected.is_floating_point():
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit()), name


def draw(rule, elements, offsets):
    """Each tensor starts at the next offset from an aligned address, and is followed by one more element."""
    master = torch.randn(elements, dtype=rule.wide)
    tensors = {"weights": master.to(rule.dtype, copy=True), "gradient": torch.randn_like(master)}
    tensors |= {key: torch.rand_like(master) for key in rule.state} | {"master": master}
    # A weight that the user has written counts, and not its master.
    tensors["weights"][::7] = 2
    return {
        key: torch.full([offset + elements + 1], 7, dtype=tensor.dtype)[offset:-1].copy_(tensor)
        for (key, tensor), offset in zip(tensors.items(), [*offsets, *[offsets[-1]] * 5], strict=False)
    }


def stepped(rule, tensors):
    old = {key: tensors[key] for key in rule.state}
    weights = tensors["weights"]
    if rule.dtype != rule.wide:
        weights = torch.where(tensors["master"].to(rule.dtype) == weights, tensors["master"], weights.float())
    with ExactRoots():
        new = rule.function(weights=weights, gradient=tensors["gradient"] * SCALE, **old, **rule.numbers())
    if rule.dtype != rule.wide:
        new |= {"master": new["weights"], "weights": new["weights"].to(rule.dtype)}
    return {key: tensor.clone() for key, tensor in (tensors | new).items()}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_gives_atens_bits_at_any_size_and_alignment(compiled, name):
    torch.manual_seed(0)
    rule = STEPS[name]
    ranges = [draw(rule, elements, [0]) for elements in (1, 3, 16, 1031, BLOCK_ELEMENTS, BLOCK_ELEMENTS + 13)]
    # One tensor at a time is out of step with the others, and then all are.
    ranges += [draw(rule, 45, [0] * odd + [2 + odd % 2, 0]) for odd in range(5)] + [draw(rule, 601, [1])]
    expected = [stepped(rule, each) for each in ranges]
    squares = sum((each["gradient"].double() * SCALE).square().sum().item() for each in ranges)
    assert compiled.update(name, ranges, SCALE) == pytest.approx(squares, rel=1e-12 if rule.dtype == F64 else 1e-5)
    for tensors, wanted in zip(ranges, expected, strict=True):
        for key, tensor in tensors.items():
            assert_same_bits(tensor, wanted[key], f"{key} of {len(tensor)}")
            assert tensor._base[-1] == 7


def test_each_formula_gives_atens_bits_over_the_whole_range(compiled):
    torch.manual_seed(0)
    every_half = torch.arange(0x7C01, dtype=torch.int16).view(F16).float()
    ties = ((every_half[:-1] + every_half[1:]) / 2)[::37]
    x = torch.cat([whole_range(F32)[0], torch.arange(-600, 601) / 2, ties, -ties, torch.tensor([65519.9, 65520.0])])
    y = x[torch.randperm(len(x))]
    for name, formula in FORMULAS.items():
        expected = formula(x, y)
        tensors = {"weights": x, "gradient": y, "result": torch.ones_like(expected)}
        compiled.update(name, [tensors], 1.0)
        # A GPU's NaN has no sign to pass on.
        isdefined = ~y.isnan() if name == "copysign" else torch.ones_like(y, dtype=torch.bool)
        assert_same_bits(tensors["result"][isdefined], expected[isdefined], name)


def test_every_half_is_widened_exactly(compiled):
    half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(F16)
    tensors = {"weights": torch.ones(2**16), "gradient": torch.ones(2**16), "half": half}
    compiled.update("widened", [tensors], 1.0)
    assert_same_bits(tensors["weights"], half.float())


def test_a_number_divides_as_in_aten_on_that_device(compiled):
    tensors = draw(RULES["divided"], 500, [0])
    compiled.update("divided", [tensors], 1.0)
    gradient, divisor = tensors["gradient"], RULES["divided"].numbers()["c"]
    assert_same_bits(tensors["weights"], gradient * (1 / divisor) if compiled.target == "cuda" else gradient / divisor)


@pytest.mark.parametrize("compiled", ["cuda"], indirect=True)
def test_one_launch_updates_a_full_table_unless_the_step_is_skipped(compiled):
    ranges = [draw(STEPS["descent"], 1 + number, [0]) for number in range(64)]
    before, after = ([each["weights"].clone() for each in ranges], [stepped(STEPS["descent"], each) for each in ranges])
    assert compiled.update("descent", ranges, SCALE, skip=1.0) == 0
    assert_same_bits(torch.cat([each["weights"] for each in ranges]), torch.cat(before))
    assert compiled.update("descent", ranges, SCALE, skip=0.0) > 0
    assert_same_bits(torch.cat([each["weights"] for each in ranges]), torch.cat([each["weights"] for each in after]))


@pytest.mark.skipif(
    not (sass.find_tool("ptxas") and sass.find_tool("nvdisasm")), reason="this machine has no ptxas or no nvdisasm"
)
@pytest.mark.parametrize("compiled", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["adam_float32", "descent"])
def test_a_thread_has_four_loads_of_16_bytes_in_flight_and_does_not_spill(compiled, name):
    assembly = sass.assemble(compiled.output.read_text(), compiled.map_of(name)[0])
    assert assembly.stack_bytes == 0
    assert assembly.registers <= 64
    first_store = next(number for number, each in enumerate(assembly.instructions) if each.accesses("STG") == 16)
    assert [each.accesses("LDG") for each in assembly.instructions[:first_store]].count(16) == 4


def quantised(weights, gradient, codes, scales, **_):
    """The elements are computed from the old scale of their row, which the same kernel replaces."""
    moment = codes.float() * scales + gradient
    scales = moment.abs().amax(1, keepdim=True) * 2**-7
    return {"weights": weights - moment, "codes": (moment / scales * 0.99).round().to(torch.int8), "scales": scales}


def smoothed(weights, gradient, old, **_):
    old = old * 0.5 + gradient
    return {"weights": weights - old, "old": old}


def symmetric(weights, gradient, **_):
    return {"weights": (weights + weights.t()) * gradient}


def rows(count, length):
    return Rule(quantised, state={"codes": torch.int8, "scales": (F32, (count, 1))}, shape=(count, length))


IN_PLACE = {
    # Such a row is held by part of a warp, by a warp or by a block, or is too long to hold.
    **{f"rows_of_{length}": rows(11 if length < 1000 else 2, length) for length in (13, 256, 512, 2056, 20000)},
    # On a GPU, the thread that lacks its second vector is the first of a warp.
    "smoothed": Rule(smoothed, state={"old": F32}, shape=(1, 1031)),
    "symmetric": Rule(symmetric, shape=(40, 40)),
}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_ordinary_kernels_overwrite_their_inputs_where_that_is_safe(target, tmp_path):
    torch.manual_seed(0)
    compiled = CompiledRules(IN_PLACE, target, tmp_path, disabled="fuse-updates")
    assert compiled.mlir.count('"fsdpc.kernel"') == len(IN_PLACE)
    assert compiled.mlir.count("fsdp.in_place") == len(IN_PLACE) - 1
    assert compiled.mlir.count('"aten.clone"') == 1
    tensors = {
        name: {key: torch.randn(rule.shape) for key in ("weights", "gradient")}
        | {key: (torch.randn(like.shape) * 30).to(like.dtype) for key, like in rule.state_tensors().items()}
        for name, rule in IN_PLACE.items()
    }
    expected = {name: stepped(rule, tensors[name]) for name, rule in IN_PLACE.items()}
    compiled.apply_rules(tensors, SCALE)
    for name, wanted in expected.items():
        for key, tensor in wanted.items():
            assert_same_bits(tensors[name][key], tensor, f"{key} of {name}")
