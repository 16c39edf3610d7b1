// RUN: fsdp-opt %s --fsdp-fuse-loss=chunk-bytes=1 | FileCheck %s
// RUN: sed 's|^  //ALSO||' %s | fsdp-opt --fsdp-fuse-loss | FileCheck %s --check-prefix=SHARED
// RUN: sed 's/to 1000/to 5000/' %s | fsdp-opt --fsdp-select-target=target=cuda --fsdp-fuse-loss=chunk-bytes=1 \
// RUN:   | FileCheck %s --check-prefix=CUDA
// RUN: sed 's/to 1000/to 511/' %s | fsdp-opt --fsdp-fuse-loss=chunk-bytes=18360 | FileCheck %s --check-prefix=LIMIT

compute.dim s0 from 1 to 1000
fsdp.input "h" : f32[s0, 4]
fsdp.input "labels" : i64[s0]
fsdp.parameter @w : f32[9, 4] group 0
fsdp.buffer @loss : f32[]

// Only the weights' gradient is asked for, and a chunk has a quarter of the rows.
// CHECK:     %[[R:.*]]:4 = compute.call "fsdpc.linear_cross_entropy"({{.*}}, none, {{.*}}, -100, [false, true, false])
// CHECK-SAME: -> f32[], f32[250, 9], f64[s0], f32[9, 4]
// CHECK-NOT: compute.call
// CHECK:     fsdp.gradient %[[R]]#3 of @w

// On CUDA, three chunks keep to 2,048 rows. Both of their sizes are rounded up for cuBLAS.
// CUDA: -> f32[], f32[1792, 64], f64[s0], f32[9, 4]

// One row more than the limit holds makes a second chunk.
// LIMIT: -> f32[], f32[256, 9], f64[s0], f32[9, 4]

// Logits that something else reads have to exist.
// SHARED-NOT: linear_cross_entropy"(
fsdp.func "micro_batch" {
  %h = fsdp.read_batch "h" : f32[s0, 4]
  %labels = fsdp.read_batch "labels" : i64[s0]
  %w = fsdp.read_parameter @w : f32[9, 4]
  %wt = compute.view %w : f32[9, 4] -> f32[4, 9] strides [1, 4]
  %logits = compute.call "aten.mm"(%h, %wt) : (f32[s0, 4], f32[4, 9] strides [1, 4]) -> f32[s0, 9]
  //ALSO compute.call "aten._assert_async"(%logits) : (f32[s0, 9])
  %logs = compute.call "aten._log_softmax"(%logits, 1, false) : (f32[s0, 9]) -> f32[s0, 9]
  %loss:2 = compute.call "aten.nll_loss_forward"(%logs, %labels, none, 2, -100) : (f32[s0, 9], i64[s0]) -> f32[], f32[]
  fsdp.backward
  %one = compute.call "aten.ones_like"(%loss#0) : (f32[]) -> f32[]
  %dlogs = compute.call "aten.nll_loss_backward"(%one, %logs, %labels, none, 2, -100, %loss#1)
    : (f32[], f32[s0, 9], i64[s0], f32[]) -> f32[s0, 9]
  %d = compute.call "aten._log_softmax_backward_data"(%dlogs, %logs, 1, f32) : (f32[s0, 9], f32[s0, 9]) -> f32[s0, 9]
  %dt = compute.view %d : f32[s0, 9] -> f32[9, s0] strides [1, 9]
  %dw = compute.call "aten.mm"(%dt, %h) : (f32[9, s0] strides [1, 9], f32[s0, 4]) -> f32[9, 4]
  fsdp.gradient %dw of @w : f32[9, 4]
  fsdp.write_buffer %loss#0 to @loss : f32[]
}
