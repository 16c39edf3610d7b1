// DEFINE: %{pad} = fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments
// RUN: %{pad}=world-size=2 --fsdp-distribute-muon -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-distribute-muon | diff - %t
// Replicas share the work as shards do.
// RUN: %{pad}="world-size=2 shard-size=1 resident" --fsdp-distribute-muon | FileCheck %s
// RUN: %{pad}=world-size=2 --fsdp-distribute-muon=room-bytes=0 | FileCheck %s --check-prefix=TIGHT

// CHECK:      fsdp.optimizer_step
// CHECK-NEXT: fsdp.orthogonal_step [@large, @small0, @small1, @small2] by [0, 1, 1, 0] : <f32[48]>
// CHECK-NEXT: fsdp.wait
// CHECK-NOT:  fsdp.orthogonal_step

// TIGHT: fsdp.orthogonal_step [@large, @small0, @small1] by [0, 1, 1] : <f32[32]>
// TIGHT: fsdp.orthogonal_step [@small2] by [0] : <f32[16]>

fsdp.parameter @small0 : f32[4, 4] group 0
fsdp.parameter @small1 : f32[4, 4] group 0
fsdp.parameter @large : f32[8, 4] group 0
fsdp.parameter @small2 : f32[4, 4] group 0
fsdp.parameter @paused : f32[4, 4] group 0 frozen
fsdp.parameter @other : f32[4, 4] group 1
fsdp.optimizer muon [{lr = 0.1, weight_decay = 0.0, momentum = 0.9, nesterov = true, eps = 1.0e-7,
                      ns_steps = 5, ns_a = 3.0, ns_b = -4.0, ns_c = 2.0, adjust_lr_fn = "original"}]
fsdp.optimizer adamw [{lr = 0.1, beta1 = 0.9, beta2 = 0.99, eps = 1.0e-8, weight_decay = 0.0}]

fsdp.func "micro_batch" {
  %g = compute.call "aten.ones"([8, 4]) : () -> f32[8, 4]
  %h = compute.view %g : f32[8, 4] -> f32[4, 4]
  fsdp.gradient %h of @small0 : f32[4, 4]
  fsdp.gradient %h of @small1 : f32[4, 4]
  fsdp.gradient %g of @large : f32[8, 4]
  fsdp.gradient %h of @small2 : f32[4, 4]
  fsdp.gradient %h of @paused : f32[4, 4]
  fsdp.gradient %h of @other : f32[4, 4]
}

fsdp.func "update" {
  %count = compute.call "aten.ones"([]) : () -> f64[]
  %squares = fsdp.optimizer_step count %count
}
