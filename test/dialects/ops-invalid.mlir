// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

fsdp.func "f" {
  // expected-error @below {{reads the undeclared key "x"}}
  %x = fsdp.read_batch "x" : f32[2]
}

// -----

fsdp.input "x" : f32[3]
fsdp.func "f" {
  // expected-error @below {{but the key is}}
  %x = fsdp.read_batch "x" : f32[2]
}

// -----

fsdp.func "f" {
  // expected-error @below {{refers to @w, which is no fsdp.parameter}}
  %w = fsdp.read_parameter @w : f32[2]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  // expected-error @below {{but @w is}}
  %w = fsdp.read_parameter @w : f32[2]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  // expected-error @below {{refers to @w, which is no fsdp.buffer}}
  %w = fsdp.read_buffer @w : f32[10]
}

// -----

fsdp.buffer @b : f32[5]
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{but @b is}}
  fsdp.write_buffer %x to @b : f32[4]
}

// -----

fsdp.buffer @b : f32[4] constant = "0x00000000000000000000000000000000"
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{writes the constant @b}}
  fsdp.write_buffer %x to @b : f32[4]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{but @w is}}
  fsdp.gradient %x of @w : f32[4]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{but @w is}}
  fsdp.emit %x as @w : f32[4]
}

// -----

fsdp.func "f" {
  %n = compute.call "aten.zeros"([]) : () -> f64[]
  fsdp.tally "loss" sum %n count %n
  // expected-error @below {{must yield f64[2]}}
  %t = fsdp.totals : f64[4]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  %n = compute.call "aten.zeros"([]) : () -> f64[]
  // expected-error @below {{refers to @w, which is no fsdp.segment}}
  %s = fsdp.optimizer_step of [@w] count %n
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{takes a weight buffer}}
  fsdp.reshard %x : f32[4]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %g = fsdp.gradient_buffer @s : f32[8]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{must view a whole segment or a gradient buffer}}
  %w = fsdp.parameter_view @w in %x : f32[4] -> f32[10]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.parameter @b : f32[2] group 0
fsdp.func "f" {
  %whole = fsdp.weight_buffer @s : f32[16]
  // expected-error @below {{views @s, which does not hold @b}}
  %b = fsdp.parameter_view @b in %whole : f32[16] -> f32[2]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  %whole = fsdp.weight_buffer @s : f32[16]
  // expected-error @below {{but @w is}}
  %w = fsdp.parameter_view @w in %whole : f32[16] -> f32[2, 5]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 1, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{needs a mesh that is resident or has one shard}}
  %x = fsdp.resident weights @s : f32[16]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 2, shard = 1] resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %x = fsdp.resident weights @s : f32[8]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 1, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2 rounded
fsdp.func "f" {
  // expected-error @below {{needs a mesh that is resident or has one shard}}
  %x = fsdp.resident rounded @s : bf16[16]
}

// -----

// The segment has no rounded copy.
fsdp.parameter @w : f32[10] group 0
fsdp.mesh [replica = 1, shard = 2] resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{reads what @s does not store whole}}
  %x = fsdp.resident rounded @s : bf16[16]
}

// -----

fsdp.parameter @w : i64[10] frozen
fsdp.func "f" bf16_params {
  // expected-error @below {{but @w is}}
  %x = fsdp.read_parameter @w : bf16[10]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.func "f" {
  // expected-error @below {{but @w is}}
  %w = fsdp.read_parameter @w : f16[4]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  %w = fsdp.read_parameter @w : bf16[4]
  // expected-error @below {{but the gradient of @w is}}
  fsdp.gradient %w of @w : bf16[4]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{but the gradient of @s is}}
  %g = fsdp.gradient_buffer @s : bf16[32]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  %g = fsdp.gradient_buffer @s : f32[32]
  // expected-error @below {{must have the dtype of its source}}
  %w = fsdp.parameter_view @w in %g : f32[32] -> bf16[4]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  %n = compute.call "aten.ones"([]) : () -> f64[]
  // expected-error @below {{lists @s twice}}
  %q = fsdp.gradient_squares of [@s, @s] scaled_by %n
}

// -----

fsdp.func "count" bf16 {
  %counts = compute.call "count"() : () -> f64[2]
  fsdp.write_counts %counts : f64[2]
}
fsdp.func "micro_batch" {
  // expected-error @below {{needs a function "count" that writes the counts}}
  %counts = fsdp.read_counts : f64[2]
}

// -----

fsdp.func "count" {
  // expected-error @below {{but the counts are}}
  %before = fsdp.read_counts : f64[3]
  %counts = compute.call "count"() : () -> f64[2]
  fsdp.write_counts %counts : f64[2]
}

// -----

fsdp.func "count" {
  %counts = compute.call "count"() : () -> f32[2]
  // expected-error @below {{writes a vector of f64 only}}
  fsdp.write_counts %counts : f32[2]
}

// -----

fsdp.func "micro_batch" {
  %counts = compute.call "count"() : () -> f64[2]
  // expected-error @below {{must stand in "count" or "sum_counts"}}
  fsdp.write_counts %counts : f64[2]
}
