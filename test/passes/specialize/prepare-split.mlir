// RUN: fsdp-opt %s --fsdp-prepare-split --split-input-file --verify-diagnostics | FileCheck %s
// RUN: fsdp-opt %s --fsdp-prepare-split --fsdp-prepare-split --split-input-file --verify-diagnostics | FileCheck %s

fsdp.input "x" : f32[4]
fsdp.parameter @w : f32[4] group 0
fsdp.buffer @last : f32[2]

// The caller's gradient multiplies the seed, and the copy for the buffer moves into forward.
// CHECK-LABEL: fsdp.func "micro_batch"
// CHECK:      %[[HALF:.*]] = compute.view
// CHECK-NEXT: %[[COPY:.*]] = compute.call "aten.clone"(%[[HALF]])
// CHECK-NEXT: %[[K:.*]] = fsdp.backward : f64[]
// CHECK-NEXT: %[[ONE:.*]] = compute.call "aten.ones_like"(%{{[0-9]+}}) : (f32[]) -> f32[]
// CHECK-NEXT: %[[NARROW:.*]] = compute.call "aten._to_copy"(%[[K]], f32)
// CHECK-NEXT: %[[SEED:.*]] = compute.call "aten.mul.Tensor"(%[[ONE]], %[[NARROW]])
// CHECK-NEXT: compute.call "aten.mul.Tensor"(%{{.*}}, %[[SEED]])
// CHECK:      fsdp.write_buffer %[[COPY]] to @last
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[4]
  %w = fsdp.read_parameter @w : f32[4]
  %sum = compute.call "aten.dot"(%x, %w) : (f32[4], f32[4]) -> f32[]
  fsdp.backward
  %seed = compute.call "aten.ones_like"(%sum) {fsdp.seed} : (f32[]) -> f32[]
  %dw = compute.call "aten.mul.Tensor"(%x, %seed) : (f32[4], f32[]) -> f32[4]
  %half = compute.view %x : f32[4] -> f32[2]
  %copy = compute.call "aten.clone"(%half) : (f32[2]) -> f32[2]
  fsdp.gradient %dw of @w : f32[4]
  fsdp.write_buffer %copy to @last : f32[2]
}

// -----

fsdp.parameter @w : f64[] group 0
fsdp.buffer @last : f64[]
fsdp.func "micro_batch" {
  fsdp.backward
  %seed = compute.call "aten.ones"([]) {fsdp.seed} : () -> f64[]
  // expected-error @below {{the step cannot be split, because backward changes the buffer 'last'}}
  %size = compute.call "aten.abs"(%seed) : (f64[]) -> f64[]
  %copy = compute.call "aten.clone"(%size) : (f64[]) -> f64[]
  fsdp.gradient %seed of @w : f64[]
  fsdp.write_buffer %copy to @last : f64[]
}

// -----

fsdp.func "micro_batch" {
  // expected-error @below {{is marked as the seed, so it must yield one tensor, in backward}}
  %seed = compute.call "aten.ones"([]) {fsdp.seed} : () -> f64[]
  fsdp.backward
}
