// Three optimizers that no single kernel can be: one takes a norm, one a whole matrix, and one the maximum of each block.
fsdp.format version 4
fsdp.parameter @n0 : f32[64, 64] in "a" group 0
fsdp.parameter @n1 : f32[64, 64] in "a" group 0
fsdp.parameter @m0 : f32[64, 64] in "b" group 0
fsdp.parameter @m1 : f32[64, 64] in "b" group 0
fsdp.parameter @m2 : f32[64, 64] in "b" group 0
fsdp.parameter @q : f32[64, 64] in "c" group 0 aligned 256
fsdp.optimizer "mine" [{lr = 0.1}]
fsdp.state "norm" of @n0 : f32[]
fsdp.state "norm" of @n1 : f32[]
fsdp.state "scales" of @q : f32[16, 1]

fsdp.rule for [[@n0], [@n1]] {
  %w = fsdp.get weights : f32[64, 64]
  %g = fsdp.get gradient : f32[64, 64]
  %squares = compute.call "aten.mul.Tensor"(%g, %g) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  %sum = compute.call "aten.sum.dim_IntList"(%squares, [0, 1]) : (f32[64, 64]) -> f32[]
  %norm = compute.call "aten.sqrt"(%sum) : (f32[]) -> f32[]
  %step = compute.call "aten.div.Tensor"(%g, %norm) : (f32[64, 64], f32[]) -> f32[64, 64]
  %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  fsdp.set state "norm" to %norm : f32[]
  fsdp.set weights to %new : f32[64, 64]
}

fsdp.rule for [[@m0], [@m1], [@m2]] {
  %w = fsdp.get weights : f32[64, 64]
  %g = fsdp.get gradient : f32[64, 64]
  %lr = fsdp.get setting "lr" : f64
  %rate = fsdp.upload %lr : f32[]
  %square = compute.call "aten.mm"(%g, %g) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  %blend = compute.call "aten.add.Tensor"(%square, %g) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  %cube = compute.call "aten.mm"(%blend, %g) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  %step = compute.call "aten.mul.Tensor"(%cube, %rate) : (f32[64, 64], f32[]) -> f32[64, 64]
  %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  fsdp.set weights to %new : f32[64, 64]
}

fsdp.rule for [[@q]] {
  %w = fsdp.get weights : f32[64, 64]
  %g = fsdp.get gradient : f32[64, 64]
  %blocks = compute.view %g : f32[64, 64] -> f32[16, 256]
  %scales = compute.call "aten.amax"(%blocks, [1], true) : (f32[16, 256]) -> f32[16, 1]
  %scaled = compute.call "aten.div.Tensor"(%blocks, %scales) : (f32[16, 256], f32[16, 1]) -> f32[16, 256]
  %step = compute.view %scaled : f32[16, 256] -> f32[64, 64]
  %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[64, 64], f32[64, 64]) -> f32[64, 64]
  fsdp.set state "scales" to %scales : f32[16, 1]
  fsdp.set weights to %new : f32[64, 64]
}

fsdp.func "micro_batch" {
  %one = compute.call "aten.ones"([], f64) : () -> f64[]
  fsdp.tally "loss" sum %one count %one
  fsdp.backward
  %g = compute.call "aten.ones"([64, 64]) : () -> f32[64, 64]
  fsdp.gradient %g of @n0 : f32[64, 64]
  fsdp.gradient %g of @n1 : f32[64, 64]
  fsdp.gradient %g of @m0 : f32[64, 64]
  fsdp.gradient %g of @m1 : f32[64, 64]
  fsdp.gradient %g of @m2 : f32[64, 64]
  fsdp.gradient %g of @q : f32[64, 64]
}

fsdp.func "update" {
  %totals = fsdp.totals : f64[2]
  %count = compute.view %totals offset 1 : f64[2] -> f64[]
  %squares = fsdp.optimizer_step count %count
  fsdp.report %squares as "grad_norm"
}
