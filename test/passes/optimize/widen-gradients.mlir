// RUN: fsdp-opt %s --fsdp-widen-gradients -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-widen-gradients | diff - %t
// RUN: fsdp-opt %t --fsdp-fold-products | FileCheck %s --check-prefix=FOLDED
// A model that is stored in bf16 keeps PyTorch's own sums.
// RUN: sed 's/bf16_params//' %s | fsdp-opt --fsdp-widen-gradients | FileCheck %s --check-prefix=PLAIN

fsdp.input "ids" : i64[3]
fsdp.input "x" : bf16[3, 4]
fsdp.input "d" : bf16[8, 3]
fsdp.parameter @tied : f32[8, 4] group 0
fsdp.parameter @shared : f32[3, 4] group 0
fsdp.buffer @out : bf16[3, 4]

// CHECK:      %[[HEAD:.*]] = compute.call "aten.mm"
// CHECK-NEXT: %[[WIDE:.*]] = compute.call "aten._to_copy"(%[[HEAD]], f32)
// CHECK-NEXT: %[[X:.*]] = compute.call "aten._to_copy"(%{{.*}}, f32) : (bf16[3, 4])
// CHECK-NEXT: %[[ROWS:.*]] = compute.call "aten.embedding_dense_backward"(%[[X]], {{.*}} -> f32[8, 4]
// CHECK-NEXT: %[[SUM:.*]] = compute.call "aten.add.Tensor"(%[[WIDE]], %[[ROWS]])
// CHECK-NEXT: fsdp.gradient %[[SUM]] of @tied
// Something else reads this sum.
// CHECK-NEXT: "aten.add.Tensor"{{.*}} -> bf16[3, 4]

// FOLDED: "fsdpc.add_rows"
// PLAIN: "aten.embedding_dense_backward"{{.*}} -> bf16[8, 4]
fsdp.func "micro_batch" bf16_params {
  %ids = fsdp.read_batch "ids" : i64[3]
  %x = fsdp.read_batch "x" : bf16[3, 4]
  %d = fsdp.read_batch "d" : bf16[8, 3]
  %head = compute.call "aten.mm"(%d, %x) : (bf16[8, 3], bf16[3, 4]) -> bf16[8, 4]
  %rows = compute.call "aten.embedding_dense_backward"(%x, %ids, 8, -1, false) : (bf16[3, 4], i64[3]) -> bf16[8, 4]
  %sum = compute.call "aten.add.Tensor"(%head, %rows) : (bf16[8, 4], bf16[8, 4]) -> bf16[8, 4]
  %g = compute.call "aten._to_copy"(%sum, f32) : (bf16[8, 4]) -> f32[8, 4]
  fsdp.gradient %g of @tied : f32[8, 4]
  %twice = compute.call "aten.add.Tensor"(%x, %x) : (bf16[3, 4], bf16[3, 4]) -> bf16[3, 4]
  %h = compute.call "aten._to_copy"(%twice, f32) : (bf16[3, 4]) -> f32[3, 4]
  fsdp.gradient %h of @shared : f32[3, 4]
  fsdp.write_buffer %twice to @out : bf16[3, 4]
}
