// RUN: fsdp-opt %s --fsdp-simplify-attention -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-select-target=target=cuda | FileCheck %s --check-prefix=CUDA
// RUN: sed 's/(%%steps, 1)/(%%steps, 2)/' %s | fsdp-opt --fsdp-simplify-attention | FileCheck %s --check-prefix=TWOS
// RUN: sed 's/(%%distance, 3)/(%%distance, 8)/' %s | fsdp-opt --fsdp-simplify-attention | FileCheck %s --check-prefix=WIDE

compute.dim s0 from 2 to 9
fsdp.input "x" : f32[2, 1, s0, 8]
fsdp.input "positions" : i64[2, s0]
fsdp.input "real" : i1[2, s0]
fsdp.buffer @out : f32[]

// Positions count up within a document, so comparing them is causality.
// CHECK-LABEL: fsdp.func "packed"
// CHECK-NOT:  s0, s0]
// CHECK:      %[[COUNT:.*]] = compute.call "aten.cumsum"
// CHECK-NEXT: %[[DOCS:.*]] = compute.view %[[COUNT]]
// CHECK-NEXT: "fsdpc.attention"({{.*}}, none, 0.0, true, 0.5, %[[DOCS]], %[[DOCS]])
// CUDA:       "fsdpc.cuda_attention"({{.*}}, none, 0.0, true, 0.5, %[[DOCS:[0-9]+]], %[[DOCS]])
// TWOS-LABEL: fsdp.func "packed"
// TWOS:       "aten.bitwise_and.Tensor"
// TWOS:       "fsdpc.attention"({{.*}}, %{{[0-9]+}}, 0.0, false, 0.5)
// TWOS-LABEL: fsdp.func "window"
fsdp.func "packed" {
  %x = fsdp.read_batch "x" : f32[2, 1, s0, 8]
  %p = fsdp.read_batch "positions" : i64[2, s0]
  %first = compute.view %p : i64[2, s0] -> i64[2, 1] strides [s0, 1]
  %longer = compute.call "aten.cat"([%first, %p], -1) : (i64[2, 1] strides [s0, 1], i64[2, s0]) -> i64[2, s0 + 1]
  %earlier = compute.view %longer : i64[2, s0 + 1] -> i64[2, s0] strides [s0 + 1, 1]
  %steps = compute.call "aten.sub.Tensor"(%p, %earlier) : (i64[2, s0], i64[2, s0] strides [s0 + 1, 1]) -> i64[2, s0]
  %starts = compute.call "aten.ne.Scalar"(%steps, 1) : (i64[2, s0]) -> i1[2, s0]
  %docs = compute.call "aten.cumsum"(%starts, -1) : (i1[2, s0]) -> i64[2, s0]
  %qd = compute.view %docs : i64[2, s0] -> i64[2, 1, s0, 1]
  %kd = compute.view %docs : i64[2, s0] -> i64[2, 1, 1, s0]
  %same = compute.call "aten.eq.Tensor"(%qd, %kd) : (i64[2, 1, s0, 1], i64[2, 1, 1, s0]) -> i1[2, 1, s0, s0]
  %qp = compute.view %p : i64[2, s0] -> i64[2, 1, s0, 1]
  %kp = compute.view %p : i64[2, s0] -> i64[2, 1, 1, s0]
  %causal = compute.call "aten.le.Tensor"(%kp, %qp) : (i64[2, 1, 1, s0], i64[2, 1, s0, 1]) -> i1[2, 1, s0, s0]
  %mask = compute.call "aten.bitwise_and.Tensor"(%causal, %same) : (i1[2, 1, s0, s0], i1[2, 1, s0, s0]) -> i1[2, 1, s0, s0]
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, %mask, 0.0, false, 0.5)
    : (f32[2, 1, s0, 8], f32[2, 1, s0, 8], f32[2, 1, s0, 8], i1[2, 1, s0, s0]) -> f32[2, 1, s0, 8], f32[2, 1, s0], i64[]
  %all = compute.call "aten.sum"(%y#0) : (f32[2, 1, s0, 8]) -> f32[]
  fsdp.write_buffer %all to @out : f32[]
}

