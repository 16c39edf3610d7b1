// RUN: fsdp-opt %s --fsdp-fold-products | FileCheck %s

fsdp.input "x" : f32[4, 4]
fsdp.input "ids" : i64[4]
fsdp.parameter @tied : f32[4, 4] group 0
fsdp.parameter @w : f32[4, 4] group 0
fsdp.buffer @kept : f32[4, 4]

// CHECK:      %[[A:.*]] = compute.call "aten.mm"
// CHECK-NEXT: %[[B:.*]] = compute.call "fsdpc.add_product"(%[[A]],
// CHECK-NEXT: %[[C:.*]] = compute.call "fsdpc.add_rows"(%[[B]], {{.*}}, -1)
// CHECK-NEXT: fsdp.gradient %[[C]] of @tied
// CHECK-NEXT: %[[R:.*]] = compute.call "aten._to_copy"
// CHECK-NEXT: %[[W:.*]] = compute.call "fsdpc.product"(%[[R]], %[[R]]) {{.*}} -> f32[4, 4]
// CHECK-NEXT: fsdp.gradient %[[W]] of @w
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[4, 4]
  %ids = fsdp.read_batch "ids" : i64[4]
  %a = compute.call "aten.mm"(%x, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %b = compute.call "aten.mm"(%x, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %ab = compute.call "aten.add.Tensor"(%b, %a) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %rows = compute.call "aten.embedding_dense_backward"(%x, %ids, 4, -1, false) : (f32[4, 4], i64[4]) -> f32[4, 4]
  %all = compute.call "aten.add.Tensor"(%ab, %rows) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.gradient %all of @tied : f32[4, 4]
  %r1 = compute.call "aten._to_copy"(%x, bf16) : (f32[4, 4]) -> bf16[4, 4]
  %r2 = compute.call "aten._to_copy"(%x, bf16) : (f32[4, 4]) -> bf16[4, 4]
  %narrow = compute.call "aten.mm"(%r1, %r2) : (bf16[4, 4], bf16[4, 4]) -> bf16[4, 4]
  %wide = compute.call "aten._to_copy"(%narrow, f32) : (bf16[4, 4]) -> f32[4, 4]
  fsdp.gradient %wide of @w : f32[4, 4]
}

// A sum with a factor stays, as do a matmul that has an addend already, and an embedding that scales its rows.
// CHECK-LABEL: fsdp.func "unchanged"
// CHECK-NOT:   "fsdpc.
fsdp.func "unchanged" {
  %x = fsdp.read_batch "x" : f32[4, 4]
  %ids = fsdp.read_batch "ids" : i64[4]
  %a = compute.call "aten.mm"(%x, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %b = compute.call "aten.mm"(%x, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %ab = compute.call "aten.add.Tensor"(%a, %b, 2) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %c = compute.call "aten.addmm"(%x, %x, %x) : (f32[4, 4], f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %abc = compute.call "aten.add.Tensor"(%ab, %c) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %rows = compute.call "aten.embedding_dense_backward"(%x, %ids, 4, -1, true) : (f32[4, 4], i64[4]) -> f32[4, 4]
  %all = compute.call "aten.add.Tensor"(%abc, %rows) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.write_buffer %all to @kept : f32[4, 4]
}
