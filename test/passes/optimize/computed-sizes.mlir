// RUN: fsdp-opt %s --fsdp-fuse-kernels | FileCheck %s --check-prefix=FUSED
// RUN: fsdp-opt %s --canonicalize --cse | FileCheck %s --check-prefix=KEPT

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "x" : f32[s0]
fsdp.buffer @out : f32[]

// A kernel's loop may have a computed size, but no kernel reaches across the call that binds one.
// FUSED:      "fsdpc.kernel"("fused_exp_gt
// FUSED-NEXT: "aten.nonzero"(%{{.*}}) binds [s1]
// FUSED:      "fsdpc.kernel"("fused_{{.*}}tanh{{.*}}size(s1)

// Neither result is used.
// KEPT: "aten.nonzero"
// KEPT: "fsdpc.check"
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[s0]
  %e = compute.call "aten.exp"(%x) : (f32[s0]) -> f32[s0]
  %mask = compute.call "aten.gt.Scalar"(%e, 2.0) : (f32[s0]) -> i1[s0]
  %places = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
  %any = compute.call "aten.any"(%mask) : (i1[s0]) -> i1[]
  compute.call "fsdpc.check"(%any, ["nothing is marked"]) : (i1[])
  %n = compute.call "aten.arange"(size(s1), f32) : () -> f32[s1]
  %neg = compute.call "aten.neg"(%n) : (f32[s1]) -> f32[s1]
  %tanh = compute.call "aten.tanh"(%neg) : (f32[s1]) -> f32[s1]
  %y = compute.call "aten.dot"(%tanh, %tanh) : (f32[s1], f32[s1]) -> f32[]
  fsdp.write_buffer %y to @out : f32[]
}
