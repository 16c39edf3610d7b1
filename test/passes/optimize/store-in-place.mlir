// RUN: fsdp-opt %s --fsdp-fuse-kernels --fsdp-store-in-place | FileCheck %s --implicit-check-not=fsdp.store

// CHECK-LABEL: fsdp.func "unread"
// CHECK-NEXT:    "aten.mm"(%arg0, %arg0) into(%arg1)
// CHECK-NEXT:  }
fsdp.func "unread" (%a: f32[4, 4], %b: f32[4, 4]) {
  %x = compute.call "aten.mm"(%a, %a) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.store %x to %b : f32[4, 4]
}

// A matmul cannot overwrite its factor.
// CHECK-LABEL: fsdp.func "read_by_the_call"
// CHECK-NEXT:    %[[X:.*]] = compute.call "aten.mm"(%arg0, %arg0) :
// CHECK-NEXT:    "aten.clone"(%[[X]]) into(%arg0)
fsdp.func "read_by_the_call" (%a: f32[4, 4]) {
  %x = compute.call "aten.mm"(%a, %a) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.store %x to %a : f32[4, 4]
}

// CHECK-LABEL: fsdp.func "read_later"
// CHECK-NEXT:    %[[X:.*]] = compute.call "aten.mm"(%arg0, %arg0) :
// CHECK-NEXT:    "aten.mm"(%arg1, %arg1) into(%arg2)
// CHECK-NEXT:    "aten.clone"(%[[X]]) into(%arg1)
fsdp.func "read_later" (%a: f32[4, 4], %b: f32[4, 4], %c: f32[4, 4]) {
  %x = compute.call "aten.mm"(%a, %a) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %y = compute.call "aten.mm"(%b, %b) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.store %x to %b : f32[4, 4]
  fsdp.store %y to %c : f32[4, 4]
}

// CHECK-LABEL: fsdp.func "elementwise"
// CHECK:         "fsdpc.kernel"({{.*}}) into(%arg0)
// CHECK-NOT:     "aten.clone"
fsdp.func "elementwise" (%a: f32[4, 4], %b: f32[4, 4]) {
  %x = compute.call "aten.mul.Tensor"(%a, %b) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %y = compute.call "aten.add.Tensor"(%a, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.store %y to %a : f32[4, 4]
}

// This kernel would read elements that it has already written.
// CHECK-LABEL: fsdp.func "transposed"
// CHECK:         %[[Y:.*]] = compute.call "fsdpc.kernel"
// CHECK-NEXT:    "aten.clone"(%[[Y]]) into(%arg0)
fsdp.func "transposed" (%a: f32[4, 4], %b: f32[4, 4]) {
  %t = compute.view %a : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %x = compute.call "aten.mul.Tensor"(%b, %t) : (f32[4, 4], f32[4, 4] strides [1, 4]) -> f32[4, 4]
  %y = compute.call "aten.add.Tensor"(%a, %x) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.store %y to %a : f32[4, 4]
}
