// RUN: fsdp-opt %s | fsdp-opt | FileCheck %s
// RUN: fsdp-opt %s --mlir-print-op-generic | fsdp-opt | FileCheck %s

// CHECK:      compute.dim s0 from 0 to 8 step 4
// CHECK-NEXT: compute.dim s1 from 0 to 8 computed
// CHECK-NEXT: compute.dim s2 from -3 to 5 computed because "a check"
compute.dim s0 from 0 to 8 step 4
compute.dim s1 from 0 to 8 computed
compute.dim s2 from -3 to 5 computed because "a check"
fsdp.input "mask" : i1[s0]
fsdp.parameter @w : f32[] group 0

// CHECK:      "aten.nonzero"(%{{.*}}) binds [s1] : (i1[s0]) -> i64[s1, 1]
// CHECK-NEXT: "aten.max"(%{{.*}}) if s1 : (i64[s1, 1]) -> i64[]
// CHECK-NEXT: "aten._local_scalar_dense"(%{{.*}}) binds [s2] if s1 : (i64[])
// CHECK:      "fsdpc.check"(%{{.*}}, ["the last is ", size(s2)])
// CHECK:      fsdp.gradient %{{.*}} of @w if s1 : f32[]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  %places = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
  %last = compute.call "aten.max"(%places) if s1 : (i64[s1, 1]) -> i64[]
  compute.call "aten._local_scalar_dense"(%last) binds [s2] if s1 : (i64[])
  %fits = compute.call "aten.lt.Scalar"(%last, 4) : (i64[]) -> i1[]
  compute.call "fsdpc.check"(%fits, ["the last is ", size(s2)]) : (i1[])
  %dw = compute.call "aten.scalar_tensor"(size(s2)) : () -> f32[]
  fsdp.gradient %dw of @w if s1 : f32[]
}
