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

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0]
fsdp.func "f" {
  // expected-error @below {{uses @s, which is not padded yet}}
  %p = fsdp.all_gather [@s] : <f32[16]>
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{lists @s twice}}
  %p = fsdp.all_gather [@s, @s] : <f32[16], f32[16]>
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{has 1 segments and 0 tensors}}
  %p = fsdp.all_gather [@s] : <>
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %p = fsdp.all_gather [@s] : <f32[8]>
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{but @s is}}
  %p = fsdp.reduce_scatter %x to [@s] : f32[4]
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{sums row-major f64 tensors only}}
  %p = fsdp.all_reduce %x : f32[4]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  %p = fsdp.all_gather [@s] : <f32[16]>
  // expected-error @below {{must yield the tensors of}}
  "fsdp.wait"(%p) : (!fsdp.pending<f32[16]>) -> ()
}

// -----

// A pending value is no tensor, so nothing can read it.
fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-note @below {{prior use here}}
  %p = fsdp.all_gather [@s] : <f32[16]>
  // expected-error @below {{expects different type than prior uses}}
  %w = fsdp.parameter_view @w in %p : f32[16] -> f32[10]
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{takes the result of an all-gather's wait}}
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
  %p = fsdp.all_gather [@s] : <f32[16]>
  %whole = fsdp.wait %p : <f32[16]>
  // expected-error @below {{views @s, which does not hold @b}}
  %b = fsdp.parameter_view @b in %whole : f32[16] -> f32[2]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  %p = fsdp.all_gather [@s] : <f32[16]>
  %whole = fsdp.wait %p : <f32[16]>
  // expected-error @below {{but @w is}}
  %w = fsdp.parameter_view @w in %whole : f32[16] -> f32[2, 5]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{needs a mesh that is resident}}
  %x = fsdp.resident @s : f32[16]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 1 resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %x = fsdp.resident @s : f32[8]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{needs a mesh that is resident}}
  %p = fsdp.all_gather_resident [@s]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2 resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{lists @s twice}}
  %p = fsdp.all_gather_resident [@s, @s]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  %buffer = fsdp.gradient_buffer @s : f32[16]
  // expected-error @below {{needs a mesh that has replicas}}
  %p = fsdp.reduce_scatter %buffer to [@s] across_replicas : f32[16]
}

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2 rounded
fsdp.func "f" {
  // expected-error @below {{needs a mesh that is resident or has one shard}}
  %x = fsdp.resident @s : bf16[16]
}

// -----

// The segment has no rounded copy.
fsdp.parameter @w : f32[10] group 0
fsdp.mesh ranks 2 shards 2 resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" {
  // expected-error @below {{but @s is}}
  %x = fsdp.resident @s : bf16[16]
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
fsdp.mesh ranks 1 shards 1
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  %w = fsdp.read_parameter @w : bf16[4]
  // expected-error @below {{but the gradient of @w is}}
  fsdp.gradient %w of @w : bf16[4]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh ranks 1 shards 1
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  // expected-error @below {{but the gradient of @s is}}
  %g = fsdp.gradient_buffer @s : bf16[32]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh ranks 1 shards 1
fsdp.segment @s : bf16[32] holds [@w] at [0] shards 1
fsdp.func "f" {
  %g = fsdp.gradient_buffer @s : f32[32]
  // expected-error @below {{must have the dtype of its source}}
  %w = fsdp.parameter_view @w in %g : f32[32] -> bf16[4]
}

// -----

fsdp.parameter @w : bf16[4] group 0
fsdp.mesh ranks 1 shards 1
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
