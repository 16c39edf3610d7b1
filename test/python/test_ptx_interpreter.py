"""The PTX interpreter computes what the PTX manual says, and refuses what would go wrong on a GPU."""

import math

import pytest
import torch

from ptx import Module, PtxError

INT_MIN = -(2**31)


def run(body, data, threads=None, blocks=1):
    """Runs `body` with %t as the thread's number, and %a as the address of its row of `data`."""
    module = Module(f"""
        .version 7.8
        .target sm_90
        .address_size 64
        .const .align 4 .b8 table[8] = {{1, 0, 0, 0, 2}};
        .visible .entry kernel(.param .u64 .ptr .align 1 data) {{
          .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %t, %r<8>; .reg .b64 %a, %d<4>;
          .shared .align 4 .b8 slots[256];
          .local .align 4 .b8 stack[8];
          ld.param.u64 %a, [data]; mov.u32 %t, %tid.x;
          mad.wide.u32 %a, %t, {data.stride(0) * data.element_size()}, %a;
          {body}
        }}""")
    module.launch("kernel", blocks, threads or len(data), data)
    return data


def apply(instruction, *columns):
    """Runs an instruction from %r1, %r2 and %r3 to %r0, and returns its bits."""
    words = [column.view(torch.int32) for column in columns]
    data = torch.stack([words[0], *words, *[words[0]] * (3 - len(words))], 1)
    return run(f"ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%a]; {instruction}; st.b32 [%a], %r0;", data)[:, 0].clone()


@pytest.mark.parametrize(
    ("instruction", "operands", "result"),
    [
        ("mul.hi.s32 %r0, %r1, %r2", (-3, 2**30), -1),
        ("mul.hi.u32 %r0, %r1, %r2", (-1, 16), 15),
        ("div.s32 %r0, %r1, %r2", (-7, 2), -3),
        ("rem.u32 %r0, %r1, %r2", (-1, 10), 5),
        ("shr.s32 %r0, %r1, %r2", (-8, 40), -1),
        ("shr.u32 %r0, %r1, %r2", (-8, 28), 15),
        ("min.u32 %r0, %r1, %r2", (-8, 28), 28),
        ("bfe.s32 %r0, %r1, 4, 4", (0xE0,), -2),
        ("bfi.b32 %r0, %r1, %r2, 8, 4", (0xFF, 0x1001), 0x1F01),
        ("prmt.b32 %r0, %r1, %r2, 0x5B10U", (INT_MIN + 0x0201, 0x7700), 0x77FF0201),
        ("shf.l.wrap.b32 %r0, %r1, %r2, 4", (INT_MIN, 1), 0x18),
        ("lop3.b32 %r0, %r1, %r2, %r3, 0xEA", (12, 10, 1), 9),
        ("cvt.s32.s8 %r0, %r1", (0x180,), -128),
        ("mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0}", (0x12345678,), 0x56781234),
        ("setp.lo.u32 %p0|%p1, %r1, %r2; selp.b32 %r0, 1, 2, %p1", (-1, 3), 1),
        ("cvt.rni.s32.f32 %r0, %r1", (2.5,), 2),
        ("cvt.rmi.s32.f32 %r0, %r1", (-1e20,), INT_MIN),
        ("fma.rm.f32 %r0, %r1, %r2, %r3", (1.0, 1.0, -1e-20), 1 - 2**-24),
        ("fma.rn.f32 %r0, %r1, %r1, %r2", (1 + 2**-20, -1 - 2**-19), 2**-40),
        ("max.f32 %r0, %r1, %r2", (math.nan, 3.0), 3.0),
        ("max.NaN.f32 %r0, %r1, %r2", (math.nan, 3.0), 0x7FFFFFFF),
        ("ex2.approx.ftz.f32 %r0, %r1", (-130.0,), 0.0),
        ("ex2.approx.f32 %r0, %r1", (-130.0,), 2**-130),
        ("mov.u64 %d0, table; ld.const.u32 %r0, [%d0+4]", (0,), 2),
        ("mov.u64 %d0, stack; cvta.local.u64 %d0, %d0; st.u32 [%d0+4], %r1; ld.local.u32 %r0, [stack+4]", (9,), 9),
    ],
)
def test_an_instruction_gives_the_manuals_result(instruction, operands, result):
    def word(value):
        return torch.tensor([value], dtype=torch.int32 if isinstance(value, int) else torch.float32)

    assert apply(instruction, *map(word, operands)) == word(result).view(torch.int32)


@pytest.mark.parametrize(("name", "dtype"), [("bf16x2", torch.bfloat16), ("f16x2", torch.float16)])
def test_pairs_of_halves_round_as_pytorch_does(name, dtype):
    torch.manual_seed(0)
    low, high = torch.randn(2, 1024) * torch.logspace(-42, 38, 1024)
    high[:512] = torch.arange(512) / 2048 + 1
    pairs = torch.stack([low, high], 1).to(dtype).flatten()
    assert torch.equal(apply(f"cvt.rn.{name}.f32 %r0, %r2, %r1", low, high).view(dtype), pairs)
    other = torch.randn(2048).to(dtype)
    assert torch.equal(apply(f"mul.rn.{name} %r0, %r1, %r2", pairs, other).view(dtype), pairs * other)


def test_an_approximation_is_about_as_inexact_as_documented():
    x = torch.linspace(0.01, 3, 1024)
    error = (apply("tanh.approx.f32 %r0, %r1", x).view(torch.float32) / x.tanh() - 1).abs().max()
    assert 2**-12 < error <= 2**-11


def test_lanes_meet_again_after_a_loop_and_warps_at_a_barrier():
    body = """
        mov.u32 %r0, 0;
        again: add.u32 %r0, %r0, 1; setp.le.u32 %p0, %r0, %t; @%p0 bra again;
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
        mov.u32 %r1, slots; mad.lo.u32 %r2, %t, 4, %r1; st.shared.u32 [%r2], %r0;
        bar.sync 0;
        mad.lo.s32 %r2, %t, -4, %r1; ld.shared.u32 %r0, [%r2+252]; red.global.add.u32 [%a], %r0;"""
    expected = 3 * ((torch.arange(64).flip(0) ^ 1) + 1)
    assert torch.equal(run(body, torch.zeros(64, dtype=torch.int32), blocks=3).long(), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wgmma.fence.sync.aligned;", "does not know 'wgmma.fence.sync.aligned'"),
        ("add.cc.u32 %r0, %r0, 1;", "does not know 'add.cc.u32 %r0, %r0, 1'"),
        ("ld.global.v2.u32 {%r0, %r1}, [%a];", "not aligned to 8 bytes"),
        ("st.global.u32 [%a+4], %t;", "may not write"),
        ("ld.shared.u32 %r0, [slots+256];", "reaches byte 260"),
        ("setp.lt.u32 %p0, %t, 5; @%p0 bar.sync 0; bar.warp.sync -1;", "only some of its lanes"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; bar.sync 0;", "different barriers"),
    ],
)
def test_a_fault_is_named(body, message):
    with pytest.raises(PtxError, match=message):
        run(body, torch.zeros(64, dtype=torch.int32))
