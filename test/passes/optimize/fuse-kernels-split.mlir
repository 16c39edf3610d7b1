// RUN: fsdp-opt %s --fsdp-fuse-kernels | FileCheck %s --check-prefix=JOINED
// RUN: fsdp-opt %s --fsdp-fuse-kernels=split-at-saved | FileCheck %s --check-prefix=SPLIT

// Backward keeps the sum. Only a norm that is a kernel of its own can be recomputed from that.
// JOINED: "fused_add_pow_mean_mul_
// SPLIT:  %[[SUM:.*]] = compute.call "aten.add.Tensor"
// SPLIT:  %[[VIEW:.*]] = compute.view %[[SUM]]
// SPLIT:  "fused_pow_mean_mul_{{.*}} %[[VIEW]])
compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0, 40]
fsdp.input "y" : f32[s0, 40]
fsdp.parameter @w : f32[40, 40] group 0
fsdp.func "f" {
  %x = fsdp.read_batch "x" : f32[s0, 40]
  %y = fsdp.read_batch "y" : f32[s0, 40]
  %sum = compute.call "aten.add.Tensor"(%x, %y) : (f32[s0, 40], f32[s0, 40]) -> f32[s0, 40]
  %squares = compute.call "aten.pow.Tensor_Scalar"(%sum, 2) : (f32[s0, 40]) -> f32[s0, 40]
  %mean = compute.call "aten.mean.dim"(%squares, [-1], true) : (f32[s0, 40]) -> f32[s0, 1]
  %normed = compute.call "aten.mul.Tensor"(%sum, %mean) : (f32[s0, 40], f32[s0, 1]) -> f32[s0, 40]
  %z = compute.call "aten.mm"(%normed, %normed) : (f32[s0, 40], f32[s0, 40]) -> f32[s0, 40]
  fsdp.backward
  %g = compute.call "aten.mm"(%sum, %z) : (f32[s0, 40], f32[s0, 40]) -> f32[40, 40]
  fsdp.gradient %g of @w : f32[40, 40]
}