// Padding stays a mask, which is broadcast along the queries. A window that covers the longest row goes.
// CHECK-LABEL: fsdp.func "window"
// CHECK-NOT:  "aten.
// CHECK:      %[[KEYS:.*]] = compute.view {{.*}} -> i1[2, 1, s0, s0] strides [s0, 0, 0, 1]
// CHECK-NEXT: "fsdpc.attention"({{.*}}, %[[KEYS]], 0.0, false, 0.5, none, none, 3, 3)
// WIDE-LABEL: fsdp.func "window"
// WIDE:       "fsdpc.attention"({{.*}}, %{{[0-9]+}}, 0.0, false, 0.5)
// WIDE-LABEL: fsdp.func "bias"
fsdp.func "window" {
  %x = fsdp.read_batch "x" : f32[2, 1, s0, 8]
  %real = fsdp.read_batch "real" : i1[2, s0]
  %k = compute.call "aten.arange"(size(s0)) : () -> i64[s0]
  %q = compute.view %k : i64[s0] -> i64[s0, 1]
  %signed = compute.call "aten.sub.Tensor"(%q, %k) : (i64[s0, 1], i64[s0]) -> i64[s0, s0]
  %distance = compute.call "aten.abs"(%signed) : (i64[s0, s0]) -> i64[s0, s0]
  %near = compute.call "aten.le.Scalar"(%distance, 3) : (i64[s0, s0]) -> i1[s0, s0]
  %keys = compute.view %real : i1[2, s0] -> i1[2, 1, 1, s0]
  %mask = compute.call "aten.logical_and"(%near, %keys) : (i1[s0, s0], i1[2, 1, 1, s0]) -> i1[2, 1, s0, s0]
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, %mask, 0.0, false, 0.5)
    : (f32[2, 1, s0, 8], f32[2, 1, s0, 8], f32[2, 1, s0, 8], i1[2, 1, s0, s0]) -> f32[2, 1, s0, 8], f32[2, 1, s0], i64[]
  %all = compute.call "aten.sum"(%y#0) : (f32[2, 1, s0, 8]) -> f32[]
  fsdp.write_buffer %all to @out : f32[]
}

// A bias of minus infinity is a mask. Padded queries get a group without keys, which joins the given groups.
// CHECK-LABEL: fsdp.func "bias"
// CHECK-NOT:     s0, s0]
// CHECK-COUNT-2: "aten.searchsorted.Tensor"
// CHECK-NEXT:    %[[BOTH:.*]] = compute.call "aten.add.Tensor"({{.*}}, size(s0 * 2))
// CHECK-NEXT:    %[[Q:.*]] = compute.view %[[BOTH]] :
// CHECK-NEXT:    %[[K:.*]] = compute.view %[[BOTH]] offset s0
// CHECK-NEXT:    "fsdpc.attention"({{.*}}, none, 0.0, false, 0.5, %[[Q]], %[[K]], none, size(s0 - 2))
fsdp.func "bias" {
  %x = fsdp.read_batch "x" : f32[2, 1, s0, 8]
  %groups = fsdp.read_batch "positions" : i64[2, s0]
  %real = fsdp.read_batch "real" : i1[2, s0]
  %hidden = compute.call "aten.full"([size(s0), size(s0)], 0xFFF0000000000000 : f64) : () -> f32[s0, s0]
  %corner = compute.call "aten.triu"(%hidden, size(s0 - 1)) : (f32[s0, s0]) -> f32[s0, s0]
  %queries = compute.view %real : i1[2, s0] -> i1[2, 1, s0, 1]
  %mask = compute.call "aten.where.self"(%queries, %corner, %hidden)
    : (i1[2, 1, s0, 1], f32[s0, s0], f32[s0, s0]) -> f32[2, 1, s0, s0]
  %y:3 = compute.call "fsdpc.attention"(%x, %x, %x, %mask, 0.0, false, 0.5, %groups, %groups)
    : (f32[2, 1, s0, 8], f32[2, 1, s0, 8], f32[2, 1, s0, 8], f32[2, 1, s0, s0], i64[2, s0], i64[2, s0])
    -> f32[2, 1, s0, 8], f32[2, 1, s0], i64[]
  %all = compute.call "aten.sum"(%y#0) : (f32[2, 1, s0, 8]) -> f32[]
  fsdp.write_buffer %all to @out : f32[]
}
