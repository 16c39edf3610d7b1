// RUN: fsdp-opt %s --fsdp-prune-gradients | FileCheck %s

fsdp.parameter @trained : f32[4] group 0
fsdp.parameter @fixed : f32[4] frozen

// CHECK-LABEL: fsdp.func
// CHECK-NEXT: %[[SHARED:.*]] = compute.call "shared"
// CHECK-NEXT: %[[KEPT:.*]] = compute.call "for_trained"(%[[SHARED]])
// CHECK-NEXT: compute.call "assertion"
// CHECK-NEXT: fsdp.gradient %[[KEPT]] of @trained
// CHECK-NEXT: }
fsdp.func "micro_batch" {
  %w = fsdp.read_parameter @trained : f32[4]
  %shared = compute.call "shared"() : () -> f32[4]
  %kept = compute.call "for_trained"(%shared) : (f32[4]) -> f32[4]
  %first = compute.call "for_fixed"(%shared, %w) : (f32[4], f32[4]) -> f32[4]
  %second = compute.call "for_fixed"(%first) : (f32[4]) -> f32[4]
  compute.call "assertion"(%shared) : (f32[4])
  fsdp.gradient %kept of @trained : f32[4]
  fsdp.gradient %second of @fixed : f32[4]
}

// The weight's and the bias's gradients are no longer asked for; only the input's is.
// CHECK-LABEL: fsdp.func "masked"
// CHECK:      %[[INPUT:.*]] = compute.call "aten.native_layer_norm_backward"({{.*}}, [true, false, false]) : {{.*}} -> f32[4]{{$}}
// CHECK-NEXT: fsdp.gradient %[[INPUT]] of @trained
fsdp.func "masked" {
  %x, %mean = compute.call "shared"() : () -> f32[4], f32[1]
  %d:3 = compute.call "aten.native_layer_norm_backward"(%x, %x, [4], %mean, %mean, %x, %x, [true, true, true])
    : (f32[4], f32[4], f32[1], f32[1], f32[4], f32[4]) -> f32[4], f32[4], f32[4]
  fsdp.gradient %d#0 of @trained : f32[4]
  fsdp.gradient %d#1 of @fixed : f32[4]
}
