// RUN: fsdp-opt %s -split-input-file --fsdp-fuse-updates | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: fsdp-opt %s -split-input-file --fsdp-select-target=target=cuda --fsdp-fuse-updates | FileCheck %s --check-prefixes=CHECK,CUDA

// Rules that differ only in their shapes share a kernel. The host's work stays.
// CHECK-LABEL: fsdp.rule for {{\[\[}}@matrix]]
// CHECK-NEXT:    %[[LR:.*]] = fsdp.get setting "lr"
// CHECK-NEXT:    %[[HAS:.*]] = fsdp.get presence "last"
// CHECK-NEXT:    fsdp.only_if %[[HAS]]
// CHECK-NEXT:    fsdp.set state "rate" to %[[LR]]
// CHECK-NEXT:    fsdp.map "[[KERNEL:update_[0-9a-f]+]]"(%[[LR]]) reads ["gradient", "weights"] writes ["state/last", "weights"]
// CHECK-NEXT:  }
// CHECK:       fsdp.rule for {{\[\[}}@vector]]
// CHECK:         fsdp.map "[[KERNEL]]"

// What is the same for all elements comes before the loop.
// CHECK:       func.func @[[KERNEL]](%[[SCALE:.*]]: f64, %[[NUMBER:.*]]: f64, %[[G:.*]]: memref<?xf32>, %[[W:.*]]: memref<?xf32>, %[[LAST:.*]]: memref<?xbf16>) -> f32
// CHECK:         arith.truncf %[[SCALE]]
// CHECK:         arith.truncf %[[NUMBER]]
// CHECK:         arith.constant 2.5
// CHECK:         %[[ROOT:.*]] = math.sqrt
// CUDA:          arith.divf {{.*}}, %[[ROOT]]
// CHECK:         linalg.generic {{.*}} ins(%[[G]], %[[W]] : {{.*}}) outs(%[[LAST]], %[[W]], %{{.*}} : {{.*}}, memref<f32>)
// CPU:             arith.divf {{.*}}, %[[ROOT]]
// CUDA-NOT:        arith.divf
// CHECK:           linalg.yield
// CHECK-NOT:   func.func
fsdp.parameter @matrix : f32[4, 6] group 0
fsdp.parameter @vector : f32[5] group 0
fsdp.buffer @factor : f32[] constant = "0x00002040"
fsdp.optimizer "mine" [{lr = 0.1}]
fsdp.state "last" of @matrix : bf16[24]
fsdp.state "rate" of @matrix : f64[] in host
fsdp.state "last" of @vector : bf16[5]

fsdp.rule for [[@matrix]] {
  %w = fsdp.get weights : f32[4, 6]
  %g = fsdp.get gradient : f32[4, 6]
  %lr = fsdp.get setting "lr" : f64
  %has = fsdp.get presence "last" : i1
  fsdp.only_if %has
  %rate = fsdp.upload %lr : f32[]
  %factor = fsdp.read_buffer @factor : f32[]
  %product = compute.call "aten.mul.Tensor"(%rate, %factor) : (f32[], f32[]) -> f32[]
  %root = compute.call "aten.sqrt"(%product) : (f32[]) -> f32[]
  %roots = compute.view %root : f32[] -> f32[4, 6] strides [0, 0]
  %step = compute.call "aten.div.Tensor"(%g, %roots) : (f32[4, 6], f32[4, 6] strides [0, 0]) -> f32[4, 6]
  %unused = compute.call "aten.sum"(%g) : (f32[4, 6]) -> f32[]
  %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[4, 6], f32[4, 6]) -> f32[4, 6]
  %flat = compute.view %step : f32[4, 6] -> f32[24]
  %last = compute.call "aten._to_copy"(%flat, bf16) : (f32[24]) -> bf16[24]
  fsdp.set state "last" to %last : bf16[24]
  fsdp.set state "rate" to %lr : f64
  fsdp.set weights to %new : f32[4, 6]
}

