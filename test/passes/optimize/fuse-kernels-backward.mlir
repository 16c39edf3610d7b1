// RUN: fsdp-opt %s --fsdp-select-target=target=cuda --fsdp-fuse-kernels | FileCheck %s
// RUN: fsdp-opt %s --fsdp-fuse-kernels | FileCheck %s --check-prefix=CPU

fsdp.input "x" : bf16[1024, 1024]
fsdp.parameter @w : f32[1024, 1024] group 0
fsdp.parameter @bias : f32[1024] group 0
fsdp.buffer @kept : bf16[1024, 1024]

// On a GPU, one kernel yields the activation again, its gradient, and the bias's partial sums. The weight's gradient
// waits for it, and the bias's is not rounded. The last cast is large, and so is a kernel by itself.
// CHECK:      fsdp.backward
// CHECK-NEXT: "aten.mm"
// CHECK:      %[[ALL:.*]]:3 = compute.call "fsdpc.kernel"
// CHECK-NEXT: %[[SUM:.*]] = compute.call "aten.sum.dim_IntList"(%[[ALL]]#{{.}}, [0])
// CHECK:      "fsdpc.product"(%[[ALL]]#
// CHECK:      fsdp.gradient %[[SUM]] of @bias
// CHECK:      "fsdpc.kernel"("fused_to_copy
// CPU:        fsdp.backward
// CPU:        "fsdpc.product"
// CPU:        "aten.mm"
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : bf16[1024, 1024]
  %g = compute.call "aten.mm"(%x, %x) : (bf16[1024, 1024], bf16[1024, 1024]) -> bf16[1024, 1024]
  %h = compute.call "aten.silu"(%g) : (bf16[1024, 1024]) -> bf16[1024, 1024]
  %y = compute.call "aten.mm"(%h, %x) : (bf16[1024, 1024], bf16[1024, 1024]) -> bf16[1024, 1024]
  fsdp.backward
  %dw = compute.call "fsdpc.product"(%h, %y) : (bf16[1024, 1024], bf16[1024, 1024]) -> f32[1024, 1024]
  fsdp.gradient %dw of @w : f32[1024, 1024]
  %dh = compute.call "aten.mm"(%y, %x) : (bf16[1024, 1024], bf16[1024, 1024]) -> bf16[1024, 1024]
  %dg = compute.call "aten.silu_backward"(%dh, %g) : (bf16[1024, 1024], bf16[1024, 1024]) -> bf16[1024, 1024]
  %sum = compute.call "aten.sum.dim_IntList"(%dg, [0]) : (bf16[1024, 1024]) -> bf16[1024]
  %wide = compute.call "aten._to_copy"(%sum, f32) : (bf16[1024]) -> f32[1024]
  fsdp.gradient %wide of @bias : f32[1024]
  %dx = compute.call "aten.mm"(%dg, %x) : (bf16[1024, 1024], bf16[1024, 1024]) -> bf16[1024, 1024]
  %float = compute.call "aten._to_copy"(%dx, f32) : (bf16[1024, 1024]) -> f32[1024, 1024]
  %last = compute.call "aten.mm"(%float, %float) : (f32[1024, 1024], f32[1024, 1024]) -> bf16[1024, 1024]
  fsdp.write_buffer %last to @kept : bf16[1024, 1024]
}
