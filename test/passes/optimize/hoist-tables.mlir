// RUN: fsdp-opt %s --fsdp-hoist-tables -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-hoist-tables | diff - %t
// RUN: fsdp-opt %s --fsdp-select-target=target=cuda --fsdp-hoist-tables | FileCheck %s --check-prefix=CUDA

compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0]
fsdp.buffer @rate : f32[]
fsdp.buffer @out : f32[]

// CHECK-LABEL: fsdp.func "tables"
// CHECK:       %[[TABLE:.*]] = fsdp.table 0 : f32[s0]
// CHECK-NEXT:  "aten.cos"({{.*}}) into(%[[TABLE]])
// CHECK-LABEL: fsdp.func "micro_batch"
// CHECK-NEXT:  %[[COS:.*]] = fsdp.table 0
// CHECK:       "aten.dot"(%{{.*}}, %[[COS]])
// CHECK-NEXT:  fsdp.read_buffer @out
// CHECK-NEXT:  "aten.exp"

// CUDA-NOT: fsdp.table {{[0-9]}}
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[s0]
  %rate = fsdp.read_buffer @rate : f32[]
  %n = compute.call "aten.arange"(size(s0)) : () -> i64[s0]
  %angles = compute.call "aten.mul.Tensor"(%n, %rate) : (i64[s0], f32[]) -> f32[s0]
  %cos = compute.call "aten.cos"(%angles) : (f32[s0]) -> f32[s0]
  %y = compute.call "aten.dot"(%x, %cos) : (f32[s0], f32[s0]) -> f32[]
  %old = fsdp.read_buffer @out : f32[]
  %e = compute.call "aten.exp"(%old) : (f32[]) -> f32[]
  %ee = compute.call "aten.exp"(%e) : (f32[]) -> f32[]
  %new = compute.call "aten.add.Tensor"(%ee, %y) : (f32[], f32[]) -> f32[]
  fsdp.write_buffer %new to @out : f32[]
}
