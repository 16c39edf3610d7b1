// DEFINE: %{pipeline} = fsdp-opt --fsdp-pipeline="world-size=2 bucket-bytes=0"
// RUN: %{pipeline} %s | FileCheck %s

// Backward takes indices that forward has checked, or has chosen itself.
// CHECK: fsdp.allow_updates

// Other indices, a shorter tensor, negative indices and other groups might each fail.
// RUN: sed 's/"aten.index_put"(%%dx, \[%%rows\]/"aten.index_put"(%%dx, [%%unchecked]/' %s | %{pipeline} | FileCheck %s --check-prefix=NEVER
// RUN: sed 's/"aten.scatter.src"(%%put, 1,/"aten.scatter.src"(%%put, 0,/' %s | %{pipeline} | FileCheck %s --check-prefix=NEVER
// RUN: sed 's/(%%scattered, 0, %%order)/(%%scattered, 0, %%rows)/' %s | %{pipeline} | FileCheck %s --check-prefix=NEVER
// RUN: sed 's/(%%back, %%w, %%ends)/(%%back, %%w, %%other_ends)/' %s | %{pipeline} | FileCheck %s --check-prefix=NEVER
// NEVER:     fsdp.reduce_scatter
// NEVER-NOT: updating

fsdp.format version 4
fsdp.input "x" : f32[4, 8]
fsdp.input "rows" : i64[4]
fsdp.input "unchecked" : i64[4]
fsdp.input "order" : i64[4]
fsdp.input "ends" : i32[2]
fsdp.input "other_ends" : i32[2]
fsdp.parameter @early : f32[4, 8] in "block0" group 0
fsdp.parameter @late : f32[2, 8, 8] in "block1" group 0
fsdp.optimizer "sgd" [{lr = 0.1}]

fsdp.rule for [[@early]] {
  %w = fsdp.get weights : f32[4, 8]
  %g = fsdp.get gradient : f32[4, 8]
  %new = compute.call "aten.sub.Tensor"(%w, %g) : (f32[4, 8], f32[4, 8]) -> f32[4, 8]
  fsdp.set weights to %new : f32[4, 8]
}
fsdp.rule for [[@late]] {
  %w = fsdp.get weights : f32[2, 8, 8]
  %g = fsdp.get gradient : f32[2, 8, 8]
  %new = compute.call "aten.sub.Tensor"(%w, %g) : (f32[2, 8, 8], f32[2, 8, 8]) -> f32[2, 8, 8]
  fsdp.set weights to %new : f32[2, 8, 8]
}

fsdp.func "micro_batch" {
  %e = fsdp.read_parameter @early : f32[4, 8]
  %w = fsdp.read_parameter @late : f32[2, 8, 8]
  %x = fsdp.read_batch "x" : f32[4, 8]
  %rows = fsdp.read_batch "rows" : i64[4]
  %unchecked = fsdp.read_batch "unchecked" : i64[4]
  %order = fsdp.read_batch "order" : i64[4]
  %ends = fsdp.read_batch "ends" : i32[2]
  %other_ends = fsdp.read_batch "other_ends" : i32[2]
  %best:2 = compute.call "aten.topk"(%e, 2) : (f32[4, 8]) -> f32[4, 2], i64[4, 2]
  %taken = compute.call "aten.index.Tensor"(%e, [%rows]) : (f32[4, 8], i64[4]) -> f32[4, 8]
  %sorted = compute.call "aten.index_copy"(%x, 0, %order, %taken) : (f32[4, 8], i64[4], f32[4, 8]) -> f32[4, 8]
  %y = compute.call "aten._grouped_mm"(%sorted, %w, %ends) : (f32[4, 8], f32[2, 8, 8], i32[2]) -> f32[4, 8]
  %sum = compute.call "aten.sum"(%y, f64) : (f32[4, 8]) -> f64[]
  %count = compute.call "aten.scalar_tensor"(4, f64) : () -> f64[]
  fsdp.tally "loss" sum %sum count %count
  fsdp.backward
  %t = compute.view %sorted : f32[4, 8] -> f32[8, 4] strides [1, 8]
  %dw = compute.call "aten._grouped_mm"(%t, %y, %ends) : (f32[8, 4] strides [1, 8], f32[4, 8], i32[2]) -> f32[2, 8, 8]
  %dx = compute.call "aten._grouped_mm"(%y, %w, %ends) : (f32[4, 8], f32[2, 8, 8], i32[2]) -> f32[4, 8]
  %put = compute.call "aten.index_put"(%dx, [%rows], %y, true) : (f32[4, 8], i64[4], f32[4, 8]) -> f32[4, 8]
  %scattered = compute.call "aten.scatter.src"(%put, 1, %best#1, %best#0) : (f32[4, 8], i64[4, 2], f32[4, 2]) -> f32[4, 8]
  %back = compute.call "aten.index_select"(%scattered, 0, %order) : (f32[4, 8], i64[4]) -> f32[4, 8]
  %de = compute.call "aten._grouped_mm"(%back, %w, %ends) : (f32[4, 8], f32[2, 8, 8], i32[2]) -> f32[4, 8]
  fsdp.gradient %de of @early : f32[4, 8]
  fsdp.gradient %dw of @late : f32[2, 8, 8]
}

fsdp.func "update" {
  %totals = fsdp.totals : f64[2]
  %count = compute.view %totals offset 1 : f64[2] -> f64[]
  %squares = fsdp.optimizer_step count %count
  fsdp.report %squares as "grad_norm"
}
