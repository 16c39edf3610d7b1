// DEFINE: %{run} = fsdp-opt %s --fsdp-pipeline
// RUN: %{run}="world-size=2 bucket-bytes=0" | FileCheck %s --check-prefixes=CHECK,SHARDED
// RUN: %{run}="world-size=1 bucket-bytes=0" | FileCheck %s --check-prefixes=CHECK,WHOLE,EARLY
// RUN: %{run}="world-size=1 bucket-bytes=0 pins=*:recompute=none" | FileCheck %s --check-prefixes=CHECK,WHOLE,EARLY
// RUN: %{run}="world-size=2 strategy=no_shard" | FileCheck %s --check-prefixes=CHECK,WHOLE
// RUN: %{run}="world-size=2 strategy=shard_optimizer" -o %t
// RUN: FileCheck %s --check-prefixes=CHECK,WHOLE,RENEWED < %t

// CHECK: fsdp.segment @h.0 : f32[{{.*}}] holds [@w, @gain] at [0, 16] shards {{.}} rounded
// CHECK: fsdp.segment @root.float64{{.*}} shards {{.$}}
// CHECK-LABEL: fsdp.func "micro_batch"
// SHARDED:   %[[COPY:.*]] = fsdp.read rounded @h.0 : bf16[16]
// SHARDED:   fsdp.all_gather %[[COPY]] to {{.*}} -> bf16[32]
// WHOLE-NOT: fsdp.weight_buffer @h.0
// WHOLE:     fsdp.resident rounded @h.0 : bf16[32]
// Backward reads the weight after its gradient is done, so the reduction that updates it comes later still.
// EARLY:     fsdp.gradient {{.*}} of @w
// EARLY-NOT: fsdp.reduce_scatter
// EARLY:     "aten.bmm"
// EARLY:     fsdp.reduce_scatter
// Resident weights take in the other ranks' shards, and are then rounded anew.
// RENEWED:      fsdp.optimizer_step
// RENEWED:      %[[ALL:.*]] = fsdp.resident weights @h.0
// RENEWED-NEXT: %[[COPY:.*]] = fsdp.resident rounded @h.0
// RENEWED-NEXT: %[[P:.*]] = fsdp.all_gather %{{.*}} to %[[ALL]] over [shard]
// RENEWED-NEXT: fsdp.copy %[[ALL]] to %[[COPY]] after(%[[P]]) : f32[32] -> bf16[32]
// CHECK-LABEL: fsdp.func "gather_weights"
// CHECK:     : f32[32]

// RUN: sed '/fsdp.copy/s/ after/ when []&/' %t | not fsdp-opt --fsdp-verify-schedule 2>&1 | FileCheck %s --check-prefix=STALE
// STALE: updates a shard of @h.0, which the other ranks' rounded copies never get

// RUN: %{run}="world-size=1 disable=keep-rounded" | FileCheck %s --check-prefix=NEVER --implicit-check-not=rounded
// RUN: %{run}="world-size=1 memory-budget=1GiB" | FileCheck %s --check-prefix=NEVER --implicit-check-not=rounded
// NEVER: fsdp.copy {{.*}} : f32[32] -> bf16[32]

// Under autocast, only matrices are read as bf16.
// RUN: sed 's/bf16_params/bf16/' %s | fsdp-opt --fsdp-layout-segments --fsdp-keep-rounded | FileCheck %s --check-prefix=AUTOCAST
// AUTOCAST: fsdp.segment @h.0 : f32[16] holds [@w] at [0] rounded
// AUTOCAST: fsdp.segment @vectors : f32[4] holds [@gain] at [0]{{$}}
// RUN: sed 's/bf16_params//' %s | fsdp-opt --fsdp-layout-segments --fsdp-keep-rounded | not grep rounded

fsdp.input "x" : bf16[4, 4]
fsdp.parameter @w : f32[4, 4] in "h.0" group 0
fsdp.parameter @gain : f32[4] in "h.0" frozen
fsdp.parameter @wide : f64[4] frozen
fsdp.buffer @out : bf16[1, 4, 4]
fsdp.optimizer sgd [{lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}]

fsdp.func "micro_batch" bf16_params {
  %x = fsdp.read_batch "x" : bf16[4, 4]
  %w = fsdp.read_parameter @w : bf16[4, 4]
  %y = compute.call "aten.mm"(%x, %w) : (bf16[4, 4], bf16[4, 4]) -> bf16[4, 4] loc("h.0")
  %n = compute.call "aten.ones"([]) : () -> f64[]
  fsdp.tally "loss" sum %n count %n
  fsdp.backward
  %dw = compute.call "aten.mm"(%x, %y) : (bf16[4, 4], bf16[4, 4]) -> bf16[4, 4]
  %g = compute.call "aten._to_copy"(%dw, f32) : (bf16[4, 4]) -> f32[4, 4]
  fsdp.gradient %g of @w : f32[4, 4]
  %w3 = compute.view %w : bf16[4, 4] -> bf16[1, 4, 4]
  %dx = compute.call "aten.bmm"(%w3, %w3) : (bf16[1, 4, 4], bf16[1, 4, 4]) -> bf16[1, 4, 4]
  fsdp.write_buffer %dx to @out : bf16[1, 4, 4]
}

fsdp.func "update" bf16_params {
  %totals = fsdp.totals : f64[2]
  %count = compute.view %totals offset 1 : f64[2] -> f64[]
  %squares = fsdp.optimizer_step count %count
}

fsdp.func "gather_weights" {
  %w = fsdp.read_parameter @w : f32[4, 4]
  fsdp.emit %w as @w : f32[4, 4]
}
