// RUN: fsdp-opt-extended %s --fsdp-plan-schedule --fsdp-plan-memory --fsdp-verify-schedule -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt-extended %t --fsdp-lower-to-llvm | FileCheck %s --check-prefix=LOWERED
// LOWERED: llvm.call @fsdpc_all_to_all({{.*}}) : (!llvm.ptr, i64, i64, i64, !llvm.ptr, !llvm.ptr) -> i64

// The op's own verifier, and that of the schedule, know its rules.
// DEFINE: %{rejects} = not fsdp-opt-extended --fsdp-plan-memory --fsdp-verify-schedule 2>&1 \
// DEFINE:   | FileCheck %s --check-prefix=FAULT -DERROR
// RUN: sed 's/%%received over .shard./%%received over [expert]/' %s | %{rejects}="needs a mesh that has the axes"
// RUN: sed '/^  fsdp.wait %%exchange/d' %s | %{rejects}="must be waited for exactly once"
// RUN: sed 's/"beside"() : ()/"beside"(%%received) : (f32[16])/' %s \
// RUN:   | %{rejects}="touches a buffer before the wait for 'fsdp.all_to_all'"
// RUN: sed '/^  fsdp.wait %%gather/d; s/^  fsdp.wait %%exchange.*/&\n fsdp.wait %%gather : <>/' %s \
// RUN:   | %{rejects}="races a collective on another stream for their communicator"
// FAULT: error: {{.*}}[[ERROR]]

fsdp.parameter @w : f32[16] frozen
fsdp.mesh [replica = 1, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2

// The scheduler starts no gather across it, and its source keeps its place until the wait.
// CHECK:      "send"() at [0]
// CHECK-NEXT: fsdp.scratch at [64]
// CHECK-NEXT: fsdp.all_to_all
// CHECK-NEXT: "beside"() at [128]
// CHECK-NEXT: fsdp.wait
// CHECK:      fsdp.all_gather {{.*}} on gather
fsdp.func "f" {
  %shard = fsdp.read weights @s : f32[8]
  %whole = fsdp.weight_buffer @s : f32[16]
  %gather = fsdp.all_gather %shard to %whole over [shard] : f32[8] -> f32[16]
  fsdp.wait %gather : <>
  %sent = compute.call "send"() : () -> f32[16]
  %received = fsdp.scratch : f32[16]
  %exchange = fsdp.all_to_all %sent to %received over [shard] on gather : f32[16] -> f32[16]
  %other = compute.call "beside"() : () -> f32[16]
  fsdp.wait %exchange : <>
  compute.call "use"(%received, %whole) : (f32[16], f32[16])
  fsdp.reshard %whole : f32[16]
}
