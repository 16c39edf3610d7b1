// RUN: fsdp-opt %s | fsdp-opt | FileCheck %s
// RUN: fsdp-opt %s --mlir-print-op-generic | fsdp-opt | FileCheck %s

// CHECK:      fsdp.format version 1
// CHECK-NEXT: compute.dim s0 from 1 to 8
// CHECK-NEXT: compute.dim s1 from 2 to 16 because "a branch"
// CHECK-NEXT: fsdp.input "labels" : i64[s0, s1] indexes 50 ignoring -100 from next_tokens
// CHECK-NEXT: fsdp.parameter @w : f32[6, 4] also ["head.weight"] in "h.0" group 0
// CHECK-NEXT: fsdp.parameter @"odd \22name\22" : bf16[] frozen starts_frozen
// CHECK-NEXT: fsdp.buffer @mean : f32[4]
// CHECK-NEXT: fsdp.buffer @table : i1[2] constant = "0x0100"
// CHECK:      fsdp.mesh [replica = 1, shard = 2]
// CHECK-NEXT: fsdp.segment @h.0 : f32[32] holds [@w] at [0] shards 2
fsdp.format version 1
compute.dim s0 from 1 to 8
compute.dim s1 from 2 to 16 because "a branch"
fsdp.input "labels" : i64[s0, s1] indexes 50 ignoring -100 from next_tokens
fsdp.parameter @w : f32[6, 4] also ["head.weight"] in "h.0" group 0
fsdp.parameter @"odd \22name\22" : bf16[] frozen starts_frozen
fsdp.buffer @mean : f32[4]
fsdp.buffer @table : i1[2] constant = "0x0100"
fsdp.optimizer adamw [{lr = 0.1, beta1 = 0.9, beta2 = 0.99, eps = 1.0e-8, weight_decay = 0.0}]
fsdp.mesh [replica = 1, shard = 2]
fsdp.segment @h.0 : f32[32] holds [@w] at [0] shards 2

// CHECK-LABEL: fsdp.func "arguments"
// CHECK-NEXT: %0 = fsdp.read_batch "labels" : i64[s0, s1]
// CHECK-NEXT: %1 = compute.view %0 offset s1 - 1 : i64[s0, s1] -> i64[s0] strides [s1]
// CHECK-NEXT: compute.call "any"(%0, [%1, none], [], -3, true, "mode", f16, size(s0 * s1)) random 7 : (i64[s0, s1], i64[s0] strides [s1]) -> f16[s1 floordiv 2]
// CHECK-NEXT: compute.call "reals"(1.0, 1.0e-06, 0.1, -3.4028234663852886e+38, 0xFFF0000000000000 : f64) : ()
fsdp.func "arguments" {
  %0 = fsdp.read_batch "labels" : i64[s0, s1]
  %1 = compute.view %0 offset s1 - 1 : i64[s0, s1] -> i64[s0] strides [s1]
  %2 = compute.call "any"(%0, [%1, none], [], -3, true, "mode", f16, size(s0 * s1)) random 7
      : (i64[s0, s1], i64[s0] strides [s1]) -> f16[s1 floordiv 2]
  compute.call "reals"(1.0, 0.000001, 0.1, -3.4028234663852886e+38, 0xFFF0000000000000 : f64) : ()
}

// CHECK-LABEL: fsdp.func "sharded" arena 512
// CHECK-NEXT: %0 = fsdp.read weights @h.0 : f32[16]
// CHECK-NEXT: %1 = fsdp.weight_buffer @h.0 kept at [0] : bf16[32]
// CHECK-NEXT: %2 = fsdp.shard_view %1 over [shard] : bf16[32] -> bf16[16]
// CHECK-NEXT: %3 = fsdp.copy %0 to %2 when [early, only, first] on gather : f32[16] -> bf16[16]
// CHECK-NEXT: %4 = fsdp.all_gather %2 to %1 over [shard] when [early, only, first] after(%3) on gather : bf16[16] -> bf16[32]
// CHECK-NEXT: fsdp.wait %4 : <>
// CHECK-NEXT: %5 = fsdp.parameter_view @w in %1 : bf16[32] -> bf16[6, 4]
// CHECK-NEXT: %6 = fsdp.gradient_buffer @h.0 at [128] : f32[32]
// CHECK-NEXT: %7 = fsdp.parameter_view @w in %6 : f32[32] -> f32[6, 4]
// CHECK-NEXT: %8:2 = compute.call "pair"(%5) into(_, %7) at [256, -1] : (bf16[6, 4]) -> f32[4], f32[6, 4]
// CHECK-NEXT: fsdp.gradient %7 of @w : f32[6, 4]
// CHECK-NEXT: fsdp.reshard %1 : bf16[32]
// CHECK-NEXT: %9 = fsdp.read gradient @h.0 : f32[16]
// CHECK-NEXT: %10 = fsdp.reduce_scatter %6 to %9 over [shard] adding [middle, last] updating on reduce : f32[32] -> f32[16]
// CHECK-NEXT: %11 = fsdp.all_reduce_in_place %9 over [replica] when [only, last] after(%10) on reduce : f32[16]
// CHECK-NEXT: fsdp.wait %11 : <>
// CHECK-NEXT: fsdp.write_buffer %8#0 to @mean : f32[4]
fsdp.func "sharded" arena 512 {
  %0 = fsdp.read weights @h.0 : f32[16]
  %1 = fsdp.weight_buffer @h.0 kept at [0] : bf16[32]
  %2 = fsdp.shard_view %1 over [shard] : bf16[32] -> bf16[16]
  %3 = fsdp.copy %0 to %2 when [early, only, first] on gather : f32[16] -> bf16[16]
  %4 = fsdp.all_gather %2 to %1 over [shard] when [early, only, first] after(%3) on gather : bf16[16] -> bf16[32]
  fsdp.wait %4 : <>
  %5 = fsdp.parameter_view @w in %1 : bf16[32] -> bf16[6, 4]
  %6 = fsdp.gradient_buffer @h.0 at [128] : f32[32]
  %7 = fsdp.parameter_view @w in %6 : f32[32] -> f32[6, 4]
  %8:2 = compute.call "pair"(%5) into(_, %7) at [256, -1] : (bf16[6, 4]) -> f32[4], f32[6, 4]
  fsdp.gradient %7 of @w : f32[6, 4]
  fsdp.reshard %1 : bf16[32]
  %9 = fsdp.read gradient @h.0 : f32[16]
  %10 = fsdp.reduce_scatter %6 to %9 over [shard] adding [middle, last] updating on reduce : f32[32] -> f32[16]
  %11 = fsdp.all_reduce_in_place %9 over [replica] when [only, last] after(%10) on reduce : f32[16]
  fsdp.wait %11 : <>
  fsdp.write_buffer %8#0 to @mean : f32[4]
}
