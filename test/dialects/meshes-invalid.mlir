// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{must take a row-major tensor, and yield one of the same dtype and rank}}
  %p = fsdp.shuffle %x over "tensor" joins 0 : f32[2, 4] -> <bf16[4, 4]>
}

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{must join one of the 2 dimensions, and may split another}}
  %p = fsdp.shuffle %x over "tensor" joins 0 splits 2 : f32[2, 4] -> <f32[4, 4]>
}

// -----

fsdp.mesh [replica = 1, shard = 1, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{can only regroup the unfolded rows of a matrix, and must keep its number of elements}}
  %p = fsdp.shuffle %x over "tensor" joins 0 splits 0 : f32[2, 4] -> <f32[4, 4]>
}

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{must be over expert, context or tensor}}
  %p = fsdp.shuffle %x over "shard" joins 0 : f32[2, 4] -> <f32[2, 4]>
}

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{changes dimension 1, which it neither joins nor splits}}
  %p = fsdp.shuffle %x over "tensor" joins 0 : f32[2, 4] -> <f32[4, 2]>
}

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  // expected-error @below {{mesh}}
  %p = fsdp.shuffle %x over "context" joins 0 : f32[2, 4] -> <f32[4, 4]>
}

// -----

compute.dim s0 from 0 to 8 computed
fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  %ends = fsdp.scratch : i32[3, 4]
  // expected-error @below {{needs an i32 for each of 2 ranks and each expert}}
  %p = fsdp.dispatch %x by %ends route 0 : f32[2, 4], i32[3, 4] -> <f32[s0, 4]>
}

// -----

compute.dim s0 from 0 to 8 computed
fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2, 4]
  %ends = fsdp.scratch : i32[2, 4]
  // expected-error @below {{must move rows of one constant size, of which the experts have s0}}
  %p = fsdp.dispatch %x by %ends route 0 : f32[2, 4], i32[2, 4] -> <f32[4, 4]>
}

// -----

// expected-error @below {{and then any of expert, context and tensor}}
fsdp.mesh [replica = 1, shard = 1, tensor = 2, context = 2]

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
// expected-error @below {{a slab for each rank along the axis tensor or expert}}
fsdp.parameter @w : f32[6, 4] in_slabs 3 over "tensor" frozen

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
// expected-error @below {{needs a dimension to cut}}
fsdp.parameter @w : f32[] in_slabs 2 over "tensor" frozen

// -----

fsdp.mesh [replica = 1, shard = 1, expert = 2, tensor = 2]
fsdp.parameter @w : f32[6, 4] in_slabs 2 over "tensor" frozen
// expected-error @below {{which has other slabs}}
fsdp.segment @s : f32[24] holds [@w] at [0]

// -----

// expected-error @below {{can only be one of computed, an index and a minimum of two sizes}}
compute.dim s0 from 0 to 1 computed index "tensor"

// -----

// expected-error @below {{is a minimum of sizes that come after it}}
compute.dim s0 from 0 to 4 min(s0, 4)

// -----

compute.dim s0 from 0 to 1 index "tensor"
// expected-error @below {{is a dimension of the batch, and must come before the computed ones}}
compute.dim s1 from 1 to 4

// -----

compute.dim s0 from 0 to 1 index "tensor"
// expected-error @below {{has the size s0, which is computed}}
fsdp.input "x" : f32[s0]
