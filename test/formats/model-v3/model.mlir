module {
  fsdp.format version 3
  compute.dim s0 from 1 to 2
  fsdp.input "x" : f32[s0, 7]
  fsdp.input "y" : f32[s0, 1]
  fsdp.parameter @"0.weight" : f32[5, 7] in "0" group 0
  fsdp.parameter @"0.bias" : f32[5] in "0" group 1
  fsdp.parameter @"1.weight" : f32[5] in "1" group 1
  fsdp.parameter @"2.weight" : f32[1, 5] in "2" group 0
  fsdp.parameter @"2.bias" : f32[1] in "2" group 1
  fsdp.optimizer adamw [{lr = 0.001, weight_decay = 0.1, beta1 = 0.9, beta2 = 0.95, eps = 1.0e-05}, {lr = 0.002, weight_decay = 0.0, beta1 = 0.9, beta2 = 0.95, eps = 1.0e-05}]
  fsdp.func "micro_batch" bf16_params {
    %0 = fsdp.read_parameter @"0.weight" : bf16[5, 7]
    %1 = fsdp.read_parameter @"0.bias" : bf16[5]
    %2 = fsdp.read_parameter @"1.weight" : bf16[5]
    %3 = fsdp.read_parameter @"2.weight" : bf16[1, 5]
    %4 = fsdp.read_parameter @"2.bias" : bf16[1]
    %5 = fsdp.read_batch "x" : f32[s0, 7]
    %6 = compute.call "aten._to_copy"(%5, bf16) : (f32[s0, 7]) -> bf16[s0, 7] loc(#loc0)
    %7 = fsdp.read_batch "y" : f32[s0, 1]
    %8 = compute.view %0 : bf16[5, 7] -> bf16[7, 5] strides [1, 7] loc(#loc1)
    %9 = compute.call "aten.addmm"(%1, %6, %8) : (bf16[5], bf16[s0, 7], bf16[7, 5] strides [1, 7]) -> bf16[s0, 5] loc(#loc1)
    %10 = compute.call "aten._to_copy"(%9, f32) : (bf16[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %11 = compute.call "aten.pow.Tensor_Scalar"(%10, 2) : (f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %12 = compute.call "aten.mean.dim"(%11, [1], true) : (f32[s0, 5]) -> f32[s0, 1] loc(#loc2)
    %13 = compute.call "aten.add.Scalar"(%12, 1.1920928955078125e-07) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %14 = compute.call "aten.rsqrt"(%13) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %15 = compute.call "aten.mul.Tensor"(%10, %14) : (f32[s0, 5], f32[s0, 1]) -> f32[s0, 5] loc(#loc2)
    %16 = compute.call "aten.mul.Tensor"(%15, %2) : (f32[s0, 5], bf16[5]) -> f32[s0, 5] loc(#loc2)
    %17 = compute.call "aten._to_copy"(%16, bf16) : (f32[s0, 5]) -> bf16[s0, 5] loc(#loc2)
    %18 = compute.view %3 : bf16[1, 5] -> bf16[5, 1] loc(#loc3)
    %19 = compute.call "aten.addmm"(%4, %17, %18) : (bf16[1], bf16[s0, 5], bf16[5, 1]) -> bf16[s0, 1] loc(#loc3)
    %20 = compute.call "aten._to_copy"(%19, f32) : (bf16[s0, 1]) -> f32[s0, 1] loc(#loc0)
    %21 = compute.call "aten.mse_loss"(%20, %7) : (f32[s0, 1], f32[s0, 1]) -> f32[] loc(#loc0)
    %22 = compute.call "aten._to_copy"(%21, f64) : (f32[]) -> f64[] loc(#loc4)
    %23 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc4)
    %24 = compute.call "aten.mul.Tensor"(%22, %23) : (f64[], f64[]) -> f64[] loc(#loc4)
    %25 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc4)
    fsdp.tally "loss" sum %24 count %25
    fsdp.backward
    %26 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc4)
    %27 = compute.call "aten._to_copy"(%26, f32) : (f64[]) -> f32[] loc(#loc4)
    %28 = compute.call "aten.mse_loss_backward"(%27, %20, %7, 1) : (f32[], f32[s0, 1], f32[s0, 1]) -> f32[s0, 1] loc(#loc0)
    %29 = compute.call "aten._to_copy"(%28, bf16) : (f32[s0, 1]) -> bf16[s0, 1] loc(#loc0)
    %30 = compute.call "aten.mm"(%29, %3) : (bf16[s0, 1], bf16[1, 5]) -> bf16[s0, 5] loc(#loc3)
    %31 = compute.view %29 : bf16[s0, 1] -> bf16[1, s0] loc(#loc3)
    %32 = compute.call "aten.mm"(%31, %17) : (bf16[1, s0], bf16[s0, 5]) -> bf16[1, 5] loc(#loc3)
    %33 = compute.call "aten.sum.dim_IntList"(%29, [0], true) : (bf16[s0, 1]) -> bf16[1, 1] loc(#loc3)
    %34 = compute.view %33 : bf16[1, 1] -> bf16[1] loc(#loc4)
    %35 = compute.call "aten._to_copy"(%34, f32) : (bf16[1]) -> f32[1] loc(#loc4)
    %36 = compute.call "aten._to_copy"(%32, f32) : (bf16[1, 5]) -> f32[1, 5] loc(#loc4)
    %37 = compute.call "aten._to_copy"(%30, f32) : (bf16[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %38 = compute.call "aten.mul.Tensor"(%37, %15) : (f32[s0, 5], f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %39 = compute.call "aten.mul.Tensor"(%37, %2) : (f32[s0, 5], bf16[5]) -> f32[s0, 5] loc(#loc2)
    %40 = compute.call "aten.sum.dim_IntList"(%38, [0], true) : (f32[s0, 5]) -> f32[1, 5] loc(#loc2)
    %41 = compute.view %40 : f32[1, 5] -> f32[5] loc(#loc2)
    %42 = compute.call "aten._to_copy"(%41, bf16) : (f32[5]) -> bf16[5] loc(#loc2)
    %43 = compute.call "aten._to_copy"(%42, f32) : (bf16[5]) -> f32[5] loc(#loc4)
    %44 = compute.call "aten.mul.Tensor"(%39, %10) : (f32[s0, 5], f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %45 = compute.call "aten.mul.Tensor"(%39, %14) : (f32[s0, 5], f32[s0, 1]) -> f32[s0, 5] loc(#loc2)
    %46 = compute.call "aten.sum.dim_IntList"(%44, [1], true) : (f32[s0, 5]) -> f32[s0, 1] loc(#loc2)
    %47 = compute.call "aten.pow.Tensor_Scalar"(%14, 3) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %48 = compute.call "aten.mul.Scalar"(%46, -0.5) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %49 = compute.call "aten.mul.Tensor"(%48, %47) : (f32[s0, 1], f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %50 = compute.call "aten.div.Scalar"(%49, 5) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %51 = compute.call "aten.pow.Tensor_Scalar"(%10, 1.0) : (f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %52 = compute.call "aten.mul.Scalar"(%51, 2.0) : (f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %53 = compute.view %50 : f32[s0, 1] -> f32[s0, 5] strides [1, 0] loc(#loc2)
    %54 = compute.call "aten.mul.Tensor"(%53, %52) : (f32[s0, 5] strides [1, 0], f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %55 = compute.call "aten.add.Tensor"(%45, %54) : (f32[s0, 5], f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %56 = compute.call "aten._to_copy"(%55, bf16) : (f32[s0, 5]) -> bf16[s0, 5] loc(#loc2)
    %57 = compute.view %56 : bf16[s0, 5] -> bf16[5, s0] strides [1, 5] loc(#loc1)
    %58 = compute.call "aten.mm"(%57, %6) : (bf16[5, s0] strides [1, 5], bf16[s0, 7]) -> bf16[5, 7] loc(#loc1)
    %59 = compute.call "aten.sum.dim_IntList"(%56, [0], true) : (bf16[s0, 5]) -> bf16[1, 5] loc(#loc1)
    %60 = compute.view %59 : bf16[1, 5] -> bf16[5] loc(#loc4)
    %61 = compute.call "aten._to_copy"(%60, f32) : (bf16[5]) -> f32[5] loc(#loc4)
    %62 = compute.call "aten._to_copy"(%58, f32) : (bf16[5, 7]) -> f32[5, 7] loc(#loc4)
    fsdp.gradient %35 of @"2.bias" : f32[1]
    fsdp.gradient %36 of @"2.weight" : f32[1, 5]
    fsdp.gradient %43 of @"1.weight" : f32[5]
    fsdp.gradient %61 of @"0.bias" : f32[5]
    fsdp.gradient %62 of @"0.weight" : f32[5, 7]
  }
  fsdp.func "update" bf16_params {
    %0 = fsdp.totals : f64[2]
    %1 = compute.view %0 : f64[2] -> f64[] loc(#loc4)
    %2 = compute.view %0 offset 1 : f64[2] -> f64[] loc(#loc4)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc4)
    fsdp.report %3 as "loss"
    fsdp.report %2 as "count"
    %squares = fsdp.optimizer_step count %2
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
  }
  fsdp.func "micro_batch" bf16_params evaluation {
    %0 = fsdp.read_parameter @"0.weight" : bf16[5, 7]
    %1 = fsdp.read_parameter @"0.bias" : bf16[5]
    %2 = fsdp.read_parameter @"1.weight" : bf16[5]
    %3 = fsdp.read_parameter @"2.weight" : bf16[1, 5]
    %4 = fsdp.read_parameter @"2.bias" : bf16[1]
    %5 = fsdp.read_batch "x" : f32[s0, 7]
    %6 = compute.call "aten._to_copy"(%5, bf16) : (f32[s0, 7]) -> bf16[s0, 7] loc(#loc0)
    %7 = fsdp.read_batch "y" : f32[s0, 1]
    %8 = compute.view %0 : bf16[5, 7] -> bf16[7, 5] strides [1, 7] loc(#loc1)
    %9 = compute.call "aten.addmm"(%1, %6, %8) : (bf16[5], bf16[s0, 7], bf16[7, 5] strides [1, 7]) -> bf16[s0, 5] loc(#loc1)
    %10 = compute.call "aten._to_copy"(%9, f32) : (bf16[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %11 = compute.call "aten.pow.Tensor_Scalar"(%10, 2) : (f32[s0, 5]) -> f32[s0, 5] loc(#loc2)
    %12 = compute.call "aten.mean.dim"(%11, [1], true) : (f32[s0, 5]) -> f32[s0, 1] loc(#loc2)
    %13 = compute.call "aten.add.Scalar"(%12, 1.1920928955078125e-07) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %14 = compute.call "aten.rsqrt"(%13) : (f32[s0, 1]) -> f32[s0, 1] loc(#loc2)
    %15 = compute.call "aten.mul.Tensor"(%10, %14) : (f32[s0, 5], f32[s0, 1]) -> f32[s0, 5] loc(#loc2)
    %16 = compute.call "aten.mul.Tensor"(%15, %2) : (f32[s0, 5], bf16[5]) -> f32[s0, 5] loc(#loc2)
    %17 = compute.call "aten._to_copy"(%16, bf16) : (f32[s0, 5]) -> bf16[s0, 5] loc(#loc2)
    %18 = compute.view %3 : bf16[1, 5] -> bf16[5, 1] loc(#loc3)
    %19 = compute.call "aten.addmm"(%4, %17, %18) : (bf16[1], bf16[s0, 5], bf16[5, 1]) -> bf16[s0, 1] loc(#loc3)
    %20 = compute.call "aten._to_copy"(%19, f32) : (bf16[s0, 1]) -> f32[s0, 1] loc(#loc0)
    %21 = compute.call "aten.mse_loss"(%20, %7) : (f32[s0, 1], f32[s0, 1]) -> f32[] loc(#loc0)
    %22 = compute.call "aten._to_copy"(%21, f64) : (f32[]) -> f64[] loc(#loc4)
    %23 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc4)
    %24 = compute.call "aten.mul.Tensor"(%22, %23) : (f64[], f64[]) -> f64[] loc(#loc4)
    %25 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc4)
    fsdp.tally "loss" sum %24 count %25
  }
  fsdp.func "update" bf16_params evaluation {
    %0 = fsdp.totals : f64[2]
    %1 = compute.view %0 : f64[2] -> f64[] loc(#loc4)
    %2 = compute.view %0 offset 1 : f64[2] -> f64[] loc(#loc4)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc4)
    fsdp.report %3 as "loss"
    fsdp.report %2 as "count"
  }
  fsdp.func "gather_weights" {
    %0 = fsdp.read_parameter @"0.weight" : f32[5, 7]
    fsdp.emit %0 as @"0.weight" : f32[5, 7]
    %1 = fsdp.read_parameter @"0.bias" : f32[5]
    fsdp.emit %1 as @"0.bias" : f32[5]
    %2 = fsdp.read_parameter @"1.weight" : f32[5]
    fsdp.emit %2 as @"1.weight" : f32[5]
    %3 = fsdp.read_parameter @"2.weight" : f32[1, 5]
    fsdp.emit %3 as @"2.weight" : f32[1, 5]
    %4 = fsdp.read_parameter @"2.bias" : f32[1]
    fsdp.emit %4 as @"2.bias" : f32[1]
  }
}
#loc0 = loc("test_formats.py":105:0)
#loc1 = loc("0"("test_formats.py":105:0))
#loc2 = loc("1"("test_formats.py":105:0))
#loc3 = loc("2"("test_formats.py":105:0))
#loc4 = loc(unknown)
