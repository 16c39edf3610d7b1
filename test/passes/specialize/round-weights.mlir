// RUN: fsdp-opt %s --fsdp-round-weights -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-round-weights | diff - %t
// DEFINE: %{gather} = fsdp-opt %t --fsdp-layout-segments
// RUN: %{gather} --fsdp-pad-segments=world-size=2 --fsdp-insert-all-gather | FileCheck %s --check-prefix=SHARDED
// RUN: %{gather} --fsdp-pad-segments=resident --fsdp-insert-all-gather | FileCheck %s --check-prefix=RESIDENT

fsdp.input "ids" : i64[3]
fsdp.parameter @table : f32[8, 4] exact group 0
fsdp.parameter @w : f32[4, 4] group 0
fsdp.parameter @gain : f32[4] group 0
fsdp.buffer @out : f32[3, 4]

// CHECK-LABEL: fsdp.func "micro_batch" bf16
// CHECK:      %[[TABLE:.*]] = fsdp.read_parameter @table : f32[8, 4]
// CHECK-NEXT: %[[W:.*]] = fsdp.read_parameter @w : bf16[4, 4]
// CHECK-NEXT: %[[GAIN:.*]] = fsdp.read_parameter @gain : f32[4]
// CHECK:      "aten.embedding"(%[[TABLE]],
// The matmul reads the gathered weight itself.
// CHECK:      %[[WT:.*]] = compute.view %[[W]] : bf16[4, 4] -> bf16[4, 4] strides [1, 4]
// CHECK-NEXT: %[[Y:.*]] = compute.call "aten.mm"(%{{.*}}, %[[WT]])
// CHECK-NEXT: "aten.mul.Tensor"(%[[Y]], %[[GAIN]])
// Any other use sees the rounded values too.
// CHECK:      %[[WIDE:.*]] = compute.call "aten._to_copy"(%{{.*}}, f32) : (bf16[3, 4])
// CHECK-NEXT: "aten.add.Tensor"(%{{.*}}, %[[WIDE]])

// SHARDED: fsdp.segment @root.exact : f32[32] holds [@table]
// SHARDED: fsdp.segment @root : f32[32] holds [@w]
// SHARDED: fsdp.segment @vectors : f32[32] holds [@gain]
// SHARDED: fsdp.weight_buffer @root.exact : f32[32]
// Each rank rounds its shard into its own place, and sends it from there.
// SHARDED:      %[[SHARD:.*]] = fsdp.read weights @root : f32[16]
// SHARDED-NEXT: %[[WHOLE:.*]] = fsdp.weight_buffer @root : bf16[32]
// SHARDED-NEXT: %[[OWN:.*]] = fsdp.shard_view %[[WHOLE]] over [shard]
// SHARDED-NEXT: %[[P:.*]] = fsdp.copy %[[SHARD]] to %[[OWN]] : f32[16] -> bf16[16]
// SHARDED-NEXT: %[[Q:.*]] = fsdp.all_gather %[[OWN]] to %[[WHOLE]] over [shard] after(%[[P]])
// SHARDED-NEXT: fsdp.wait %[[Q]]
// SHARDED: fsdp.weight_buffer @vectors : f32[32]
// SHARDED: fsdp.func "gather_weights"
// SHARDED: fsdp.weight_buffer @root : f32[32]

// RESIDENT:      %[[W:.*]] = fsdp.parameter_view @w in {{.*}} -> f32[4, 4]
// RESIDENT-NEXT: "aten._to_copy"(%[[W]], bf16)
fsdp.func "micro_batch" bf16 {
  %table = fsdp.read_parameter @table : f32[8, 4]
  %w = fsdp.read_parameter @w : f32[4, 4]
  %gain = fsdp.read_parameter @gain : f32[4]
  %ids = fsdp.read_batch "ids" : i64[3]
  %x = compute.call "aten.embedding"(%table, %ids) : (f32[8, 4], i64[3]) -> f32[3, 4]
  %xr = compute.call "aten._to_copy"(%x, bf16) : (f32[3, 4]) -> bf16[3, 4]
  %wt = compute.view %w : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %wr = compute.call "aten._to_copy"(%wt, bf16) : (f32[4, 4] strides [1, 4]) -> bf16[4, 4] strides [1, 4]
  %y = compute.call "aten.mm"(%xr, %wr) : (bf16[3, 4], bf16[4, 4] strides [1, 4]) -> bf16[3, 4]
  %z = compute.call "aten.mul.Tensor"(%y, %gain) : (bf16[3, 4], f32[4]) -> f32[3, 4]
  %rows = compute.view %w : f32[4, 4] -> f32[3, 4]
  %sum = compute.call "aten.add.Tensor"(%z, %rows) : (f32[3, 4], f32[3, 4]) -> f32[3, 4]
  fsdp.write_buffer %sum to @out : f32[3, 4]
}

// CHECK-LABEL: fsdp.func "gather_weights"
// CHECK-NEXT: fsdp.read_parameter @w : f32[4, 4]
fsdp.func "gather_weights" {
  %w = fsdp.read_parameter @w : f32[4, 4]
  fsdp.emit %w as @w : f32[4, 4]
}
