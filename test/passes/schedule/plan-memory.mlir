// RUN: fsdp-opt %s --fsdp-plan-memory | FileCheck %s

compute.dim s0 from 1 to 32
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1

// A dead buffer's place is used again, and sizes count at their bounds.
// CHECK-LABEL: fsdp.func "chain" arena 256
// CHECK-NEXT: "a"() at [0]
// CHECK-NEXT: "b"({{.*}}) at [128]
// CHECK-NEXT: "c"({{.*}}) at [0]
fsdp.func "chain" {
  %a = compute.call "a"() : () -> f32[s0]
  %b = compute.call "b"(%a) : (f32[s0]) -> f32[s0]
  %c = compute.call "c"(%b) : (f32[s0]) -> f32[s0]
}

// A view keeps its source alive, and every place is aligned.
// CHECK-LABEL: fsdp.func "view" arena 128
// CHECK: "a"() at [0]
// CHECK: "b"() at [64]
fsdp.func "view" {
  %a = compute.call "a"() : () -> f32[3]
  %v = compute.view %a : f32[3] -> f32[1]
  %b = compute.call "b"() : () -> f32[1]
  compute.call "use"(%v) : (f32[1])
}

// A collective holds its buffers from its start to its wait, and a destination needs none.
// CHECK-LABEL: fsdp.func "streams" arena 192
// CHECK: fsdp.gradient_buffer @s at [0]
// CHECK: "pair"() into({{.*}}, _) at [-1, 64]
// CHECK: fsdp.weight_buffer @s at [64]
// CHECK: "beside"() at [128]
// CHECK: "after"() at [0]
fsdp.func "streams" {
  %buffer = fsdp.gradient_buffer @s : f32[16]
  %pair:2 = compute.call "pair"() into(%buffer, _) : () -> f32[16], f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  %x = compute.call "beside"() : () -> f32[16]
  fsdp.wait %r : <>
  fsdp.wait %p : <>
  %y = compute.call "after"() : () -> f32[16]
  fsdp.reshard %whole : f32[16]
}
