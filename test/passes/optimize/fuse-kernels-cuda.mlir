// RUN: fsdp-opt %s --fsdp-select-target=target=cuda --fsdp-fuse-kernels -o %t
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=SUMS < %t
// RUN: FileCheck %s --check-prefix=SLICES < %t
// RUN: fsdp-opt %t --fsdp-fuse-kernels | diff - %t
// RUN: fsdp-opt %s --fsdp-fuse-kernels | FileCheck %s --check-prefix=CPU

compute.dim s0 from 1 to 64
fsdp.input "x" : bf16[s0, 2048]
fsdp.input "dy" : bf16[s0, 2048]
fsdp.buffer @w : bf16[2048]

// One kernel sums rows and columns. Each of its 16 blocks leaves a row of partial sums.
// CHECK-LABEL: fsdp.func "norm"
// CHECK:       %[[BOTH:.*]]:2 = compute.call "fsdpc.kernel"("fused_sum_mul_{{.*}}", 16, 128, size(s0), {{.*}} -> f32[16, 2048], bf16[s0, 2048]
// CHECK-NEXT:  %[[SUM:.*]] = compute.call "aten.sum.dim_IntList"(%[[BOTH]]#0, [0])
// CHECK-NEXT:  "aten._to_copy"(%[[SUM]], bf16)
// SUMS:        #[[TEAM:.*]] = affine_map<(d0, d1) -> (d0 mod 16, d1)>
// SUMS:        func.func @fused_sum_mul_{{.*}}index_bits = 32{{.*}}lanes = 8{{.*}}team_threads = 128{{.*}}teams = 16{{.*}}vectors = 2
// SUMS:        linalg.generic {{.*}}#[[TEAM]]], iterator_types = ["reduction", "parallel"]
// CPU:         "aten.sum.dim_IntList"(%{{.*}}, [0]) : (bf16[s0, 2048])
// CPU-NOT:     fsdp.tiling
fsdp.func "norm" {
  %x = fsdp.read_batch "x" : bf16[s0, 2048]
  %dy = fsdp.read_batch "dy" : bf16[s0, 2048]
  %both = compute.call "aten.mul.Tensor"(%x, %dy) : (bf16[s0, 2048], bf16[s0, 2048]) -> bf16[s0, 2048]
  %dw = compute.call "aten.sum.dim_IntList"(%both, [0]) : (bf16[s0, 2048]) -> bf16[2048]
  %along = compute.call "aten.sum.dim_IntList"(%both, [1], true) : (bf16[s0, 2048]) -> bf16[s0, 1]
  %dx = compute.call "aten.mul.Tensor"(%x, %along) : (bf16[s0, 2048], bf16[s0, 1]) -> bf16[s0, 2048]
  %next = compute.call "aten.mm"(%dx, %dx) : (bf16[s0, 2048], bf16[s0, 2048]) -> bf16[2048]
  fsdp.write_buffer %dw to @w : bf16[2048]
  fsdp.write_buffer %next to @w : bf16[2048]
}

// A view that starts 2 elements into a vector is marked so. A sum of what is in memory anyway stays as it is.
// CHECK-LABEL: fsdp.func "slices"
// CHECK:       "fsdpc.kernel"("fused_silu_mul_{{.*}}", size((s0 * 64) ceildiv 256), 256, size(s0),
// CHECK:       "aten.sum.dim_IntList"(%{{.*}}, [0]) : (bf16[s0, 2048])
// SLICES:      func.func @fused_silu_mul_{{.*}}[2048, 1]>>, %{{.*}}[2048, 1]>> {fsdp.alignment = 4 : i64},
fsdp.func "slices" {
  %x = fsdp.read_batch "x" : bf16[s0, 2048]
  %gate = compute.view %x : bf16[s0, 2048] -> bf16[s0, 512] strides [2048, 1]
  %up = compute.view %x offset 514 : bf16[s0, 2048] -> bf16[s0, 512] strides [2048, 1]
  %silu = compute.call "aten.silu"(%gate) : (bf16[s0, 512] strides [2048, 1]) -> bf16[s0, 512]
  %y = compute.call "aten.mul.Tensor"(%silu, %up) : (bf16[s0, 512], bf16[s0, 512] strides [2048, 1]) -> bf16[s0, 512]
  %z = compute.call "aten.mm"(%y, %x) : (bf16[s0, 512], bf16[s0, 2048]) -> bf16[s0, 2048]
  %dw = compute.call "aten.sum.dim_IntList"(%z, [0]) : (bf16[s0, 2048]) -> bf16[2048]
  fsdp.write_buffer %dw to @w : bf16[2048]
}
