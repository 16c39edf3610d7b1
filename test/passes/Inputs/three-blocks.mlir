// sum(x A B C), where each of the three matrices is a block of its own.
fsdp.format version 4
compute.dim s0 from 1 to 8
fsdp.input "x" : f32[s0, 4]
fsdp.parameter @a : f32[4, 4] in "block0" group 0
fsdp.parameter @b : f32[4, 4] in "block1" group 0
fsdp.parameter @c : f32[4, 4] in "block2" group 0
fsdp.optimizer "adamw" [{lr = 0.1}]
fsdp.state "exp_avg" of @a : f32[4, 4]
fsdp.state "exp_avg_sq" of @a : f32[4, 4]
fsdp.state "exp_avg" of @b : f32[4, 4]
fsdp.state "exp_avg_sq" of @b : f32[4, 4]
fsdp.state "exp_avg" of @c : f32[4, 4]
fsdp.state "exp_avg_sq" of @c : f32[4, 4]

// A simplified Adam: it keeps the gradient and its square, and steps against their quotient.
fsdp.rule for [[@a], [@b], [@c]] {
  %w = fsdp.get weights : f32[4, 4]
  %g = fsdp.get gradient : f32[4, 4]
  %m = fsdp.get state "exp_avg" : f32[4, 4]
  %v = fsdp.get state "exp_avg_sq" : f32[4, 4]
  %lr = fsdp.get setting "lr" : f64
  %rate = fsdp.upload %lr : f32[]
  %m2 = compute.call "aten.add.Tensor"(%m, %g) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %square = compute.call "aten.mul.Tensor"(%g, %g) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %v2 = compute.call "aten.add.Tensor"(%v, %square) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %direction = compute.call "aten.div.Tensor"(%m2, %v2) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  %step = compute.call "aten.mul.Tensor"(%direction, %rate) : (f32[4, 4], f32[]) -> f32[4, 4]
  %w2 = compute.call "aten.sub.Tensor"(%w, %step) : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
  fsdp.set state "exp_avg" to %m2 : f32[4, 4]
  fsdp.set state "exp_avg_sq" to %v2 : f32[4, 4]
  fsdp.set weights to %w2 : f32[4, 4]
}

fsdp.func "micro_batch" {
  %a = fsdp.read_parameter @a : f32[4, 4]
  %b = fsdp.read_parameter @b : f32[4, 4]
  %c = fsdp.read_parameter @c : f32[4, 4]
  %x0 = fsdp.read_batch "x" : f32[s0, 4]
  %x1 = compute.call "aten.mm"(%x0, %a) : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %x2 = compute.call "aten.mm"(%x1, %b) : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %x3 = compute.call "aten.mm"(%x2, %c) : (f32[s0, 4], f32[4, 4]) -> f32[s0, 4]
  %sum = compute.call "aten.sum"(%x3, f64) : (f32[s0, 4]) -> f64[]
  %count = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[]
  fsdp.tally "loss" sum %sum count %count
  fsdp.backward
  %d3 = compute.call "aten.ones_like"(%x3) : (f32[s0, 4]) -> f32[s0, 4]
  %x2t = compute.view %x2 : f32[s0, 4] -> f32[4, s0] strides [1, 4]
  %dc = compute.call "aten.mm"(%x2t, %d3) : (f32[4, s0] strides [1, 4], f32[s0, 4]) -> f32[4, 4]
  %ct = compute.view %c : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %d2 = compute.call "aten.mm"(%d3, %ct) : (f32[s0, 4], f32[4, 4] strides [1, 4]) -> f32[s0, 4]
  %x1t = compute.view %x1 : f32[s0, 4] -> f32[4, s0] strides [1, 4]
  %db = compute.call "aten.mm"(%x1t, %d2) : (f32[4, s0] strides [1, 4], f32[s0, 4]) -> f32[4, 4]
  %bt = compute.view %b : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %d1 = compute.call "aten.mm"(%d2, %bt) : (f32[s0, 4], f32[4, 4] strides [1, 4]) -> f32[s0, 4]
  %x0t = compute.view %x0 : f32[s0, 4] -> f32[4, s0] strides [1, 4]
  %da = compute.call "aten.mm"(%x0t, %d1) : (f32[4, s0] strides [1, 4], f32[s0, 4]) -> f32[4, 4]
  %at = compute.view %a : f32[4, 4] -> f32[4, 4] strides [1, 4]
  %d0 = compute.call "aten.mm"(%d1, %at) : (f32[s0, 4], f32[4, 4] strides [1, 4]) -> f32[s0, 4]
  fsdp.gradient %da of @a : f32[4, 4]
  fsdp.gradient %db of @b : f32[4, 4]
  fsdp.gradient %dc of @c : f32[4, 4]
}

fsdp.func "update" {
  %totals = fsdp.totals : f64[2]
  %count = compute.view %totals offset 1 : f64[2] -> f64[]
  %squares = fsdp.optimizer_step count %count
  fsdp.report %squares as "grad_norm"
}

fsdp.func "gather_weights" {
  %a = fsdp.read_parameter @a : f32[4, 4]
  fsdp.emit %a as @a : f32[4, 4]
  %b = fsdp.read_parameter @b : f32[4, 4]
  fsdp.emit %b as @b : f32[4, 4]
  %c = fsdp.read_parameter @c : f32[4, 4]
  fsdp.emit %c as @c : f32[4, 4]
}
