// RUN: fsdp-opt %s --fsdp-select-target="target=cuda cuda-arch=sm_90" -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-select-target=target=cuda | diff - %t
// RUN: fsdp-opt %s --fsdp-select-target | FileCheck %s --check-prefix=CPU
// RUN: not fsdp-opt %t --fsdp-select-target 2>&1 | FileCheck %s --check-prefix=TWICE
// RUN: not fsdp-opt %s --fsdp-select-target=target=tpu 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not fsdp-opt %s --fsdp-select-target="target=cuda cuda-arch=sm_75" 2>&1 | FileCheck %s --check-prefix=OLD

// CPU: fsdp.target = "cpu"
// CPU-NOT: cuda_attention"(
// TWICE: the program is already for "cuda"
// UNKNOWN: the target must be cpu or cuda, not 'tpu'
// OLD: the architecture must be sm_80 or newer

// CHECK: fsdp.cuda_arch = 90 : i64, fsdp.target = "cuda"
fsdp.input "narrow" : bf16[1, 2, 4, 8]
fsdp.input "wide" : f32[1, 2, 4, 8]
fsdp.input "fused" : bf16[4, 48]
fsdp.input "mask" : i1[1, 2, 4, 4]
fsdp.buffer @narrow : bf16[1, 2, 4, 8]

// Backward gets forward's key, a random state of two numbers, and forward's token-major copy.
// CHECK-LABEL: fsdp.func "dropout"
// CHECK:      %[[X:.*]] = compute.call "aten._to_copy"({{.*}} -> bf16[1, 2, 4, 8] strides [64, 8, 16, 1]
// CHECK-NEXT: "fsdpc.cuda_attention"(%[[X]], %[[X]], %[[X]], {{.*}}) random 7 {{.*}} i64[2]
// CHECK-NEXT: "fsdpc.cuda_attention_backward"(%{{[0-9]+}}, %[[X]], %[[X]], %[[X]], {{.*}}) random 7
fsdp.func "dropout" {
  %x = fsdp.read_batch "narrow" : bf16[1, 2, 4, 8]
  %y, %sums, %seed = compute.call "fsdpc.attention"(%x, %x, %x, none, 0.1, true, 0.5) random 7
    : (bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], bf16[1, 2, 4, 8]) -> bf16[1, 2, 4, 8], f32[1, 2, 4], i64[]
  %d:3 = compute.call "fsdpc.attention_backward"(%x, %x, %x, %x, %y, %sums, %seed, none, 0.1, true, 0.5)
    : (bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], f32[1, 2, 4], i64[])
    -> bf16[1, 2, 4, 8], bf16[1, 2, 4, 8], bf16[1, 2, 4, 8]
  fsdp.write_buffer %d#0 to @narrow : bf16[1, 2, 4, 8]
}

// A cast makes the layout itself, and a slice of a fused projection has it already.
// CHECK-LABEL: fsdp.func "layouts"
// CHECK:      %[[V:.*]] = compute.view
// CHECK-NEXT: %[[Q:.*]] = compute.call "aten._to_copy"({{.*}} : (f32[1, 2, 4, 8]) -> bf16[1, 2, 4, 8] strides [64, 8, 16, 1]
// CHECK-NEXT: "fsdpc.cuda_attention"(%[[Q]], %[[V]], %[[V]], %{{.*}}, 0.0, false, 0.5) :
fsdp.func "layouts" {
  %mask = fsdp.read_batch "mask" : i1[1, 2, 4, 4]
  %w = fsdp.read_batch "wide" : f32[1, 2, 4, 8]
  %q = compute.call "aten._to_copy"(%w, bf16) : (f32[1, 2, 4, 8]) -> bf16[1, 2, 4, 8]
  %fused = fsdp.read_batch "fused" : bf16[4, 48]
  %v = compute.view %fused : bf16[4, 48] -> bf16[1, 2, 4, 8] strides [192, 8, 48, 1]
  %y:3 = compute.call "fsdpc.attention"(%q, %v, %v, %mask, 0.0, false, 0.5) random 8
    : (bf16[1, 2, 4, 8], bf16[1, 2, 4, 8] strides [192, 8, 48, 1], bf16[1, 2, 4, 8] strides [192, 8, 48, 1],
       i1[1, 2, 4, 4]) -> bf16[1, 2, 4, 8], f32[1, 2, 4], i64[]
  fsdp.write_buffer %y#0 to @narrow : bf16[1, 2, 4, 8]
}

fsdp.input "rows" : bf16[4, 8]
fsdp.input "gain" : f32[8]
fsdp.buffer @rows : bf16[4, 8]

// CUDA's norms keep their statistics in f32, and take no mix of types.
// CHECK-LABEL: fsdp.func "norms"
// CHECK: "aten.native_layer_norm"({{.*}} : (bf16[4, 8]) -> {{\(?}}bf16[4, 8], f32[4, 1], f32[4, 1]
// CHECK-NEXT: "aten._to_copy"({{.*}} -> f32[4, 8]
// CHECK-NEXT: "aten.native_layer_norm"({{.*}} : (f32[4, 8], f32[8]) -> {{\(?}}f32[4, 8], f32[4, 1], f32[4, 1]
// CHECK-NEXT: "aten._to_copy"({{.*}} -> bf16[4, 8]
fsdp.func "norms" {
  %x = fsdp.read_batch "rows" : bf16[4, 8]
  %gain = fsdp.read_batch "gain" : f32[8]
  %y:3 = compute.call "aten.native_layer_norm"(%x, [8], none, none, 0.1)
    : (bf16[4, 8]) -> bf16[4, 8], bf16[4, 1], bf16[4, 1]
  %z:3 = compute.call "aten.native_layer_norm"(%y#0, [8], %gain, none, 0.1)
    : (bf16[4, 8], f32[8]) -> bf16[4, 8], f32[4, 1], f32[4, 1]
  fsdp.write_buffer %z#0 to @rows : bf16[4, 8]
}
