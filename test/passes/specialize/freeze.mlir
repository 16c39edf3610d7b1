// DEFINE: %{rules} = rules=unfreeze:h.1.*@3,freeze:h.*,freeze:lm_head.weight@5
// RUN: fsdp-opt %s --fsdp-freeze='%{rules} step=2' | FileCheck %s --check-prefixes=CHECK,EARLY
// RUN: fsdp-opt %s --fsdp-freeze='%{rules} step=5' | FileCheck %s --check-prefixes=CHECK,LATE

// What starts frozen is the same at every step, and so is the layout.
// EARLY: @wte {{.*}} group 0{{$}}
// LATE:  @wte {{.*}} group 0 frozen {fsdp.has_state}{{$}}
// CHECK: @h.0.w {{.*}} group 0 frozen starts_frozen
// EARLY: @h.1.w {{.*}} group 0 frozen starts_frozen
// LATE:  @h.1.w {{.*}} group 0 starts_frozen
fsdp.parameter @wte : f32[2] also ["lm_head.weight"] group 0
fsdp.parameter @h.0.w : f32[2] group 0
fsdp.parameter @h.1.w : f32[2] group 0
fsdp.parameter @outside : f32[2] frozen starts_frozen

// RUN: not fsdp-opt %s --fsdp-freeze='rules=freeze:h.2.*@9' 2>&1 | FileCheck %s --check-prefix=UNMATCHED
// UNMATCHED: the pattern 'h.2.*' matches no parameter
// RUN: not fsdp-opt %s --fsdp-freeze='rules=unfreeze:*@9' 2>&1 | FileCheck %s --check-prefix=OUTSIDE
// OUTSIDE: cannot unfreeze 'outside': it was not in the optimizer
// RUN: not fsdp-opt %s --fsdp-freeze='rules=freeze:wte@0' 2>&1 | FileCheck %s --check-prefix=STEP
// STEP: the step after '@' must be a whole number from 1
