// RUN: fsdp-opt %s --fsdp-simplify-attention | FileCheck %s
// RUN: sed 's/aten.le.Tensor/aten.lt.Tensor/' %s | fsdp-opt --fsdp-simplify-attention | FileCheck %s --check-prefix=STRICT
// RUN: sed 's|^  //ALSO||; s|"aten.sum"(%dk) : (f32.1, 2, 1, s0, 8.)|"aten.sum"(%back) : (f32[1, s0, 2, 8])|' %s \
// RUN:   | fsdp-opt --fsdp-simplify-attention | FileCheck %s --check-prefix=COPY

compute.dim s0 from 2 to 9
fsdp.input "q" : f32[1, 4, s0, 8]
fsdp.input "k" : f32[1, 2, s0, 8]
fsdp.buffer @out : f32[]

// CHECK:      %[[K:.*]] = fsdp.read_batch "k"
// CHECK-NOT:  "aten.
// CHECK:      "fsdpc.attention"({{.*}}, none, 0.0, true, 0.5) : (f32[1, 4, s0, 8], f32[1, 2, s0, 8]
// CHECK-NEXT: "fsdpc.attention_backward"({{.*}}, none, 0.0, true, 0.5) {{.*}} -> f32[1, 4, s0, 8], f32[1, 2, s0, 8]
// CHECK-NOT:  dim_IntList

// A mask that hides the diagonal is a window, and not the causal one.
// STRICT: "fsdpc.attention"({{.*}}, none, 0.0, false, 0.5, none, none, none, -1)
// STRICT: "fsdpc.attention_backward"({{.*}}, none, 0.0, false, 0.5, none, none, none, -1)

// A gradient that the model makes token-major is so already.
// COPY:      %[[D:.*]]:3 = compute.call "fsdpc.attention_backward"
// COPY-NEXT: %[[BACK:.*]] = compute.view %[[D]]#1 {{.*}} -> f32[1, s0, 2, 8]
// COPY-NEXT: "aten.sum"(%[[BACK]])
fsdp.func "f" {
  %q = fsdp.read_batch "q" : f32[1, 4, s0, 8]
  %k = fsdp.read_batch "k" : f32[1, 2, s0, 8]
  %n = compute.call "aten.arange"(size(s0)) : () -> i64[s0]
  %rows = compute.view %n : i64[s0] -> i64[s0, 1]
  %seen = compute.call "aten.le.Tensor"(%n, %rows) : (i64[s0], i64[s0, 1]) -> i1[s0, s0]
  %mask = compute.view %seen : i1[s0, s0] -> i1[1, 4, s0, s0] strides [0, 0, s0, 1]
  %twice = compute.view %k : f32[1, 2, s0, 8] -> f32[1, 2, 2, s0, 8] strides [0, s0 * 8, 0, 8, 1]
  %copy = compute.call "aten.clone"(%twice) : (f32[1, 2, 2, s0, 8] strides [0, s0 * 8, 0, 8, 1]) -> f32[1, 2, 2, s0, 8]
  %h = compute.view %copy : f32[1, 2, 2, s0, 8] -> f32[1, 4, s0, 8]
  %y:3 = compute.call "fsdpc.attention"(%q, %h, %h, %mask, 0.0, false, 0.5)
    : (f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0, 8], i1[1, 4, s0, s0] strides [0, 0, s0, 1])
    -> f32[1, 4, s0, 8], f32[1, 4, s0], i64[]
  %d:3 = compute.call "fsdpc.attention_backward"(%q, %q, %h, %h, %y#0, %y#1, %y#2, %mask, 0.0, false, 0.5)
    : (f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0], i64[],
       i1[1, 4, s0, s0] strides [0, 0, s0, 1]) -> f32[1, 4, s0, 8], f32[1, 4, s0, 8], f32[1, 4, s0, 8]
  %groups = compute.view %d#1 : f32[1, 4, s0, 8] -> f32[1, 2, 2, s0, 8]
  %dk = compute.call "aten.sum.dim_IntList"(%groups, [2], true) : (f32[1, 2, 2, s0, 8]) -> f32[1, 2, 1, s0, 8]
  //ALSO %tokens = compute.view %dk : f32[1, 2, 1, s0, 8] -> f32[1, s0, 2, 8] strides [0, 8, s0 * 8, 1]
  //ALSO %back = compute.call "aten.clone"(%tokens) : (f32[1, s0, 2, 8] strides [0, 8, s0 * 8, 1]) -> f32[1, s0, 2, 8]
  %all = compute.call "aten.sum"(%dk) : (f32[1, 2, 1, s0, 8]) -> f32[]
  fsdp.write_buffer %all to @out : f32[]
}
