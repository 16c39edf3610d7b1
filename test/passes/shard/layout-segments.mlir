// RUN: fsdp-opt %s --fsdp-layout-segments | FileCheck %s
// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-layout-segments | FileCheck %s
// RUN: fsdp-opt %s --fsdp-layout-segments=per-param | FileCheck %s --check-prefix=ROWS

fsdp.parameter @root : f32[5] group 0
fsdp.parameter @w : f32[3, 5] in "h.0" group 0
fsdp.parameter @empty : f32[0] in "h.0" group 0
fsdp.parameter @b : f32[3] in "h.0" group 0
// Freezing later does not move a parameter; starting frozen, or another dtype, sets it apart.
fsdp.parameter @paused : f32[] in "h.0" group 0 frozen
fsdp.parameter @base : f32[7] in "h.0" frozen starts_frozen
fsdp.parameter @half0 : bf16[3] in "h.0" frozen starts_frozen
fsdp.parameter @half1 : bf16[3] in "h.0" frozen starts_frozen
fsdp.parameter @head : f32[2] group 0
// Outside the blocks, a large parameter lies apart.
fsdp.parameter @embed.weight : f32[4096, 1024] group 0

// The first name gives way to the parameter that has it.
// CHECK:      fsdp.segment @root_0 : f32[18] holds [@root, @head] at [0, 16]
// CHECK-NEXT: fsdp.segment @h.0 : f32[33] holds [@w, @empty, @b, @paused] at [0, 16, 16, 32]
// CHECK-NEXT: fsdp.segment @h.0.frozen : f32[7] holds [@base] at [0]
// CHECK-NEXT: fsdp.segment @h.0.bfloat16.frozen : bf16[35] holds [@half0, @half1] at [0, 32]
// CHECK-NEXT: fsdp.segment @embed : f32[4194304] holds [@embed.weight] at [0]
// CHECK-NEXT: }

// ROWS:      fsdp.segment @root.rows : f32[5] holds [@root] at [0] by_rows
// ROWS-NEXT: fsdp.segment @w.rows : f32[15] holds [@w] at [0] by_rows
