// RUN: fsdp-opt %s --fsdp-pad-segments=world-size=3 -o %t.once
// RUN: FileCheck %s < %t.once
// Padding twice changes nothing.
// RUN: fsdp-opt %t.once --fsdp-pad-segments=world-size=3 | diff - %t.once
// RUN: not fsdp-opt %t.once --fsdp-pad-segments=world-size=2 2>&1 | FileCheck %s --check-prefix=OTHER
// RUN: not fsdp-opt %s --fsdp-pad-segments=world-size=0 2>&1 | FileCheck %s --check-prefix=ZERO
// RUN: not fsdp-opt %t.once --fsdp-pad-segments="world-size=3 resident" 2>&1 | FileCheck %s --check-prefix=STRATEGY

fsdp.parameter @rows : f32[4, 5] group 0
fsdp.parameter @scalar : f32[] group 0
fsdp.parameter @odd : f32[19] group 0
fsdp.parameter @even : f32[96] group 0
fsdp.parameter @half : bf16[1] frozen

// CHECK:      fsdp.mesh [replica = 1, shard = 3]
// CHECK-NEXT: fsdp.segment @a : f32[48] holds [@odd] at [0] shards 3
// CHECK-NEXT: fsdp.segment @b : f32[96] holds [@even] at [0] shards 3
// CHECK-NEXT: fsdp.segment @c : bf16[96] holds [@half] at [0] shards 3
// CHECK-NEXT: fsdp.segment @d : f32[30] holds [@rows] at [0] by_rows shards 3
// CHECK-NEXT: fsdp.segment @e : f32[3] holds [@scalar] at [0] by_rows shards 3
fsdp.segment @a : f32[19] holds [@odd] at [0]
fsdp.segment @b : f32[96] holds [@even] at [0]
fsdp.segment @c : bf16[1] holds [@half] at [0]
fsdp.segment @d : f32[20] holds [@rows] at [0] by_rows
fsdp.segment @e : f32[1] holds [@scalar] at [0] by_rows

// STRATEGY: was padded for another strategy
// OTHER: has 3 ranks, so its segments cannot be padded for 2
// ZERO: the world size must be from 1 to {{.*}}, not 0
