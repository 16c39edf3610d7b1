// RUN: fsdp-opt %s --fsdp-declare-mesh="world-size=2 mesh=expert=2" --fsdp-spread-experts | FileCheck %s
// RUN: fsdp-opt %s --fsdp-declare-mesh="world-size=2 mesh=expert=2" --fsdp-spread-experts --fsdp-start-shuffles \
// RUN:   | fsdp-opt | FileCheck %s --check-prefix=STARTED
// RUN: sed 's|^  //ALSO||' %s | not fsdp-opt --fsdp-declare-mesh="world-size=2 mesh=expert=2" --fsdp-spread-experts 2>&1 \
// RUN:   | FileCheck %s --check-prefix=CHANGED

// A rank may get the rows of both. They stay with their experts for the activation and for backward.
// CHECK:     compute.dim s1 from 0 to 12 computed typically 6
// CHECK:     %[[ENDS:.*]] = compute.call "fsdpc.shuffle"(%{{.*}}, "expert", {{.*}} -> i32[2, 4]
// CHECK:     binds [s1]
// CHECK:     "fsdpc.dispatch"(%{{.*}}, %[[ENDS]], 1, false) {{.*}} -> f32[s1, 4]
// CHECK:     "aten._grouped_mm"{{.*}} : (f32[s1, 4], f32[2, 4, 8], i32[2])
// CHECK:     "aten.relu"{{.*}} -> f32[s1, 8]
// CHECK:     "fsdpc.dispatch"(%{{.*}}, %[[ENDS]], 1, true) {{.*}} -> f32[6, 8]
// CHECK-NOT: fsdpc.
// CHECK:     fsdp.gradient %{{.*}} of @experts : f32[2, 4, 8]

// STARTED: fsdp.shuffle %{{.*}} over "expert" joins 0 idle_zeros
// STARTED: fsdp.dispatch %{{.*}} by %{{.*}} route 1
// STARTED: fsdp.dispatch back

// CHANGED: the gradient of stacked experts is changed here
fsdp.input "rows" : f32[6, 4]
fsdp.input "ends" : i32[4]
fsdp.parameter @experts : f32[4, 4, 8] group 0
fsdp.buffer @out : f32[6, 8]

fsdp.func "micro_batch" {
  %rows = fsdp.read_batch "rows" : f32[6, 4]
  %ends = fsdp.read_batch "ends" : i32[4]
  %experts = fsdp.read_parameter @experts : f32[4, 4, 8]
  %hidden = compute.call "aten._grouped_mm"(%rows, %experts, %ends) : (f32[6, 4], f32[4, 4, 8], i32[4]) -> f32[6, 8]
  %out = compute.call "aten.relu"(%hidden) : (f32[6, 8]) -> f32[6, 8]
  fsdp.write_buffer %out to @out : f32[6, 8]
  fsdp.backward
  %columns = compute.view %rows : f32[6, 4] -> f32[4, 6] strides [1, 4]
  %gradient = compute.call "aten._grouped_mm"(%columns, %out, %ends)
    : (f32[4, 6] strides [1, 4], f32[6, 8], i32[4]) -> f32[4, 4, 8]
  //ALSO %clipped = compute.call "aten.tanh"(%gradient) : (f32[4, 4, 8]) -> f32[4, 4, 8]
  fsdp.gradient %gradient of @experts : f32[4, 4, 8]
}
