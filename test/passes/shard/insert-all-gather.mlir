// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments --fsdp-insert-all-gather=may-offload | FileCheck %s
// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments --fsdp-insert-all-gather | FileCheck %s --check-prefix=LONE
// RUN: not fsdp-opt %s --fsdp-insert-all-gather 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: is in no segment; run --fsdp-layout-segments first

fsdp.parameter @w : f32[2, 3] in "used" group 0
fsdp.parameter @b : f32[2] in "used" group 0
fsdp.parameter @idle : f32[2] in "unused" group 0

// One gather serves the segment. It comes before the first real use, not before the first view.
// CHECK-LABEL: fsdp.func
// CHECK-NEXT: compute.call "before"
// CHECK-NEXT: %[[SHARD:.*]] = fsdp.read weights @used : f32[32]
// CHECK-NEXT: %[[WHOLE:.*]] = fsdp.weight_buffer @used : f32[32]
// CHECK-NEXT: %[[PENDING:.*]] = fsdp.all_gather %[[SHARD]] to %[[WHOLE]] over [shard]
// CHECK-NEXT: fsdp.wait %[[PENDING]]
// CHECK-NEXT: %[[B:.*]] = fsdp.parameter_view @b in %[[WHOLE]]
// CHECK-NEXT: compute.call "first"(%[[B]])
// CHECK-NEXT: %[[W:.*]] = fsdp.parameter_view @w in %[[WHOLE]]
// CHECK-NEXT: %[[T:.*]] = compute.view %[[W]] : f32[2, 3] -> f32[3, 2] strides [1, 3]
// CHECK-NEXT: compute.call "second"(%[[T]])
// CHECK-NEXT: }

// A lone shard that stays on the device is the whole segment.
// LONE:      compute.call "before"
// LONE-NEXT: %[[WHOLE:.*]] = fsdp.resident weights @used : f32[32]
// LONE-NEXT: fsdp.parameter_view @b in %[[WHOLE]]
// LONE-NOT:  fsdp.all_gather
fsdp.func "f" {
  %w = fsdp.read_parameter @w : f32[2, 3]
  %b = fsdp.read_parameter @b : f32[2]
  %idle = fsdp.read_parameter @idle : f32[2]
  %t = compute.view %w : f32[2, 3] -> f32[3, 2] strides [1, 3]
  compute.call "before"() : ()
  compute.call "first"(%b) : (f32[2])
  compute.call "second"(%t) : (f32[3, 2] strides [1, 3])
}
