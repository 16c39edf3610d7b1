// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments=world-size=2 --fsdp-insert-state-gathers -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-insert-state-gathers | diff - %t
// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments="world-size=2 shard-size=1 resident" \
// RUN:   --fsdp-insert-state-gathers | FileCheck %s --check-prefix=WHOLE --implicit-check-not=fsdp.state_gather

fsdp.parameter @w : f32[2, 3] group 0
fsdp.parameter @paused : f32[5] group 0 frozen
fsdp.parameter @narrow : bf16[3] group 1
fsdp.parameter @outside : f32[7] frozen starts_frozen
fsdp.optimizer adam [{lr = 0.1, beta1 = 0.9, beta2 = 0.99, eps = 1.0e-8, weight_decay = 0.0}]
fsdp.optimizer sgd [{lr = 0.1, weight_decay = 0.0, momentum = 0.9, dampening = 0.0, nesterov = false}]

// A frozen parameter may have state from before; one outside the optimizer has none.
// CHECK-LABEL: fsdp.func "gather_optimizer_state"
// CHECK-NEXT: %[[P:.*]] = fsdp.state_gather [exp_avg of @w] : <f32[2, 3]>
// CHECK-NEXT: %[[M:.*]] = fsdp.wait %[[P]]
// CHECK-NEXT: fsdp.emit %[[M]] as exp_avg of @w : f32[2, 3]
// CHECK-NEXT: fsdp.state_gather [exp_avg_sq of @w]
// CHECK:      fsdp.state_gather [exp_avg of @paused]
// CHECK:      fsdp.state_gather [exp_avg_sq of @paused]
// CHECK:      fsdp.state_gather [momentum_buffer of @narrow] : <f32[3]>
// CHECK:      fsdp.state_gather [master of @narrow] : <f32[3]>
// CHECK-NOT:  @outside

// Unsharded state is handed out where it lies, in its own shape.
// WHOLE:      %[[M:.*]] = fsdp.read_state exp_avg of @w : f32[2, 3]
// WHOLE-NEXT: fsdp.emit %[[M]] as exp_avg of @w : f32[2, 3]
