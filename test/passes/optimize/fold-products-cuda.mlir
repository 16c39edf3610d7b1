// RUN: fsdp-opt %s --fsdp-select-target=target=cuda --fsdp-fold-products | FileCheck %s
// RUN: fsdp-opt %s --fsdp-fold-products | not grep add_product

fsdp.input "x" : bf16[8, 8]
fsdp.input "h" : bf16[8, 2]
fsdp.buffer @b : bf16[2, 8]
fsdp.buffer @kept : bf16[8, 8]

// The matmul with the longer sums adds, though it came first. A sum with what is no matmul is left to a kernel.
// CHECK:      %[[X:.*]] = fsdp.read_batch "x"
// CHECK:      %[[THIN:.*]] = compute.call "aten.mm"{{.*}} : (bf16[8, 2],
// CHECK-NEXT: "fsdpc.add_product"(%[[THIN]], %[[X]], %[[X]])
// CHECK-NEXT: "aten.relu"
// CHECK-NEXT: "aten.mm"
// CHECK-NEXT: "aten.add.Tensor"
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : bf16[8, 8]
  %h = fsdp.read_batch "h" : bf16[8, 2]
  %b = fsdp.read_buffer @b : bf16[2, 8]
  %base = compute.call "aten.mm"(%x, %x) : (bf16[8, 8], bf16[8, 8]) -> bf16[8, 8]
  %thin = compute.call "aten.mm"(%h, %b) : (bf16[8, 2], bf16[2, 8]) -> bf16[8, 8]
  %sum = compute.call "aten.add.Tensor"(%base, %thin) : (bf16[8, 8], bf16[8, 8]) -> bf16[8, 8]
  %relu = compute.call "aten.relu"(%sum) : (bf16[8, 8]) -> bf16[8, 8]
  %next = compute.call "aten.mm"(%x, %x) : (bf16[8, 8], bf16[8, 8]) -> bf16[8, 8]
  %all = compute.call "aten.add.Tensor"(%relu, %next) : (bf16[8, 8], bf16[8, 8]) -> bf16[8, 8]
  fsdp.write_buffer %all to @kept : bf16[8, 8]
}
