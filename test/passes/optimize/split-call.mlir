// RUN: fsdp-opt %s --fsdp-split-backward --split-input-file | FileCheck %s

compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0, 4]
fsdp.parameter @w : f32[4, 4]

// An output that fills a call's result is returned as that. One that is saved too, or is no call's, is copied.
// CHECK-LABEL: fsdp.func "call_forward" {
// CHECK:       %[[Y:.*]] = compute.call "aten.mm"
// CHECK:       %[[Z:.*]] = compute.call "aten.tanh"
// CHECK:       %[[Z2:.*]] = compute.call "aten.clone"(%[[Z]])
// CHECK-NEXT:  %[[W2:.*]] = compute.call "aten.clone"
// CHECK-NEXT:  %[[Y2:.*]] = compute.call "aten.clone"(%[[Y]])
// CHECK:       fsdp.return %[[Y]], %[[Z2]], %[[W2]], %[[Y2]], %[[Z]], %{{.*}} named ["flat", "z", "w", "again"]
// CHECK-LABEL: fsdp.func "call_backward"
// CHECK-SAME:  (%[[DZ:.*]]: f32[s0, 4], %[[SAVED:.*]]: f32[s0, 4], %{{.*}}: f32[s0, 4])
// CHECK:       compute.call "aten.tanh_backward"(%[[DZ]], %[[SAVED]])
// CHECK:       fsdp.read_parameter @w
// CHECK:       %[[DX:.*]] = compute.call "aten.mm"
// CHECK:       fsdp.gradient
// CHECK-NEXT:  fsdp.return %[[DX]] named ["dx"]
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[s0, 4]
  %w = fsdp.read_parameter @w : f32[4, 4]
  %y = compute.call "aten.mm"(%x, %w) : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %z = compute.call "aten.tanh"(%y) : (f32[s0, 4]) -> f32[s0, 4]
  %flat = compute.view %y : f32[s0, 4] -> f32[s0 * 4]
  fsdp.output "flat" %flat : f32[s0 * 4]
  fsdp.output "z" %z : f32[s0, 4]
  fsdp.output "w" %w : f32[4, 4]
  fsdp.output "again" %y : f32[s0, 4]
  %dz = fsdp.backward : f32[s0, 4]
  %dy = compute.call "aten.tanh_backward"(%dz, %z) : (f32[s0, 4], f32[s0, 4]) -> f32[s0, 4]
  %wt = compute.view %w : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %dx = compute.call "aten.mm"(%dy, %wt) : (f32[s0, 4], f32[4, 4] strides [1, 4]) -> f32[s0, 4]
  %xt = compute.view %x : f32[s0, 4] -> f32[4, s0] strides [1, 4]
  %dw = compute.call "aten.mm"(%xt, %dy) : (f32[4, s0] strides [1, 4], f32[s0, 4]) -> f32[4, 4]
  fsdp.gradient %dw of @w : f32[4, 4]
  fsdp.output "dx" %dx : f32[s0, 4]
}

// -----

// Without the marker there is no backward. A transposed output is returned row-major.
// CHECK-LABEL: fsdp.func "call_forward" {
// CHECK:       %[[COPY:.*]] = compute.call "aten.clone"({{.*}}) : (f32[3, 2] strides [1, 3]) -> f32[3, 2]{{$}}
// CHECK-NEXT:  fsdp.return %[[COPY]] named ["t"]
// CHECK-NOT:   call_backward
fsdp.func "micro_batch" {
  %a = compute.call "aten.ones"([2, 3]) : () -> f32[2, 3]
  %t = compute.view %a : f32[2, 3] -> f32[3, 2] strides [1, 3]
  fsdp.output "t" %t : f32[3, 2] strides [1, 3]
}
