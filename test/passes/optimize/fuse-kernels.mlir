// RUN: fsdp-opt %s --fsdp-fuse-kernels -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-fuse-kernels | diff - %t

compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0, 40]
fsdp.parameter @w : f32[40, 40] group 0

// A norm is one kernel. It also stores the mean, from which backward computes the rest again.
// CHECK-LABEL: fsdp.func "norm"
// CHECK:       %[[NORM:.*]]:2 = compute.call "fsdpc.kernel"("[[NAME:fused_pow_mean_rsqrt_mul_[0-9a-f]+]]", size(s0), 40, size(s0),
// CHECK-NEXT:  "aten.mm"(%[[NORM]]#1,
// CHECK:       fsdp.backward
// CHECK:       compute.view %[[NORM]]#0
// CHECK:       compute.call "fsdpc.kernel"("fused_rsqrt_mul_
// CHECK-NOT:   %[[NORM]]#1
fsdp.func "norm" {
  %x = fsdp.read_batch "x" : f32[s0, 40]
  %w = fsdp.read_parameter @w : f32[40, 40]
  %squares = compute.call "aten.pow.Tensor_Scalar"(%x, 2) : (f32[s0, 40]) -> f32[s0, 40]
  %mean = compute.call "aten.mean.dim"(%squares, [-1], true) : (f32[s0, 40]) -> f32[s0, 1]
  %scale = compute.call "aten.rsqrt"(%mean) : (f32[s0, 1]) -> f32[s0, 1]
  %normed = compute.call "aten.mul.Tensor"(%x, %scale) : (f32[s0, 40], f32[s0, 1]) -> f32[s0, 40]
  %y = compute.call "aten.mm"(%normed, %w) : (f32[s0, 40], f32[40, 40]) -> f32[s0, 40]
  fsdp.backward
  %d = compute.call "aten.atan2"(%y, %x) : (f32[s0, 40], f32[s0, 40]) -> f32[s0, 40]
  %t = compute.view %normed : f32[s0, 40] -> f32[40, s0] strides [1, 40]
  %dw = compute.call "aten.mm"(%t, %d) : (f32[40, s0] strides [1, 40], f32[s0, 40]) -> f32[40, 40]
  fsdp.gradient %dw of @w : f32[40, 40]
}

// Equal chains share a kernel, which reaches through the concatenation. A lone call stays.
// CHECK-LABEL: fsdp.func "rotations"
// CHECK:       "fsdpc.kernel"("[[ROTATE:fused_cat_neg_[0-9a-f]+]]"
// CHECK-NEXT:  "aten.mm"
// CHECK:       "fsdpc.kernel"("[[ROTATE]]"
// CHECK-NEXT:  "aten.mm"
// CHECK-NEXT:  "aten.exp"
fsdp.func "rotations" {
  %w = fsdp.read_parameter @w : f32[40, 40]
  %left = compute.view %w : f32[40, 40] -> f32[40, 24] strides [40, 1]
  %right = compute.view %w offset 24 : f32[40, 40] -> f32[40, 16] strides [40, 1]
  %negated = compute.call "aten.neg"(%right) : (f32[40, 16] strides [40, 1]) -> f32[40, 16]
  %a = compute.call "aten.cat"([%negated, %left], 1) : (f32[40, 16], f32[40, 24] strides [40, 1]) -> f32[40, 40]
  %b = compute.call "aten.mm"(%a, %a) : (f32[40, 40], f32[40, 40]) -> f32[40, 40]
  %left2 = compute.view %b : f32[40, 40] -> f32[40, 24] strides [40, 1]
  %right2 = compute.view %b offset 24 : f32[40, 40] -> f32[40, 16] strides [40, 1]
  %negated2 = compute.call "aten.neg"(%right2) : (f32[40, 16] strides [40, 1]) -> f32[40, 16]
  %c = compute.call "aten.cat"([%negated2, %left2], 1) : (f32[40, 16], f32[40, 24] strides [40, 1]) -> f32[40, 40]
  %d = compute.call "aten.mm"(%c, %c) : (f32[40, 40], f32[40, 40]) -> f32[40, 40]
  %e = compute.call "aten.exp"(%d) : (f32[40, 40]) -> f32[40, 40]
  fsdp.gradient %e of @w : f32[40, 40]
}

// CHECK:     module attributes {fsdp.kernels}
// CHECK:     func.func @[[NAME]](%{{.*}}: index, %{{.*}}: memref<?x40xf32, strided<[40, 1]>>
// CHECK:     linalg.generic {{.*}}["parallel", "reduction"]
// CHECK:     func.func @[[ROTATE]]
// CHECK:     memref.subview %{{.*}}[0, 16] [40, 24]
// CHECK-NOT: func.func
