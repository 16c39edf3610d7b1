// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments=world-size=2 --fsdp-complete-rules --fsdp-insert-state-gathers -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-insert-state-gathers | diff - %t
// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments="world-size=2 shard-size=1 resident" \
// RUN:   --fsdp-complete-rules --fsdp-insert-state-gathers | FileCheck %s --check-prefix=WHOLE --implicit-check-not=fsdp.state_gather

fsdp.parameter @w : f32[2, 3] group 0
fsdp.parameter @paused : f32[5] group 0 frozen
fsdp.state "step" of @w : f32[] in host
fsdp.state "exp_avg" of @w : f32[2, 3]
fsdp.state "rows" of @w : f32[2]
fsdp.state "exp_avg" of @paused : f32[5]

// A frozen parameter may have state from before; the host's numbers need no gather, and neither does small state.
// CHECK-LABEL: fsdp.func "gather_optimizer_state"
// CHECK-NEXT: %[[P:.*]] = fsdp.state_gather [@"w/exp_avg"] : <f32[2, 3]>
// CHECK-NEXT: %[[M:.*]] = fsdp.wait %[[P]]
// CHECK-NEXT: fsdp.emit %[[M]] as @"w/exp_avg" : f32[2, 3]
// CHECK-NEXT: fsdp.read state @"w/rows"
// CHECK:      fsdp.state_gather [@"paused/exp_avg"]
// CHECK-NOT:  fsdp.state_gather

// Unsharded state is handed out where it lies, in its own shape.
// WHOLE:      %[[M:.*]] = fsdp.read state @"w/exp_avg" : f32[2, 3]
// WHOLE-NEXT: fsdp.emit %[[M]] as @"w/exp_avg" : f32[2, 3]
