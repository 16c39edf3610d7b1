// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

// What a rank sends cannot depend on its data.
compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  %i = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
  // expected-error @below {{operand #0 must be}}
  %p = fsdp.exchange all_gather %i : i64[s1, 1] -> <i64[24], i64[s1, 1]>
}

// -----

compute.dim s0 from 1 to 8
fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must yield a row-major result of constant shape}}
  %p = fsdp.exchange all_gather %x : f32[4] -> <f32[s0], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{a staging buffer of the type}}
  %p = fsdp.exchange all_gather %x : f32[4] -> <f32[12], f32[8]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : bf16[4]
  // expected-error @below {{sums f32 and f64 only}}
  %p = fsdp.exchange all_reduce %x : bf16[4] -> <bf16[4], bf16[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{takes the maximum of f64}}
  %p = fsdp.exchange maximum %x : f32[4] -> <f32[4], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must name one of the mesh's ranks}}
  %p = fsdp.exchange broadcast %x from 3 : f32[4] -> <f32[4], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{if it is a broadcast, and none otherwise}}
  %p = fsdp.exchange all_reduce %x from 0 : f32[4] -> <f32[4], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must yield the type of its operand}}
  %p = fsdp.exchange all_reduce %x : f32[4] -> <f32[8], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{which has no 3 equal parts}}
  %p = fsdp.exchange all_to_all %x : f32[4] -> <f32[4], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{for one of 3 equal parts of}}
  %p = fsdp.exchange all_gather %x : f32[4] -> <f32[8], f32[4]>
}

// -----

fsdp.mesh [replica = 1, shard = 3]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  // expected-error @below {{for one of 3 equal parts of}}
  %p = fsdp.exchange reduce_scatter %x : f32[8] -> <f32[4], f32[8]>
}
