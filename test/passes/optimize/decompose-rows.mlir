// RUN: fsdp-opt %s --fsdp-decompose-rows | FileCheck %s
// RUN: fsdp-opt %s --fsdp-decompose-rows --fsdp-fuse-kernels | FileCheck %s --check-prefix=FUSED

fsdp.input "x" : bf16[3, 5]
fsdp.buffer @out : bf16[3, 5]

// CHECK:      "aten._to_copy"({{.*}} -> f32[3, 5]
// CHECK-NEXT: "aten.amax"({{.*}} -> f32[3, 1]
// CHECK:      "aten.sum.dim_IntList"
// CHECK:      "aten._to_copy"({{.*}} -> bf16[3, 5]
// Along columns it stays as it is.
// CHECK-NEXT: "aten._softmax"(%{{.*}}, 0, false)

// FUSED:      compute.call "fsdpc.kernel"({{.*}} -> bf16[3, 5]{{$}}
// FUSED-NEXT: "aten._softmax"
fsdp.func "f" {
  %x = fsdp.read_batch "x" : bf16[3, 5]
  %rows = compute.call "aten._softmax"(%x, -1, false) : (bf16[3, 5]) -> bf16[3, 5]
  %columns = compute.call "aten._softmax"(%rows, 0, false) : (bf16[3, 5]) -> bf16[3, 5]
  fsdp.write_buffer %columns to @out : bf16[3, 5]
}
