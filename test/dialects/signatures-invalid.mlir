// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

// These are valid: an overload without a signature, trailing arguments that are left out or that a later schema adds, a
// number for a tensor, and an operator of the same name in another namespace.
fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  %a = compute.call "aten.cat.names"() : () -> f32[4]
  %b = compute.call "aten.sum.dim_IntList"(%x) : (f32[4, 4]) -> f32[]
  %c = compute.call "aten.addmm"(%x, %x, %x, 0.5, 2.0) : (f32[4, 4], f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %d = compute.call "aten._to_copy"(1.0, bf16) : () -> bf16[]
  %e = compute.call "other.mm"(%x) : (f32[4, 4]) -> f32[4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten.mm needs a tensor of rank 2 for `rhs`, its argument 2}}
  %y = compute.call "aten.mm"(%x) : (f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten.bmm.dtype needs a tensor of rank 3 for `lhs`, its argument 1}}
  %y = compute.call "aten.bmm.dtype"(%x, %x, f32) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten.addmm needs a tensor for `addend`, its argument 1}}
  %y = compute.call "aten.addmm"(1.0, %x, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten.mm needs at least 1 result, not 0}}
  compute.call "aten.mm"(%x, %x) : (f32[4, 4], f32[4, 4])
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of fsdpc.product needs 2 arguments, not 3}}
  %y = compute.call "fsdpc.product"(%x, %x, 2.0) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  // expected-error @below {{needs a tensor of rank 4 for `mask`, its argument 4}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, 1, 0.0, true, 0.5)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  // expected-error @below {{needs a number for `dropout`, its argument 5}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, none, none, true, 0.5)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  // expected-error @below {{needs a Boolean for `causal`, its argument 6}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.0, 0.5, true)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  // expected-error @below {{of fsdpc.attention needs 3 results, not 1}}
  %y = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.0, true, 0.5)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8]) -> f32[1, 2, 4, 8]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten._softmax needs 1 result, not 2}}
  %y:2 = compute.call "aten._softmax"(%x, 1, false) : (f32[4, 4]) -> f32[4, 4], f32[4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{needs an integer for `reduction`, its argument 4}}
  %y:2 = compute.call "aten.nll_loss_forward"(%x, %x, none, "sum", -100) : (f32[4, 4], f32[4, 4]) -> f32[], f32[]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{needs a list for `shape`, its argument 2}}
  %y:3 = compute.call "aten.native_layer_norm"(%x, 4, none, none, 0.1) : (f32[4, 4]) -> f32[4, 4], f32[4, 1], f32[4, 1]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{needs three Booleans for `output_mask`, its argument 8}}
  %y = compute.call "aten.native_layer_norm_backward"(%x, %x, [4], %x, %x, none, none, [true])
    : (f32[4, 4], f32[4, 4], f32[4, 4], f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[4, 4]
  // expected-error @below {{of aten.add.Tensor needs a value for `rhs`, its argument 2}}
  %y = compute.call "aten.add.Tensor"(%x, none) : (f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  %g = compute.call "op"() : () -> i64[1, 4]
  // expected-error @below {{needs both `query_groups` and `key_groups`, or neither}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.0, true, 0.5, %g)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8], i64[1, 4]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  %g = compute.call "op"() : () -> i32[1, 4]
  // expected-error @below {{needs an i64 for each sample and token of '!compute.tensor<f32[1, 2, 4, 8]>' in `query_groups`}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.0, true, 0.5, %g, %g)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8], i32[1, 4], i32[1, 4]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}

// -----

fsdp.func "f" {
  %q = compute.call "op"() : () -> f32[1, 2, 4, 8]
  %k = compute.call "op"() : () -> f32[1, 2, 5, 8]
  %g = compute.call "op"() : () -> i64[1, 4]
  // expected-error @below {{in `key_groups`, not '!compute.tensor<i64[1, 4]>'}}
  %y:3 = compute.call "fsdpc.cuda_attention"(%q, %k, %k, none, 0.0, true, 0.5, %g, %g)
    : (f32[1, 2, 4, 8], f32[1, 2, 5, 8], f32[1, 2, 5, 8], i64[1, 4], i64[1, 4]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[2]
}

// -----

fsdp.func "f" {
  %x = compute.call "op"() : () -> f32[1, 2, 4, 8]
  // expected-error @below {{needs an integer for `window_after`, its argument 11}}
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.0, true, 0.5, none, none, 3, 0.5)
    : (f32[1, 2, 4, 8], f32[1, 2, 4, 8], f32[1, 2, 4, 8]) -> f32[1, 2, 4, 8], f32[1, 2, 4], i64[]
}
