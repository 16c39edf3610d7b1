// RUN: fsdp-opt %s --fsdp-lower-to-llvm | FileCheck %s
// RUN: sed 's/ arena 512//' %s | not fsdp-opt --fsdp-lower-to-llvm 2>&1 | FileCheck %s --check-prefix=UNPLANNED

// UNPLANNED: has no arena; run --fsdp-plan-memory first

compute.dim s0 from 1 to 4
fsdp.input "x" : f32[s0, 2]
fsdp.parameter @a : f32[2] group 0
fsdp.parameter @"b\22" : f32[2] group 0
fsdp.buffer @k : ui8[2] constant = "0x4142"
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[32] holds [@a, @"b\22"] at [0, 16] shards 1

// CHECK: llvm.mlir.global private constant @constants("AB\00")
// A name stays text in the manifest's JSON.
// CHECK: @manifest("{{.*}}\22arenaBytes\22:512,{{.*}}\22modeSets\22:[20,16]{{.*}}\22names\22:[\22b\\\22\22]{{.*}}\22origin\22:\22model.py:7 (in block)\22

// CHECK-LABEL: llvm.func internal @function.f(
// CHECK-SAME: %[[CONTEXT:.*]]: !llvm.ptr, %[[ARENA:.*]]: !llvm.ptr, %[[SIZES:.*]]: !llvm.ptr, %{{.*}}: i64)
// CHECK: %[[TICKET:.*]] = llvm.call @fsdpc_all_gather(%[[CONTEXT]]
// CHECK: %[[BATCH:.*]] = llvm.call @fsdpc_read_batch
// CHECK: llvm.call @fsdpc_wait(%[[CONTEXT]], %[[TICKET]])
// The parameter lies at 128 + 4 * 16, and the last row at an offset from the table of sizes.
// CHECK: %[[OFFSET:.*]] = llvm.mlir.constant(192 : i64)
// CHECK-NEXT: llvm.getelementptr %[[ARENA]][%[[OFFSET]]]
// CHECK: %[[ENTRY:.*]] = llvm.getelementptr %[[SIZES]][1]
// CHECK-NEXT: %[[ROW:.*]] = llvm.load %[[ENTRY]]
// CHECK-NEXT: llvm.getelementptr %[[BATCH]][%[[ROW]]]
// CHECK: llvm.call @fsdpc_call
// CHECK: llvm.call @fsdpc_discard(%[[CONTEXT]]
// CHECK-NEXT: llvm.return
fsdp.func "f" arena 512 {
  %p.shard = fsdp.read weights @s : f32[32]
  %whole = fsdp.weight_buffer @s at [128] : f32[32]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[32] -> f32[32]
  %x = fsdp.read_batch "x" : f32[s0, 2]
  fsdp.wait %p : <>
  %b = fsdp.parameter_view @"b\22" in %whole : f32[32] -> f32[2]
  %last = compute.view %x offset s0 * 2 - 2 : f32[s0, 2] -> f32[2]
  %y = compute.call "aten.mul.Tensor"(%b, %last) at [0] : (f32[2], f32[2]) -> f32[2] loc("block"("model.py":7:0))
  fsdp.reshard %whole : f32[32]
}

// A mode that leaves a copy out has no ticket to wait for. The other modes say whether the copy adds.
// CHECK-LABEL: llvm.func internal @function.modal(
// CHECK-SAME: %[[MODE:[a-z0-9]*]]: i64)
// CHECK:      %[[NONE:.*]] = llvm.mlir.constant(-1 : i64)
// CHECK-NEXT: %[[WHEN:.*]] = llvm.mlir.constant(20 : i64)
// CHECK-NEXT: llvm.and %[[MODE]], %[[WHEN]]
// CHECK:      llvm.cond_br %{{.*}}, ^[[END:bb[0-9]]](%[[NONE]] : i64),
// CHECK:      %[[ADDING:.*]] = llvm.mlir.constant(16 : i64)
// CHECK-NEXT: %[[ADDS:.*]] = llvm.and %[[MODE]], %[[ADDING]]
// CHECK:      %[[STARTED:.*]] = llvm.call @fsdpc_copy({{.*}}, %[[ADDS]],
// CHECK-NEXT: llvm.br ^[[END]](%[[STARTED]] : i64)
// CHECK-NEXT: ^[[END]](%[[TICKET:.*]]: i64):
// CHECK-NEXT: llvm.call @fsdpc_wait(%{{.*}}, %[[TICKET]])
fsdp.func "modal" arena 256 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[32]
  %sum = fsdp.gradient_buffer @s kept at [128] : f32[32]
  %p = fsdp.copy %buffer to %sum when [first, last] adding [last] on reduce : f32[32] -> f32[32]
  fsdp.wait %p : <>
}

// CHECK-LABEL: llvm.func internal @evaluate_sizes
// CHECK: llvm.mul
// CHECK: llvm.mlir.global external constant @fsdpc_compiled_program()
