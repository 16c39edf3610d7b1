// RUN: fsdp-opt %s --fsdp-layout-segments --fsdp-pad-segments=world-size=2 --fsdp-insert-reduce-scatter -o %t
// RUN: FileCheck %s < %t
// RUN: fsdp-opt %t --fsdp-insert-reduce-scatter | diff - %t

fsdp.parameter @direct : f32[2, 3] in "a" group 0
fsdp.parameter @reshaped : f32[6] in "a" group 0
fsdp.parameter @transposed : f32[2, 3] in "b" group 0
fsdp.parameter @twin0 : f32[2] in "c" group 0
fsdp.parameter @twin1 : f32[2] in "c" group 0
fsdp.parameter @unused : f32[2] in "d" group 0

// CHECK-LABEL: fsdp.func "micro_batch"
fsdp.func "micro_batch" {
  %n = compute.call "count"() : () -> f64[]
  fsdp.tally "loss" sum %n count %n

  // The calls write straight into the buffer, which is reduced right after the last of them.
  // CHECK:      %[[A:.*]] = fsdp.gradient_buffer @a
  // CHECK-NEXT: %[[DIRECT:.*]] = fsdp.parameter_view @direct in %[[A]]
  // CHECK-NEXT: compute.call "pair"() into(_, %[[DIRECT]])
  // CHECK-NEXT: fsdp.gradient %[[DIRECT]] of @direct
  // CHECK-NEXT: %[[RESHAPED:.*]] = fsdp.parameter_view @reshaped in %[[A]]
  // CHECK-NEXT: %[[ROW:.*]] = compute.view %[[RESHAPED]] : f32[6] -> f32[1, 6]
  // CHECK-NEXT: compute.call "row"() into(%[[ROW]])
  // CHECK-NEXT: fsdp.gradient %[[RESHAPED]] of @reshaped
  // CHECK-NEXT: %[[SHARD:.*]] = fsdp.read gradient @a
  // CHECK-NEXT: %[[PENDING:.*]] = fsdp.reduce_scatter %[[A]] to %[[SHARD]] over [shard] adding [middle, last] :
  // CHECK-NEXT: fsdp.wait %[[PENDING]]
  %pair:2 = compute.call "pair"() : () -> f32[4], f32[2, 3]
  %row = compute.call "row"() : () -> f32[1, 6]

  // Another layout needs a copy.
  // CHECK-NEXT: compute.call "columns"() :
  // CHECK:      compute.call "aten.clone"({{.*}}) into({{.*}}) : (f32[2, 3] strides [1, 2]) -> f32[2, 3]
  // CHECK:      fsdp.read gradient @b
  // CHECK-NEXT: fsdp.reduce_scatter
  %columns = compute.call "columns"() : () -> f32[3, 2]

  // So does one tensor that is the gradient of two parameters.
  // CHECK:         %[[BOTH:.*]] = compute.call "both"() :
  // CHECK-COUNT-2: compute.call "aten.clone"(%[[BOTH]]) into
  // CHECK:         fsdp.read gradient @c
  // CHECK-NEXT:    fsdp.reduce_scatter
  // CHECK-NOT:     @d
  %both = compute.call "both"() : () -> f32[2]

  %flat = compute.view %row : f32[1, 6] -> f32[6]
  %t = compute.view %columns : f32[3, 2] -> f32[2, 3] strides [1, 2]
  fsdp.gradient %pair#1 of @direct : f32[2, 3]
  fsdp.gradient %flat of @reshaped : f32[6]
  fsdp.gradient %t of @transposed : f32[2, 3] strides [1, 2]
  fsdp.gradient %both of @twin0 : f32[2]
  fsdp.gradient %both of @twin1 : f32[2]
}

// CHECK-LABEL: fsdp.func "update"
// CHECK-NEXT: %[[LOCAL:.*]] = fsdp.totals local
// CHECK-NEXT: %[[P:.*]] = fsdp.all_reduce %[[LOCAL]] over [replica, shard]
// CHECK-NEXT: %[[TOTALS:.*]] = fsdp.wait %[[P]]
// CHECK-NEXT: %[[COUNT:.*]] = compute.view %[[TOTALS]]
// CHECK-NEXT: %[[OWN:.*]] = fsdp.optimizer_step of [@a, @b, @c] count %[[COUNT]]
// CHECK-NEXT: %[[Q:.*]] = fsdp.all_reduce %[[OWN]] over [shard]
// CHECK-NEXT: %[[SQUARES:.*]] = fsdp.wait %[[Q]]
// CHECK-NEXT: fsdp.report %[[SQUARES]]
fsdp.func "update" {
  %totals = fsdp.totals : f64[2]
  %count = compute.view %totals offset 1 : f64[2] -> f64[]
  %squares = fsdp.optimizer_step count %count
  fsdp.report %squares as "squares"
}

// CHECK-LABEL: fsdp.func "count"
// CHECK-NOT:  fsdp.all_reduce
// CHECK-LABEL: fsdp.func "sum_counts"
// CHECK-NEXT: %[[STORED:.*]] = fsdp.read_counts : f64[3]
// CHECK-NEXT: %[[OWN:.*]] = compute.call "aten.clone"(%[[STORED]])
// CHECK-NEXT: %[[P:.*]] = fsdp.all_reduce %[[OWN]]
// CHECK-NEXT: %[[COUNTS:.*]] = fsdp.wait %[[P]]
// CHECK-NEXT: fsdp.write_counts %[[COUNTS]]
fsdp.func "count" {
  %counts = compute.call "count"() : () -> f64[3]
  fsdp.write_counts %counts : f64[3]
}
