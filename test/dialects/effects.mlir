// RUN: fsdp-opt %s --cse --canonicalize | FileCheck %s

// Merging two gathers would keep a segment alive from forward to backward.
// CHECK-COUNT-2: fsdp.all_gather
// Random operators with different keys differ, assertions stay, and dead calls go.
// CHECK: "aten.rand"([2]) random 1
// CHECK: "aten.rand"([2]) random 2
// CHECK-NOT: aten.zeros
// CHECK: "aten._assert_async"

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] : f32[16] -> f32[16]
  %q.shard = fsdp.read weights @s : f32[16]
  %again = fsdp.weight_buffer @s : f32[16]
  %q = fsdp.all_gather %q.shard to %again over [shard] : f32[16] -> f32[16]
  %a = compute.call "aten.rand"([2]) random 1 : () -> f32[2]
  %b = compute.call "aten.rand"([2]) random 2 : () -> f32[2]
  %dead = compute.call "aten.zeros"([2]) : () -> f32[2]
  compute.call "aten._assert_async"(%a, %b) : (f32[2], f32[2])
}
