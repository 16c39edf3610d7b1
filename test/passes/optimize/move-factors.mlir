// RUN: fsdp-opt %s --fsdp-move-factors | FileCheck %s

compute.dim s0 from 1 to 64
fsdp.input "thin" : f32[s0, 4]
fsdp.input "wide" : f32[s0, 32]
fsdp.buffer @b : f32[4, 32]

// CHECK-LABEL: fsdp.func "result"
// CHECK:       %[[H:.*]] = compute.call "aten.mul.Tensor"(%{{.*}}, 0.5) {{.*}} -> f32[s0, 4]
// CHECK-NEXT:  %[[Y:.*]] = compute.call "aten.mm"(%[[H]],
// CHECK-NEXT:  "aten.relu"(%[[Y]])
fsdp.func "result" {
  %h = fsdp.read_batch "thin" : f32[s0, 4]
  %b = fsdp.read_buffer @b : f32[4, 32]
  %y = compute.call "aten.mm"(%h, %b) : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32]
  %z = compute.call "aten.mul.Tensor"(%y, 0.5) : (f32[s0, 32]) -> f32[s0, 32]
  %r = compute.call "aten.relu"(%z) : (f32[s0, 32]) -> f32[s0, 32]
}

// The first matmul's small tensor is its other operand, and the second's is its result.
// CHECK-LABEL: fsdp.func "operand"
// CHECK-NOT:   "aten.mul.Tensor"{{.*}} -> f32[s0, 32]
// CHECK:       %[[H:.*]] = compute.call "aten.mul.Tensor"(%{{.*}}, 3) {{.*}} -> f32[s0, 4]
// CHECK-NEXT:  "aten.mm"(%{{.*}}, %[[H]])
// CHECK:       %[[DH:.*]] = compute.call "aten.mm"
// CHECK-NEXT:  %[[SCALED:.*]] = compute.call "aten.mul.Tensor"(%[[DH]], 3)
// CHECK-NEXT:  "aten.relu"(%[[SCALED]])
fsdp.func "operand" {
  %h = fsdp.read_batch "thin" : f32[s0, 4]
  %g = fsdp.read_batch "wide" : f32[s0, 32]
  %b = fsdp.read_buffer @b : f32[4, 32]
  %z = compute.call "aten.mul.Tensor"(%g, 3) : (f32[s0, 32]) -> f32[s0, 32]
  %zt = compute.view %z : f32[s0, 32] -> f32[32, s0] strides [1, 32]
  %db = compute.call "aten.mm"(%zt, %h) : (f32[32, s0] strides [1, 32], f32[s0, 4]) -> f32[32, 4]
  %bt = compute.view %b : f32[4, 32] -> f32[32, 4] strides [1, 32]
  %dh = compute.call "aten.mm"(%z, %bt) : (f32[s0, 32], f32[32, 4] strides [1, 32]) -> f32[s0, 4]
  %r = compute.call "aten.relu"(%dh) : (f32[s0, 4]) -> f32[s0, 4]
}

// A factor stays if another call reads the tensor too, if it is 0, if both operands have it, or if no tensor is much smaller.
// CHECK-LABEL:   fsdp.func "unchanged"
// CHECK-COUNT-4: "aten.mul.Tensor"{{.*}} -> f32[{{s0|4}}, 32]
// CHECK-NOT:     "aten.mul.Tensor"
fsdp.func "unchanged" {
  %h = fsdp.read_batch "thin" : f32[s0, 4]
  %g = fsdp.read_batch "wide" : f32[s0, 32]
  %b = fsdp.read_buffer @b : f32[4, 32]
  %y = compute.call "aten.mm"(%h, %b) : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32]
  %z = compute.call "aten.mul.Tensor"(%y, 0.5) : (f32[s0, 32]) -> f32[s0, 32]
  %sum = compute.call "aten.add.Tensor"(%y, %z) : (f32[s0, 32], f32[s0, 32]) -> f32[s0, 32]
  %again = compute.call "aten.mm"(%h, %b) : (f32[s0, 4], f32[4, 32]) -> f32[s0, 32]
  %zero = compute.call "aten.mul.Tensor"(%again, 0.0) : (f32[s0, 32]) -> f32[s0, 32]
  %twice = compute.call "aten.mul.Tensor"(%b, 2) : (f32[4, 32]) -> f32[4, 32]
  %tt = compute.view %twice : f32[4, 32] -> f32[32, 4] strides [1, 32]
  %gram = compute.call "aten.mm"(%twice, %tt) : (f32[4, 32], f32[32, 4] strides [1, 32]) -> f32[4, 4]
  %half = compute.call "aten.mul.Tensor"(%g, 0.5) : (f32[s0, 32]) -> f32[s0, 32]
  %gt = compute.view %g : f32[s0, 32] -> f32[32, s0] strides [1, 32]
  %scores = compute.call "aten.mm"(%half, %gt) : (f32[s0, 32], f32[32, s0] strides [1, 32]) -> f32[s0, s0]
}
