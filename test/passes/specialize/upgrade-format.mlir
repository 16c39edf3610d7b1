// RUN: fsdp-opt %s --fsdp-upgrade-format -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-upgrade-format | diff - %t
// RUN: sed 's/optimizer sgd/optimizer lion/' %s | not fsdp-opt --fsdp-upgrade-format 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments --fsdp-complete-rules 2>&1 | FileCheck %s --check-prefix=OLD

// CHECK: fsdp.format version 4
// UNKNOWN: is in an optimizer group that no export before version 4 could hold
// OLD: run --fsdp-upgrade-format first
fsdp.format version 3
fsdp.parameter @a : f32[4] group 0
fsdp.parameter @b : bf16[4] group 0 frozen
fsdp.parameter @c : f64[4] group 1
fsdp.parameter @d : f32[6, 2] group 2
fsdp.parameter @outside : f32[4] frozen
fsdp.optimizer adamw [{lr = 0.1, beta1 = 0.9, beta2 = 0.99, eps = 1.0e-8, weight_decay = 0.0}]
fsdp.optimizer sgd [{lr = 0.1, weight_decay = 0.0, momentum = 0.0, dampening = 0.0, nesterov = false}]
fsdp.optimizer muon [{lr = 0.1, weight_decay = 0.0, momentum = 0.9, nesterov = true, eps = 1.0e-7,
                      ns_steps = 2, ns_a = 3.0, ns_b = -4.0, ns_c = 2.0, adjust_lr_fn = "original"}]

// CHECK:      fsdp.state "step" of @a : f32[] in host
// CHECK:      fsdp.state "exp_avg_sq" of @b : f32[4]
// CHECK-NEXT: fsdp.state "momentum_buffer" of @c : f64[4]
// CHECK-NEXT: fsdp.state "momentum_buffer" of @d : f32[6, 2]
// CHECK-NEXT: fsdp.rule for {{\[\[}}@a], [@b]]

// A step may turn the momentum on, and keeps no buffer until then.
// CHECK:     fsdp.rule for {{\[\[}}@c]]
// CHECK:     fsdp.only_if
// CHECK-NOT: momentum_buffer
// CHECK:     fsdp.rule for {{\[\[}}@c]]
// CHECK:     fsdp.only_if
// CHECK:     fsdp.set state "momentum_buffer"

// CHECK:         fsdp.rule for {{\[\[}}@d]]
// CHECK-COUNT-2: "aten.mm"({{.*}}) -> bf16[2, 2]
// CHECK-NOT:     {{"aten.mm"|@outside}}
