// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 3, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0]
fsdp.func "f" {
  // expected-error @below {{uses @s, which is not padded yet}}
  %x = fsdp.weight_buffer @s : f32[16]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 3, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %x = fsdp.weight_buffer @s : f32[8]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 3, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{but the shard is}}
  %x = fsdp.read weights @s : f32[16]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 3, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{reads what @s does not store}}
  %x = fsdp.read rounded @s : bf16[8]
}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{needs a mesh that has the axes ["shard"]}}
  %p = fsdp.all_gather %x to %y over [shard] : f32[8] -> f32[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{needs a mesh that has the axes ["tensor"]}}
  %p = fsdp.all_gather %x to %y over [tensor] : f32[8] -> f32[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %n = fsdp.scratch : f64[]
  // expected-error @below {{next to each other and in this order}}
  %p = fsdp.all_reduce %n over [shard, replica] : f64[]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{for one of 3 equal parts of}}
  %p = fsdp.all_gather %x to %y over [replica] : f32[8] -> f32[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : bf16[16]
  // expected-error @below {{for one of 2 equal parts of}}
  %p = fsdp.all_gather %x to %y over [shard] : f32[8] -> bf16[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{for one of 2 equal parts of}}
  %p = fsdp.reduce_scatter %x to %y over [shard] : f32[8] -> f32[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{for one of 6 equal parts of}}
  %x = fsdp.shard_view %y over [replica, shard] : f32[16] -> f32[2]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{has 2 sources and 1 targets}}
  %p = fsdp.all_gather %x, %x to %y over [shard] : f32[8], f32[8] -> f32[16]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  // expected-error @below {{lists a target twice}}
  %p = fsdp.all_reduce_in_place %x, %x over [replica] : f32[8], f32[8]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : bf16[8]
  // expected-error @below {{sums f32 and f64 only}}
  %p = fsdp.all_reduce_in_place %x over [replica] : bf16[8]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  // expected-error @below {{sums row-major f64 tensors only}}
  %p = fsdp.all_reduce %x over [shard] : f32[8]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{is updating, so its targets must be gradient shards}}
  %p = fsdp.reduce_scatter %y to %x over [shard] updating : f32[16] -> f32[8]
}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{copies}}
  %p = fsdp.copy %x to %y : f32[8] -> f32[16]
}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  %p = fsdp.copy %x to %x on gather : f32[8] -> f32[8]
  // expected-error @below {{can only come after an op on its own stream}}
  %q = fsdp.copy %x to %x after(%p) on reduce : f32[8] -> f32[8]
}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[8]
  // expected-error @below {{there is no mode 'second'; there are early, only, first, middle, last}}
  %p = fsdp.copy %x to %x when [second] : f32[8] -> f32[8]
}

// -----

fsdp.mesh [replica = 3, shard = 2]
fsdp.func "f" {
  %n = fsdp.scratch : f64[]
  %p = fsdp.all_reduce %n over [shard] : f64[]
  // expected-error @below {{must yield the tensors of}}
  "fsdp.wait"(%p) : (!fsdp.pending<f64[]>) -> ()
}
