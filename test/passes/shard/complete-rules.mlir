// DEFINE: %{pad} = fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments
// RUN: %{pad}=world-size=2 --fsdp-keep-rounded --fsdp-complete-rules -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-complete-rules | diff - %t
// RUN: %{pad}=world-size=1 --fsdp-complete-rules | FileCheck %s --check-prefix=ALONE --implicit-check-not=split
// RUN: sed 's/\[\[@w\], \[@narrow\], \[@paused\]\]/[[@w, @paused]]/' %s \
// RUN:   | not fsdp-opt --fsdp-layout-segments --fsdp-pad-segments --fsdp-complete-rules 2>&1 | FileCheck %s --check-prefix=PARTLY

fsdp.parameter @w : f32[64, 64] group 0 aligned 256
fsdp.parameter @narrow : bf16[64, 64] group 0
fsdp.parameter @paused : bf16[64, 64] group 0 frozen

// CHECK:      fsdp.state "like" of @w : f32[64, 64] split [2048, 0]
// CHECK-NEXT: fsdp.state "scales" of @w : f32[16] split [8, 0]
// CHECK-NEXT: fsdp.state "rows" of @w : f32[64]{{$}}
// CHECK-NEXT: fsdp.state "large" of @w : f32[45, 45] split [1013, 0]
// CHECK-NEXT: fsdp.state "count" of @w : f32[] in host{{$}}
fsdp.state "like" of @w : f32[64, 64]
fsdp.state "scales" of @w : f32[16]
fsdp.state "rows" of @w : f32[64]
fsdp.state "large" of @w : f32[45, 45]
fsdp.state "count" of @w : f32[] in host

// A frozen parameter may be given a master by a load.
// CHECK-NEXT: fsdp.state "master" of @narrow : f32[64, 64] split [4096, 0]
// CHECK-NEXT: fsdp.state "master" of @paused : f32[64, 64] split [4096, 4096]
// CHECK-NEXT: fsdp.rule for {{\[\[}}@w]] {
// CHECK:      %[[NEW:.*]] = compute.call "aten.sub.Tensor"
// CHECK-NEXT: %[[ROUNDED:.*]] = compute.call "aten._to_copy"(%[[NEW]], bf16)
// CHECK-NEXT: fsdp.set rounded to %[[ROUNDED]]
// CHECK-NEXT: fsdp.set weights to %[[NEW]]
// CHECK:      fsdp.rule for {{\[\[}}@narrow]] {
// CHECK-NEXT: fsdp.get weights : bf16[64, 64]
// CHECK-NEXT: %[[MASTER:.*]] = fsdp.get state "master" : f32[64, 64]
// CHECK:      %[[OLD:.*]] = compute.call "aten.where.self"(%{{.*}}, %[[MASTER]], %{{.*}})
// CHECK:      %[[NEW:.*]] = compute.call "aten.sub.Tensor"(%[[OLD]],
// CHECK-NEXT: fsdp.set state "master" to %[[NEW]]
// CHECK-NEXT: %[[STORED:.*]] = compute.call "aten._to_copy"(%[[NEW]], bf16)
// CHECK-NEXT: fsdp.set weights to %[[STORED]] : bf16[64, 64]
// CHECK-NOT:  fsdp.rule
// ALONE: fsdp.state "like" of @w
// PARTLY: the optimizer updates 2 parameters together, but 'paused' among them gets no gradient
fsdp.rule for [[@w], [@narrow], [@paused]] {
  %w = fsdp.get weights : f32[64, 64]
  %g = fsdp.get gradient : f32[64, 64]
  %new = compute.call "aten.sub.Tensor"(%w, %g) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  fsdp.set weights to %new : f32[64, 64]
}

fsdp.func "micro_batch" bf16 {
  %g = compute.call "aten.ones"([64, 64]) : () -> f32[64, 64]
  fsdp.gradient %g of @w : f32[64, 64]
  fsdp.gradient %g of @narrow : f32[64, 64]
  fsdp.gradient %g of @paused : f32[64, 64]
}