fsdp.rule for [[@vector]] {
  %w = fsdp.get weights : f32[5]
  %g = fsdp.get gradient : f32[5]
  %lr = fsdp.get setting "lr" : f64
  %rate = fsdp.upload %lr : f32[]
  %factor = fsdp.read_buffer @factor : f32[]
  %product = compute.call "aten.mul.Tensor"(%rate, %factor) : (f32[], f32[]) -> f32[]
  %root = compute.call "aten.sqrt"(%product) : (f32[]) -> f32[]
  %step = compute.call "aten.div.Tensor"(%g, %root) : (f32[5], f32[]) -> f32[5]
  %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[5], f32[5]) -> f32[5]
  %last = compute.call "aten._to_copy"(%step, bf16) : (f32[5]) -> bf16[5]
  fsdp.set state "last" to %last : bf16[5]
  fsdp.set weights to %new : f32[5]
}

// -----

// A fill reads nothing, and state that is only set is not read.
// CHECK-LABEL: fsdp.rule for {{\[\[}}@cleared]]
// CHECK-NEXT:    fsdp.map "{{.*}}"() reads ["gradient"] writes ["state/codes"]
// CHECK:       func.func {{.*}}memref<?xf64>, %{{.*}}: memref<?xi8>) -> f64
fsdp.parameter @cleared : f64[3] group 0
fsdp.optimizer "mine" [{lr = 0.1}]
fsdp.state "codes" of @cleared : ui8[3]

fsdp.rule for [[@cleared]] {
  %old = fsdp.get state "codes" : ui8[3]
  %new = compute.call "aten.full_like"(%old, 200) : (ui8[3]) -> ui8[3]
  fsdp.set state "codes" to %new : ui8[3]
}

// -----

// CHECK-LABEL: fsdp.parameter @transposed
// CHECK-NOT:   fsdp.map
// CHECK-NOT:   fsdp.kernels
fsdp.parameter @transposed : f32[4, 4] group 0
fsdp.parameter @first_row : f32[4, 4] group 0
fsdp.parameter @small_state : f32[4, 4] group 0
fsdp.parameter @unknown_call : f32[4, 4] group 0
fsdp.parameter @table : f32[2] group 0
fsdp.parameter @incomplete : bf16[4] group 0
fsdp.parameter @pair0 : f32[4] group 0
fsdp.parameter @pair1 : f32[4] group 0
fsdp.buffer @factors : f32[2] constant = "0x0000204000002041"
fsdp.optimizer "mine" [{lr = 0.1}]
fsdp.state "scale" of @small_state : f32[]

fsdp.rule for [[@transposed]] {
  %g = fsdp.get gradient : f32[4, 4]
  %t = compute.view %g : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %new = compute.call "aten.add.Tensor"(%g, %t) : (f32[4, 4], f32[4, 4] strides [1, 4]) -> f32[4, 4]
  fsdp.set weights to %new : f32[4, 4]
}

fsdp.rule for [[@first_row]] {
  %g = fsdp.get gradient : f32[4, 4]
  %row = compute.view %g : f32[4, 4] -> f32[4]
  %new = compute.call "aten.add.Tensor"(%g, %row) : (f32[4, 4], f32[4]) -> f32[4, 4]
  fsdp.set weights to %new : f32[4, 4]
}

fsdp.rule for [[@small_state]] {
  %g = fsdp.get gradient : f32[4, 4]
  %scale = fsdp.get state "scale" : f32[]
  %new = compute.call "aten.mul.Tensor"(%g, %scale) : (f32[4, 4], f32[]) -> f32[4, 4]
  fsdp.set weights to %new : f32[4, 4]
}

fsdp.rule for [[@unknown_call]] {
  %g = fsdp.get gradient : f32[4, 4]
  %new = compute.call "aten.mm"(%g, %g) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.set weights to %new : f32[4, 4]
}

fsdp.rule for [[@table]] {
  %g = fsdp.get gradient : f32[2]
  %factors = fsdp.read_buffer @factors : f32[2]
  %new = compute.call "aten.mul.Tensor"(%g, %factors) : (f32[2], f32[2]) -> f32[2]
  fsdp.set weights to %new : f32[2]
}

// Its weights are not yet set in the dtype that they are stored in.
fsdp.rule for [[@incomplete]] {
  %g = fsdp.get gradient : f32[4]
  fsdp.set weights to %g : f32[4]
}

fsdp.rule for [[@pair0, @pair1]] {
  %g = fsdp.get gradient of 1 : f32[4]
  fsdp.set weights to %g : f32[4]
}
