// RUN: fsdp-opt %s --fsdp-split-backward --split-input-file --verify-diagnostics | FileCheck %s

compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0, 4]
fsdp.parameter @w : f32[4, 4] group 0
fsdp.parameter @b : f32[4] group 0
fsdp.buffer @mean : f32[4]
fsdp.buffer @fixed : f32[] constant = "0x0000803F"

// What calls make is returned as it is. The rest is copied, before the buffer is written.
// CHECK-LABEL: fsdp.func "forward" {
// CHECK-DAG:  %[[X:.*]] = fsdp.read_batch "x"
// CHECK-DAG:  %[[MEAN:.*]] = fsdp.read_buffer @mean
// CHECK-DAG:  %[[Y:.*]] = compute.call "aten.mm"
// CHECK-DAG:  %[[NEW:.*]] = compute.call "aten.mean.dim"
// CHECK-DAG:  %[[SUM:.*]] = compute.call "aten.sum"
// CHECK-DAG:  %[[COUNT:.*]] = compute.call "aten.scalar_tensor"
// CHECK-NEXT: %[[AGAIN:.*]] = compute.call "aten.clone"(%[[SUM]])
// CHECK-NEXT: %[[AGAIN2:.*]] = compute.call "aten.clone"(%[[COUNT]])
// CHECK-NEXT: %[[OLD:.*]] = compute.call "aten.clone"(%[[MEAN]])
// CHECK-NEXT: %[[BATCH:.*]] = compute.call "aten.clone"(%[[X]])
// CHECK-NEXT: fsdp.write_buffer %[[NEW]] to @mean
// CHECK-NEXT: fsdp.return %[[SUM]], %[[COUNT]], %[[AGAIN]], %[[AGAIN2]], %[[Y]], %[[OLD]], %[[BATCH]], %[[NEW]]
// CHECK-SAME: named ["loss/sum", "loss/count", "metrics/same/sum", "metrics/same/count"]

// Two views of %y have one saved storage. The weight and the constant are read again.
// CHECK-LABEL: fsdp.func "backward"
// CHECK-SAME: (%[[K:.*]]: f64[], %[[SUM:.*]]: f64[], %[[COUNT:.*]]: f64[], %[[S2:.*]]: f64[], %[[C2:.*]]: f64[],
// CHECK-SAME: %[[Y:.*]]: f32[s0, 4], %[[OLD:.*]]: f32[4], %[[BATCH:.*]]: f32[s0, 4], %[[NEW:.*]]: f32[4])
// CHECK-NEXT: fsdp.tally "loss" sum %[[SUM]] count %[[COUNT]]
// CHECK-NEXT: fsdp.tally "metrics/same" sum %[[S2]] count %[[C2]]
// CHECK-NEXT: compute.call "aten.mul.Tensor"(%[[Y]], %[[K]])
// CHECK-NEXT: compute.view %[[Y]] : f32[s0, 4] -> f32[4]
// CHECK-NEXT: fsdp.read_buffer @fixed
// CHECK-NEXT: fsdp.read_parameter @w
// CHECK-NEXT: compute.call "test.backward"(%{{.*}}, %{{.*}}, %[[OLD]], %{{.*}}, %{{.*}}) random 7
// CHECK-NEXT: compute.view %[[BATCH]]
// CHECK-NEXT: %[[DW:.*]] = compute.call "aten.mm"
// CHECK-NEXT: fsdp.gradient %[[DW]] of @w
// CHECK-NEXT: %[[DB:.*]] = compute.call "aten.clone"(%[[NEW]])
// CHECK-NEXT: fsdp.gradient %[[DB]] of @b
// CHECK-NEXT: }
// CHECK-NOT:  micro_batch
fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[s0, 4]
  %w = fsdp.read_parameter @w : f32[4, 4]
  %mean = fsdp.read_buffer @mean : f32[4]
  %fixed = fsdp.read_buffer @fixed : f32[]
  %y = compute.call "aten.mm"(%x, %w) : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %row = compute.view %y : f32[s0, 4] -> f32[4]
  %new = compute.call "aten.mean.dim"(%y, [0]) : (f32[s0, 4]) -> f32[4]
  %sum = compute.call "aten.sum"(%y, f64) : (f32[s0, 4]) -> f64[]
  %count = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[]
  fsdp.tally "loss" sum %sum count %count
  fsdp.tally "metrics/same" sum %sum count %count
  %k = fsdp.backward : f64[]
  %dy = compute.call "aten.mul.Tensor"(%y, %k) : (f32[s0, 4], f64[]) -> f32[s0, 4]
  %d = compute.call "test.backward"(%dy, %row, %mean, %fixed, %w) random 7
    : (f32[s0, 4], f32[4], f32[4], f32[], f32[4, 4]) -> f32[s0, 4]
  %xt = compute.view %x : f32[s0, 4] -> f32[4, s0] strides [1, 4]
  %dw = compute.call "aten.mm"(%xt, %d) : (f32[4, s0] strides [1, 4], f32[s0, 4]) -> f32[4, 4]
  fsdp.gradient %dw of @w : f32[4, 4]
  fsdp.gradient %new of @b : f32[4]
  fsdp.write_buffer %new to @mean : f32[4]
}

// -----

// A function that only evaluates has no backward to cut off.
// CHECK-LABEL: fsdp.func "micro_batch" evaluation
// CHECK:       fsdp.tally
fsdp.func "micro_batch" evaluation {
  %one = compute.call "aten.ones"([]) : () -> f64[]
  fsdp.tally "loss" sum %one count %one
}

// -----

fsdp.func "micro_batch" {
  // expected-error @below {{yields no gradient; run --fsdp-prepare-split first}}
  fsdp.backward
}

// -----

fsdp.func "micro_batch" {
  %a = compute.call "aten.ones"([]) : () -> f64[]
  %k = fsdp.backward : f64[]
  // expected-error @below {{cannot be split; run this pass before --fsdp-accumulate-in-place and the sharding}}
  %b = compute.call "aten.neg"(%k) into(%a) : (f64[]) -> f64[]
}

// -----

fsdp.buffer @last : f64[]
fsdp.func "micro_batch" {
  %k = fsdp.backward : f64[]
  // expected-error @below {{must write a tensor of forward, after the last call}}
  fsdp.write_buffer %k to @last : f64[]
}

// -----

fsdp.func "micro_batch" {
  %k = fsdp.backward : f64[]
  // expected-error @below {{must stand in forward}}
  fsdp.tally "loss" sum %k count %k
}

// -----

// expected-error @below {{has arguments, so it cannot be split}}
fsdp.func "micro_batch" (%x: f32[4]) {
  %k = fsdp.backward : f64[]
}
