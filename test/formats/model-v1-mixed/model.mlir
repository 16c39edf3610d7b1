module {
  fsdp.format version 1
  compute.dim s0 from 1 to 3
  fsdp.input "ids" : i64[s0, 5] indexes 11 from tokens
  fsdp.input "labels" : i64[s0, 5] indexes 11 ignoring -100
  fsdp.parameter @"gain" : bf16[] group 1
  fsdp.parameter @"embed.weight" : f32[11, 4] also ["head.weight"] exact group 1
  fsdp.parameter @"blocks.0.weight" : f32[4, 4] in "blocks.0" group 0
  fsdp.parameter @"blocks.0.bias" : f32[4] in "blocks.0" frozen starts_frozen
  fsdp.parameter @"blocks.1.weight" : f32[4, 4] in "blocks.1" group 0
  fsdp.parameter @"blocks.1.bias" : f32[4] in "blocks.1" group 2
  fsdp.parameter @"teacher/embed.weight" : f32[11, 4] also ["teacher/head.weight"] of "teacher" exact frozen starts_frozen
  fsdp.parameter @"teacher/blocks.0.weight" : f32[4, 4] of "teacher" in "teacher/blocks.0" frozen starts_frozen
  fsdp.parameter @"teacher/blocks.0.bias" : f32[4] of "teacher" in "teacher/blocks.0" frozen starts_frozen
  fsdp.parameter @"teacher/blocks.1.weight" : f32[4, 4] of "teacher" in "teacher/blocks.1" frozen starts_frozen
  fsdp.parameter @"teacher/blocks.1.bias" : f32[4] of "teacher" in "teacher/blocks.1" frozen starts_frozen
  fsdp.buffer @"calls" : i64[]
  fsdp.buffer @"positions" : f32[5, 4] = "0x000080BF790D65BFF21A4ABF6C282FBFE53514BFBC86F2BEAFA1BCBEA2BC86BE28AF21BE349457BD3494573D28AF213EA2BC863EAFA1BC3EBC86F23EE535143F6C282F3FF21A4A3F790D653F0000803F"
  fsdp.buffer @"teacher/calls" : i64[] of "teacher"
  fsdp.buffer @"teacher/positions" : f32[5, 4] of "teacher" = "0x000080BF790D65BFF21A4ABF6C282FBFE53514BFBC86F2BEAFA1BCBEA2BC86BE28AF21BE349457BD3494573D28AF213EA2BC863EAFA1BC3EBC86F23EE535143F6C282F3FF21A4A3F790D653F0000803F"
  fsdp.buffer @"constant0" : f32[4] constant = "0x0000803F000000400000404000008040"
  fsdp.optimizer muon [{lr = 0.01, weight_decay = 0.1, ns_a = 3.4445, ns_b = -4.775, ns_c = 2.0315, momentum = 0.95, eps = 1.0e-07, nesterov = true, ns_steps = 5, adjust_lr_fn = "original"}]
  fsdp.optimizer sgd [{lr = 0.01, weight_decay = 0.0, momentum = 0.9, dampening = 0.0, nesterov = false}]
  fsdp.optimizer adam [{lr = 0.01, weight_decay = 0.0, beta1 = 0.9, beta2 = 0.999, eps = 0.0001}]
  fsdp.guard max_grad_norm 2.0 skip_nonfinite
  fsdp.func "micro_batch" {
    %0 = fsdp.read_parameter @"gain" : bf16[]
    %1 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %2 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %3 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %4 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %5 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %6 = fsdp.read_parameter @"teacher/embed.weight" : f32[11, 4]
    %7 = fsdp.read_buffer @"calls" : i64[]
    %8 = fsdp.read_buffer @"positions" : f32[5, 4]
    %9 = fsdp.read_batch "ids" : i64[s0, 5]
    %10 = fsdp.read_batch "labels" : i64[s0, 5]
    %11 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc0)
    %12 = compute.call "aten.mul.Tensor"(%11, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %13 = compute.call "aten.embedding"(%6, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc2)
    %14 = compute.call "aten.mul.Tensor"(%13, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %15 = compute.call "aten.sub.Tensor"(%12, %14) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %16 = compute.call "aten.pow.Tensor_Scalar"(%15, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %17 = compute.call "aten.mean"(%16) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %18 = compute.call "aten.add_.Tensor"(%7, 1) : (i64[]) -> i64[] loc(#loc3)
    %19 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc4)
    %20 = fsdp.read_buffer @"constant0" : f32[4]
    %21 = compute.call "aten.clone"(%20) : (f32[4]) -> f32[4] loc(#loc5)
    %22 = compute.call "aten.mul.Tensor"(%8, %21) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc5)
    %23 = compute.call "aten.add.Tensor"(%19, %22) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc5)
    %24 = compute.view %23 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %25 = compute.view %2 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc6)
    %26 = compute.call "aten.addmm"(%3, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc6)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %28 = compute.view %23 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %29, %30, %31 = compute.call "fsdpc.attention"(%27, %28, %28, none, 0.0, true, 0.5) random 900450186894289455 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %32 = compute.call "aten.add.Tensor"(%28, %29) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %33 = compute.view %32 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc8)
    %34 = compute.view %4 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc8)
    %35 = compute.call "aten.addmm"(%5, %33, %34) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc8)
    %36 = compute.view %35 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %37, %38, %39 = compute.call "fsdpc.attention"(%36, %32, %32, none, 0.0, true, 0.5) random 3969543146641149120 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %40 = compute.call "aten.add.Tensor"(%32, %37) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %41 = compute.view %40 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc9)
    %42 = compute.view %1 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc9)
    %43 = compute.call "aten.mm"(%41, %42) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc9)
    %44 = compute.call "aten._log_softmax"(%43, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %45 = compute.view %10 : i64[s0, 5] -> i64[5 * s0] loc(#loc10)
    %46, %47 = compute.call "aten.nll_loss_forward"(%44, %45, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc10)
    %48 = compute.call "aten.ne.Scalar"(%45, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc10)
    %49 = compute.call "aten.sum"(%48) : (i1[5 * s0]) -> i64[] loc(#loc10)
    %50 = compute.call "aten.div.Tensor"(%46, %49) : (f32[], i64[]) -> f32[] loc(#loc10)
    %51 = compute.call "aten.add.Tensor"(%50, %17) : (f32[], f32[]) -> f32[] loc(#loc11)
    %52 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %53 = compute.call "aten._to_copy"(%51, f64) : (f32[]) -> f64[] loc(#loc12)
    %54 = compute.call "aten.mul.Tensor"(%53, %52) : (f64[], f64[]) -> f64[] loc(#loc12)
    %55 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %56 = compute.call "aten._to_copy"(%17, f64) : (f32[]) -> f64[] loc(#loc12)
    %57 = compute.call "aten.mul.Tensor"(%56, %55) : (f64[], f64[]) -> f64[] loc(#loc12)
    fsdp.tally "loss" sum %54 count %52
    fsdp.tally "distance" sum %57 count %55
    fsdp.backward
    %58 = compute.call "aten.ones_like"(%54, none, none, none, false) : (f64[]) -> f64[] loc(#loc12)
    %59 = compute.call "aten.mul.Tensor"(%58, %52) : (f64[], f64[]) -> f64[] loc(#loc12)
    %60 = compute.call "aten._to_copy"(%59, f32) : (f64[]) -> f32[] loc(#loc12)
    %61 = compute.call "aten.div.Tensor"(%60, %49) : (f32[], i64[]) -> f32[] loc(#loc10)
    %62 = compute.call "aten.nll_loss_backward"(%61, %44, %45, none, 2, -100, %47) : (f32[], f32[5 * s0, 11], i64[5 * s0], f32[]) -> f32[5 * s0, 11] loc(#loc10)
    %63 = compute.call "aten._log_softmax_backward_data"(%62, %44, 1, f32) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %64 = compute.view %63 : f32[5 * s0, 11] -> f32[11, 5 * s0] strides [1, 11] loc(#loc9)
    %65 = compute.call "aten.mm"(%64, %41) : (f32[11, 5 * s0] strides [1, 11], f32[5 * s0, 4]) -> f32[11, 4] loc(#loc9)
    %66 = compute.call "aten.mm"(%63, %1) : (f32[5 * s0, 11], f32[11, 4]) -> f32[5 * s0, 4] loc(#loc9)
    %67 = compute.view %66 : f32[5 * s0, 4] -> f32[s0, 5, 4] loc(#loc13)
    %68 = compute.call "aten.select_backward"(%67, [size(s0), 1, 5, 4], 1, 0) : (f32[s0, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc13)
    %69, %70, %71 = compute.call "fsdpc.attention_backward"(%68, %36, %32, %32, %37, %38, %39, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc7)
    %72 = compute.call "aten.add.Tensor"(%68, %70) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %73 = compute.call "aten.add.Tensor"(%72, %71) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %74 = compute.view %69 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc8)
    %75 = compute.call "aten.mm"(%74, %4) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc8)
    %76 = compute.view %69 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc8)
    %77 = compute.call "aten.mm"(%76, %33) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc8)
    %78 = compute.call "aten.sum.dim_IntList"(%74, [0], true) : (f32[5 * s0, 4]) -> f32[1, 4] loc(#loc8)
    %79 = compute.view %78 : f32[1, 4] -> f32[4] loc(#loc14)
    %80 = compute.view %75 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc8)
    %81 = compute.call "aten.add.Tensor"(%73, %80) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc8)
    %82, %83, %84 = compute.call "fsdpc.attention_backward"(%81, %27, %28, %28, %29, %30, %31, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc7)
    %85 = compute.call "aten.add.Tensor"(%81, %83) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %86 = compute.call "aten.add.Tensor"(%85, %84) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %87 = compute.view %82 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %88 = compute.call "aten.mm"(%87, %2) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc6)
    %89 = compute.view %82 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc6)
    %90 = compute.call "aten.mm"(%89, %24) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc6)
    %91 = compute.view %88 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %92 = compute.call "aten.add.Tensor"(%86, %91) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %93 = compute.view %92 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc4)
    %94 = compute.call "aten.embedding_dense_backward"(%93, %9, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc4)
    %95 = compute.call "aten.add.Tensor"(%65, %94) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc4)
    %96 = compute.call "aten.div.Scalar"(%60, size(20 * s0)) : (f32[]) -> f32[] loc(#loc1)
    %97 = compute.call "aten.pow.Tensor_Scalar"(%15, 1.0) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %98 = compute.call "aten.mul.Scalar"(%97, 2.0) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %99 = compute.view %96 : f32[] -> f32[s0, 5, 4] strides [0, 0, 0] loc(#loc1)
    %100 = compute.call "aten.mul.Tensor"(%99, %98) : (f32[s0, 5, 4] strides [0, 0, 0], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %101 = compute.call "aten.mul.Tensor"(%100, %11) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %102 = compute.call "aten.mul.Tensor"(%100, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %103 = compute.call "aten.sum"(%101) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %104 = compute.call "aten._to_copy"(%103, bf16) : (f32[]) -> bf16[] loc(#loc1)
    %105 = compute.call "aten.embedding_dense_backward"(%102, %9, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc0)
    %106 = compute.call "aten.add.Tensor"(%95, %105) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc0)
    %107 = compute.call "aten._to_copy"(%104, f32) : (bf16[]) -> f32[] loc(#loc12)
    %108 = compute.call "aten.clone"(%18, 0) : (i64[]) -> i64[] loc(#loc12)
    fsdp.gradient %79 of @"blocks.1.bias" : f32[4]
    fsdp.gradient %77 of @"blocks.1.weight" : f32[4, 4]
    fsdp.gradient %90 of @"blocks.0.weight" : f32[4, 4]
    fsdp.gradient %107 of @"gain" : f32[]
    fsdp.gradient %106 of @"embed.weight" : f32[11, 4]
    fsdp.write_buffer %108 to @"calls" : i64[]
  }
  fsdp.func "update" {
    %totals = fsdp.totals : f64[4]
    %sum0 = compute.view %totals offset 0 : f64[4] -> f64[]
    %count0 = compute.view %totals offset 1 : f64[4] -> f64[]
    %mean0 = compute.call "aten.div.Tensor"(%sum0, %count0) : (f64[], f64[]) -> f64[]
    fsdp.report %mean0 as "loss"
    %sum1 = compute.view %totals offset 2 : f64[4] -> f64[]
    %count1 = compute.view %totals offset 3 : f64[4] -> f64[]
    %mean1 = compute.call "aten.div.Tensor"(%sum1, %count1) : (f64[], f64[]) -> f64[]
    fsdp.report %mean1 as "metrics/distance"
    fsdp.report %count0 as "count"
    %squares = fsdp.optimizer_step count %count0
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
  }
  fsdp.func "micro_batch" evaluation {
    %0 = fsdp.read_parameter @"gain" : bf16[]
    %1 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %2 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %3 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %4 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %5 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %6 = fsdp.read_parameter @"teacher/embed.weight" : f32[11, 4]
    %7 = fsdp.read_buffer @"calls" : i64[]
    %8 = fsdp.read_buffer @"positions" : f32[5, 4]
    %9 = fsdp.read_batch "ids" : i64[s0, 5]
    %10 = fsdp.read_batch "labels" : i64[s0, 5]
    %11 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc0)
    %12 = compute.call "aten.mul.Tensor"(%11, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %13 = compute.call "aten.embedding"(%6, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc2)
    %14 = compute.call "aten.mul.Tensor"(%13, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %15 = compute.call "aten.sub.Tensor"(%12, %14) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %16 = compute.call "aten.pow.Tensor_Scalar"(%15, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %17 = compute.call "aten.mean"(%16) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %18 = compute.call "aten.add_.Tensor"(%7, 1) : (i64[]) -> i64[] loc(#loc3)
    %19 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc4)
    %20 = fsdp.read_buffer @"constant0" : f32[4]
    %21 = compute.call "aten.clone"(%20) : (f32[4]) -> f32[4] loc(#loc5)
    %22 = compute.call "aten.mul.Tensor"(%8, %21) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc5)
    %23 = compute.call "aten.add.Tensor"(%19, %22) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc5)
    %24 = compute.view %23 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %25 = compute.view %2 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc6)
    %26 = compute.call "aten.addmm"(%3, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc6)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %28 = compute.view %23 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %29, %30, %31 = compute.call "fsdpc.attention"(%27, %28, %28, none, 0.0, true, 0.5) random 900450186894289455 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %32 = compute.call "aten.add.Tensor"(%28, %29) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %33 = compute.view %32 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc8)
    %34 = compute.view %4 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc8)
    %35 = compute.call "aten.addmm"(%5, %33, %34) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc8)
    %36 = compute.view %35 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %37, %38, %39 = compute.call "fsdpc.attention"(%36, %32, %32, none, 0.0, true, 0.5) random 3969543146641149120 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %40 = compute.call "aten.add.Tensor"(%32, %37) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %41 = compute.view %40 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc9)
    %42 = compute.view %1 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc9)
    %43 = compute.call "aten.mm"(%41, %42) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc9)
    %44 = compute.call "aten._log_softmax"(%43, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %45 = compute.view %10 : i64[s0, 5] -> i64[5 * s0] loc(#loc10)
    %46, %47 = compute.call "aten.nll_loss_forward"(%44, %45, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc10)
    %48 = compute.call "aten.ne.Scalar"(%45, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc10)
    %49 = compute.call "aten.sum"(%48) : (i1[5 * s0]) -> i64[] loc(#loc10)
    %50 = compute.call "aten.div.Tensor"(%46, %49) : (f32[], i64[]) -> f32[] loc(#loc10)
    %51 = compute.call "aten.add.Tensor"(%50, %17) : (f32[], f32[]) -> f32[] loc(#loc11)
    %52 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %53 = compute.call "aten._to_copy"(%51, f64) : (f32[]) -> f64[] loc(#loc12)
    %54 = compute.call "aten.mul.Tensor"(%53, %52) : (f64[], f64[]) -> f64[] loc(#loc12)
    %55 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %56 = compute.call "aten._to_copy"(%17, f64) : (f32[]) -> f64[] loc(#loc12)
    %57 = compute.call "aten.mul.Tensor"(%56, %55) : (f64[], f64[]) -> f64[] loc(#loc12)
    fsdp.tally "loss" sum %54 count %52
    fsdp.tally "distance" sum %57 count %55
    %58 = compute.call "aten.clone"(%18, 0) : (i64[]) -> i64[] loc(#loc12)
    fsdp.write_buffer %58 to @"calls" : i64[]
  }
  fsdp.func "update" evaluation {
    %totals = fsdp.totals : f64[4]
    %sum0 = compute.view %totals offset 0 : f64[4] -> f64[]
    %count0 = compute.view %totals offset 1 : f64[4] -> f64[]
    %mean0 = compute.call "aten.div.Tensor"(%sum0, %count0) : (f64[], f64[]) -> f64[]
    fsdp.report %mean0 as "loss"
    %sum1 = compute.view %totals offset 2 : f64[4] -> f64[]
    %count1 = compute.view %totals offset 3 : f64[4] -> f64[]
    %mean1 = compute.call "aten.div.Tensor"(%sum1, %count1) : (f64[], f64[]) -> f64[]
    fsdp.report %mean1 as "metrics/distance"
    fsdp.report %count0 as "count"
  }
  fsdp.func "micro_batch" bf16 {
    %0 = fsdp.read_parameter @"gain" : bf16[]
    %1 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %2 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %3 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %4 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %5 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %6 = fsdp.read_parameter @"teacher/embed.weight" : f32[11, 4]
    %7 = fsdp.read_buffer @"calls" : i64[]
    %8 = fsdp.read_buffer @"positions" : f32[5, 4]
    %9 = fsdp.read_batch "ids" : i64[s0, 5]
    %10 = fsdp.read_batch "labels" : i64[s0, 5]
    %11 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc0)
    %12 = compute.call "aten.mul.Tensor"(%11, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %13 = compute.call "aten.embedding"(%6, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc2)
    %14 = compute.call "aten.mul.Tensor"(%13, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %15 = compute.call "aten.sub.Tensor"(%12, %14) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %16 = compute.call "aten.pow.Tensor_Scalar"(%15, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %17 = compute.call "aten.mean"(%16) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %18 = compute.call "aten.add_.Tensor"(%7, 1) : (i64[]) -> i64[] loc(#loc3)
    %19 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc4)
    %20 = fsdp.read_buffer @"constant0" : f32[4]
    %21 = compute.call "aten.clone"(%20) : (f32[4]) -> f32[4] loc(#loc5)
    %22 = compute.call "aten.mul.Tensor"(%8, %21) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc5)
    %23 = compute.call "aten.add.Tensor"(%19, %22) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc5)
    %24 = compute.call "aten._to_copy"(%3, bf16) : (f32[4]) -> bf16[4] loc(#loc6)
    %25 = compute.call "aten._to_copy"(%2, bf16) : (f32[4, 4]) -> bf16[4, 4] loc(#loc6)
    %26 = compute.view %23 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %27 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc6)
    %28 = compute.view %27 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc6)
    %29 = compute.view %25 : bf16[4, 4] -> bf16[4, 4] strides [1, 4] loc(#loc6)
    %30 = compute.call "aten.addmm"(%24, %28, %29) : (bf16[4], bf16[5 * s0, 4], bf16[4, 4] strides [1, 4]) -> bf16[5 * s0, 4] loc(#loc6)
    %31 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %32 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %33 = compute.view %30 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc7)
    %34, %35, %36 = compute.call "fsdpc.attention"(%33, %31, %32, none, 0.0, true, 0.5) random 900450186894289455 : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %37 = compute.call "aten.add.Tensor"(%26, %34) : (f32[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %38 = compute.call "aten._to_copy"(%5, bf16) : (f32[4]) -> bf16[4] loc(#loc8)
    %39 = compute.call "aten._to_copy"(%4, bf16) : (f32[4, 4]) -> bf16[4, 4] loc(#loc8)
    %40 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc8)
    %41 = compute.view %40 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc8)
    %42 = compute.view %39 : bf16[4, 4] -> bf16[4, 4] strides [1, 4] loc(#loc8)
    %43 = compute.call "aten.addmm"(%38, %41, %42) : (bf16[4], bf16[5 * s0, 4], bf16[4, 4] strides [1, 4]) -> bf16[5 * s0, 4] loc(#loc8)
    %44 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %45 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %46 = compute.view %43 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc7)
    %47, %48, %49 = compute.call "fsdpc.attention"(%46, %44, %45, none, 0.0, true, 0.5) random 3969543146641149120 : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %50 = compute.call "aten.add.Tensor"(%37, %47) : (f32[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %51 = compute.call "aten._to_copy"(%1, bf16) : (f32[11, 4]) -> bf16[11, 4] loc(#loc9)
    %52 = compute.view %50 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc9)
    %53 = compute.call "aten._to_copy"(%52, bf16) : (f32[s0, 5, 4]) -> bf16[s0, 5, 4] loc(#loc9)
    %54 = compute.view %53 : bf16[s0, 5, 4] -> bf16[5 * s0, 4] loc(#loc9)
    %55 = compute.view %51 : bf16[11, 4] -> bf16[4, 11] strides [1, 4] loc(#loc9)
    %56 = compute.call "aten.mm"(%54, %55) : (bf16[5 * s0, 4], bf16[4, 11] strides [1, 4]) -> bf16[5 * s0, 11] loc(#loc9)
    %57 = compute.call "aten._to_copy"(%56, f32) : (bf16[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %58 = compute.call "aten._log_softmax"(%57, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %59 = compute.view %10 : i64[s0, 5] -> i64[5 * s0] loc(#loc10)
    %60, %61 = compute.call "aten.nll_loss_forward"(%58, %59, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc10)
    %62 = compute.call "aten.ne.Scalar"(%59, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc10)
    %63 = compute.call "aten.sum"(%62) : (i1[5 * s0]) -> i64[] loc(#loc10)
    %64 = compute.call "aten.div.Tensor"(%60, %63) : (f32[], i64[]) -> f32[] loc(#loc10)
    %65 = compute.call "aten.add.Tensor"(%64, %17) : (f32[], f32[]) -> f32[] loc(#loc11)
    %66 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %67 = compute.call "aten._to_copy"(%65, f64) : (f32[]) -> f64[] loc(#loc12)
    %68 = compute.call "aten.mul.Tensor"(%67, %66) : (f64[], f64[]) -> f64[] loc(#loc12)
    %69 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %70 = compute.call "aten._to_copy"(%17, f64) : (f32[]) -> f64[] loc(#loc12)
    %71 = compute.call "aten.mul.Tensor"(%70, %69) : (f64[], f64[]) -> f64[] loc(#loc12)
    fsdp.tally "loss" sum %68 count %66
    fsdp.tally "distance" sum %71 count %69
    fsdp.backward
    %72 = compute.call "aten.ones_like"(%68, none, none, none, false) : (f64[]) -> f64[] loc(#loc12)
    %73 = compute.call "aten.mul.Tensor"(%72, %66) : (f64[], f64[]) -> f64[] loc(#loc12)
    %74 = compute.call "aten._to_copy"(%73, f32) : (f64[]) -> f32[] loc(#loc12)
    %75 = compute.call "aten.div.Tensor"(%74, %63) : (f32[], i64[]) -> f32[] loc(#loc10)
    %76 = compute.call "aten.nll_loss_backward"(%75, %58, %59, none, 2, -100, %61) : (f32[], f32[5 * s0, 11], i64[5 * s0], f32[]) -> f32[5 * s0, 11] loc(#loc10)
    %77 = compute.call "aten._log_softmax_backward_data"(%76, %58, 1, f32) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %78 = compute.call "aten._to_copy"(%77, bf16) : (f32[5 * s0, 11]) -> bf16[5 * s0, 11] loc(#loc10)
    %79 = compute.view %78 : bf16[5 * s0, 11] -> bf16[11, 5 * s0] strides [1, 11] loc(#loc9)
    %80 = compute.call "aten.mm"(%79, %54) : (bf16[11, 5 * s0] strides [1, 11], bf16[5 * s0, 4]) -> bf16[11, 4] loc(#loc9)
    %81 = compute.call "aten.mm"(%78, %51) : (bf16[5 * s0, 11], bf16[11, 4]) -> bf16[5 * s0, 4] loc(#loc9)
    %82 = compute.view %81 : bf16[5 * s0, 4] -> bf16[s0, 5, 4] loc(#loc9)
    %83 = compute.call "aten._to_copy"(%82, f32) : (bf16[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc9)
    %84 = compute.call "aten._to_copy"(%80, f32) : (bf16[11, 4]) -> f32[11, 4] loc(#loc9)
    %85 = compute.call "aten.select_backward"(%83, [size(s0), 1, 5, 4], 1, 0) : (f32[s0, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc13)
    %86 = compute.call "aten._to_copy"(%85, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %87, %88, %89 = compute.call "fsdpc.attention_backward"(%86, %46, %44, %45, %47, %48, %49, none, 0.0, true, 0.5) : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4] loc(#loc7)
    %90 = compute.call "aten._to_copy"(%89, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %91 = compute.call "aten.add.Tensor"(%85, %90) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %92 = compute.call "aten._to_copy"(%88, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %93 = compute.call "aten.add.Tensor"(%91, %92) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %94 = compute.view %87 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc8)
    %95 = compute.call "aten.mm"(%94, %39) : (bf16[5 * s0, 4], bf16[4, 4]) -> bf16[5 * s0, 4] loc(#loc8)
    %96 = compute.view %87 : bf16[s0, 1, 5, 4] -> bf16[4, 5 * s0] strides [1, 4] loc(#loc8)
    %97 = compute.call "aten.mm"(%96, %41) : (bf16[4, 5 * s0] strides [1, 4], bf16[5 * s0, 4]) -> bf16[4, 4] loc(#loc8)
    %98 = compute.call "aten.sum.dim_IntList"(%94, [0], true) : (bf16[5 * s0, 4]) -> bf16[1, 4] loc(#loc8)
    %99 = compute.view %95 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc8)
    %100 = compute.call "aten._to_copy"(%99, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc8)
    %101 = compute.call "aten.add.Tensor"(%93, %100) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc8)
    %102 = compute.call "aten._to_copy"(%97, f32) : (bf16[4, 4]) -> f32[4, 4] loc(#loc8)
    %103 = compute.view %98 : bf16[1, 4] -> bf16[4] loc(#loc8)
    %104 = compute.call "aten._to_copy"(%103, f32) : (bf16[4]) -> f32[4] loc(#loc8)
    %105 = compute.call "aten._to_copy"(%101, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %106, %107, %108 = compute.call "fsdpc.attention_backward"(%105, %33, %31, %32, %34, %35, %36, none, 0.0, true, 0.5) : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4] loc(#loc7)
    %109 = compute.call "aten._to_copy"(%108, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %110 = compute.call "aten.add.Tensor"(%101, %109) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %111 = compute.call "aten._to_copy"(%107, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %112 = compute.call "aten.add.Tensor"(%110, %111) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %113 = compute.view %106 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc6)
    %114 = compute.call "aten.mm"(%113, %25) : (bf16[5 * s0, 4], bf16[4, 4]) -> bf16[5 * s0, 4] loc(#loc6)
    %115 = compute.view %106 : bf16[s0, 1, 5, 4] -> bf16[4, 5 * s0] strides [1, 4] loc(#loc6)
    %116 = compute.call "aten.mm"(%115, %28) : (bf16[4, 5 * s0] strides [1, 4], bf16[5 * s0, 4]) -> bf16[4, 4] loc(#loc6)
    %117 = compute.view %114 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc6)
    %118 = compute.call "aten._to_copy"(%117, f32) : (bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %119 = compute.call "aten.add.Tensor"(%112, %118) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %120 = compute.call "aten._to_copy"(%116, f32) : (bf16[4, 4]) -> f32[4, 4] loc(#loc6)
    %121 = compute.view %119 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc4)
    %122 = compute.call "aten.embedding_dense_backward"(%121, %9, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc4)
    %123 = compute.call "aten.add.Tensor"(%84, %122) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc4)
    %124 = compute.call "aten.div.Scalar"(%74, size(20 * s0)) : (f32[]) -> f32[] loc(#loc1)
    %125 = compute.call "aten.pow.Tensor_Scalar"(%15, 1.0) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %126 = compute.call "aten.mul.Scalar"(%125, 2.0) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %127 = compute.view %124 : f32[] -> f32[s0, 5, 4] strides [0, 0, 0] loc(#loc1)
    %128 = compute.call "aten.mul.Tensor"(%127, %126) : (f32[s0, 5, 4] strides [0, 0, 0], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %129 = compute.call "aten.mul.Tensor"(%128, %11) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %130 = compute.call "aten.mul.Tensor"(%128, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %131 = compute.call "aten.sum"(%129) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %132 = compute.call "aten._to_copy"(%131, bf16) : (f32[]) -> bf16[] loc(#loc1)
    %133 = compute.call "aten.embedding_dense_backward"(%130, %9, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc0)
    %134 = compute.call "aten.add.Tensor"(%123, %133) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc0)
    %135 = compute.call "aten._to_copy"(%132, f32) : (bf16[]) -> f32[] loc(#loc12)
    %136 = compute.call "aten.clone"(%18, 0) : (i64[]) -> i64[] loc(#loc12)
    fsdp.gradient %102 of @"blocks.1.weight" : f32[4, 4]
    fsdp.gradient %104 of @"blocks.1.bias" : f32[4]
    fsdp.gradient %120 of @"blocks.0.weight" : f32[4, 4]
    fsdp.gradient %135 of @"gain" : f32[]
    fsdp.gradient %134 of @"embed.weight" : f32[11, 4]
    fsdp.write_buffer %136 to @"calls" : i64[]
  }
  fsdp.func "update" bf16 {
    %totals = fsdp.totals : f64[4]
    %sum0 = compute.view %totals offset 0 : f64[4] -> f64[]
    %count0 = compute.view %totals offset 1 : f64[4] -> f64[]
    %mean0 = compute.call "aten.div.Tensor"(%sum0, %count0) : (f64[], f64[]) -> f64[]
    fsdp.report %mean0 as "loss"
    %sum1 = compute.view %totals offset 2 : f64[4] -> f64[]
    %count1 = compute.view %totals offset 3 : f64[4] -> f64[]
    %mean1 = compute.call "aten.div.Tensor"(%sum1, %count1) : (f64[], f64[]) -> f64[]
    fsdp.report %mean1 as "metrics/distance"
    fsdp.report %count0 as "count"
    %squares = fsdp.optimizer_step count %count0
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
  }
  fsdp.func "micro_batch" bf16 evaluation {
    %0 = fsdp.read_parameter @"gain" : bf16[]
    %1 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %2 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %3 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %4 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %5 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %6 = fsdp.read_parameter @"teacher/embed.weight" : f32[11, 4]
    %7 = fsdp.read_buffer @"calls" : i64[]
    %8 = fsdp.read_buffer @"positions" : f32[5, 4]
    %9 = fsdp.read_batch "ids" : i64[s0, 5]
    %10 = fsdp.read_batch "labels" : i64[s0, 5]
    %11 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc0)
    %12 = compute.call "aten.mul.Tensor"(%11, %0) : (f32[s0, 5, 4], bf16[]) -> f32[s0, 5, 4] loc(#loc1)
    %13 = compute.call "aten.embedding"(%6, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc2)
    %14 = compute.call "aten.mul.Tensor"(%13, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %15 = compute.call "aten.sub.Tensor"(%12, %14) : (f32[s0, 5, 4], f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %16 = compute.call "aten.pow.Tensor_Scalar"(%15, 2) : (f32[s0, 5, 4]) -> f32[s0, 5, 4] loc(#loc1)
    %17 = compute.call "aten.mean"(%16) : (f32[s0, 5, 4]) -> f32[] loc(#loc1)
    %18 = compute.call "aten.add_.Tensor"(%7, 1) : (i64[]) -> i64[] loc(#loc3)
    %19 = compute.call "aten.embedding"(%1, %9) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc4)
    %20 = fsdp.read_buffer @"constant0" : f32[4]
    %21 = compute.call "aten.clone"(%20) : (f32[4]) -> f32[4] loc(#loc5)
    %22 = compute.call "aten.mul.Tensor"(%8, %21) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc5)
    %23 = compute.call "aten.add.Tensor"(%19, %22) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc5)
    %24 = compute.call "aten._to_copy"(%3, bf16) : (f32[4]) -> bf16[4] loc(#loc6)
    %25 = compute.call "aten._to_copy"(%2, bf16) : (f32[4, 4]) -> bf16[4, 4] loc(#loc6)
    %26 = compute.view %23 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %27 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc6)
    %28 = compute.view %27 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc6)
    %29 = compute.view %25 : bf16[4, 4] -> bf16[4, 4] strides [1, 4] loc(#loc6)
    %30 = compute.call "aten.addmm"(%24, %28, %29) : (bf16[4], bf16[5 * s0, 4], bf16[4, 4] strides [1, 4]) -> bf16[5 * s0, 4] loc(#loc6)
    %31 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %32 = compute.call "aten._to_copy"(%26, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %33 = compute.view %30 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc7)
    %34, %35, %36 = compute.call "fsdpc.attention"(%33, %31, %32, none, 0.0, true, 0.5) random 900450186894289455 : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %37 = compute.call "aten.add.Tensor"(%26, %34) : (f32[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %38 = compute.call "aten._to_copy"(%5, bf16) : (f32[4]) -> bf16[4] loc(#loc8)
    %39 = compute.call "aten._to_copy"(%4, bf16) : (f32[4, 4]) -> bf16[4, 4] loc(#loc8)
    %40 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc8)
    %41 = compute.view %40 : bf16[s0, 1, 5, 4] -> bf16[5 * s0, 4] loc(#loc8)
    %42 = compute.view %39 : bf16[4, 4] -> bf16[4, 4] strides [1, 4] loc(#loc8)
    %43 = compute.call "aten.addmm"(%38, %41, %42) : (bf16[4], bf16[5 * s0, 4], bf16[4, 4] strides [1, 4]) -> bf16[5 * s0, 4] loc(#loc8)
    %44 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %45 = compute.call "aten._to_copy"(%37, bf16) : (f32[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4] loc(#loc7)
    %46 = compute.view %43 : bf16[5 * s0, 4] -> bf16[s0, 1, 5, 4] loc(#loc7)
    %47, %48, %49 = compute.call "fsdpc.attention"(%46, %44, %45, none, 0.0, true, 0.5) random 3969543146641149120 : (bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> bf16[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc7)
    %50 = compute.call "aten.add.Tensor"(%37, %47) : (f32[s0, 1, 5, 4], bf16[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %51 = compute.call "aten._to_copy"(%1, bf16) : (f32[11, 4]) -> bf16[11, 4] loc(#loc9)
    %52 = compute.view %50 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc9)
    %53 = compute.call "aten._to_copy"(%52, bf16) : (f32[s0, 5, 4]) -> bf16[s0, 5, 4] loc(#loc9)
    %54 = compute.view %53 : bf16[s0, 5, 4] -> bf16[5 * s0, 4] loc(#loc9)
    %55 = compute.view %51 : bf16[11, 4] -> bf16[4, 11] strides [1, 4] loc(#loc9)
    %56 = compute.call "aten.mm"(%54, %55) : (bf16[5 * s0, 4], bf16[4, 11] strides [1, 4]) -> bf16[5 * s0, 11] loc(#loc9)
    %57 = compute.call "aten._to_copy"(%56, f32) : (bf16[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %58 = compute.call "aten._log_softmax"(%57, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc10)
    %59 = compute.view %10 : i64[s0, 5] -> i64[5 * s0] loc(#loc10)
    %60, %61 = compute.call "aten.nll_loss_forward"(%58, %59, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc10)
    %62 = compute.call "aten.ne.Scalar"(%59, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc10)
    %63 = compute.call "aten.sum"(%62) : (i1[5 * s0]) -> i64[] loc(#loc10)
    %64 = compute.call "aten.div.Tensor"(%60, %63) : (f32[], i64[]) -> f32[] loc(#loc10)
    %65 = compute.call "aten.add.Tensor"(%64, %17) : (f32[], f32[]) -> f32[] loc(#loc11)
    %66 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %67 = compute.call "aten._to_copy"(%65, f64) : (f32[]) -> f64[] loc(#loc12)
    %68 = compute.call "aten.mul.Tensor"(%67, %66) : (f64[], f64[]) -> f64[] loc(#loc12)
    %69 = compute.call "aten.scalar_tensor"(size(s0), f64, none, none, false) : () -> f64[] loc(#loc12)
    %70 = compute.call "aten._to_copy"(%17, f64) : (f32[]) -> f64[] loc(#loc12)
    %71 = compute.call "aten.mul.Tensor"(%70, %69) : (f64[], f64[]) -> f64[] loc(#loc12)
    fsdp.tally "loss" sum %68 count %66
    fsdp.tally "distance" sum %71 count %69
    %72 = compute.call "aten.clone"(%18, 0) : (i64[]) -> i64[] loc(#loc12)
    fsdp.write_buffer %72 to @"calls" : i64[]
  }
  fsdp.func "update" bf16 evaluation {
    %totals = fsdp.totals : f64[4]
    %sum0 = compute.view %totals offset 0 : f64[4] -> f64[]
    %count0 = compute.view %totals offset 1 : f64[4] -> f64[]
    %mean0 = compute.call "aten.div.Tensor"(%sum0, %count0) : (f64[], f64[]) -> f64[]
    fsdp.report %mean0 as "loss"
    %sum1 = compute.view %totals offset 2 : f64[4] -> f64[]
    %count1 = compute.view %totals offset 3 : f64[4] -> f64[]
    %mean1 = compute.call "aten.div.Tensor"(%sum1, %count1) : (f64[], f64[]) -> f64[]
    fsdp.report %mean1 as "metrics/distance"
    fsdp.report %count0 as "count"
  }
  fsdp.func "gather_weights" {
    %0 = fsdp.read_parameter @"gain" : bf16[]
    fsdp.emit %0 as @"gain" : bf16[]
    %1 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    fsdp.emit %1 as @"embed.weight" : f32[11, 4]
    %2 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    fsdp.emit %2 as @"blocks.0.weight" : f32[4, 4]
    %3 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    fsdp.emit %3 as @"blocks.0.bias" : f32[4]
    %4 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    fsdp.emit %4 as @"blocks.1.weight" : f32[4, 4]
    %5 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    fsdp.emit %5 as @"blocks.1.bias" : f32[4]
  }
}
#loc0 = loc("embed"("test_formats.py":119:0))
#loc1 = loc("test_formats.py":119:0)
#loc2 = loc("teacher/embed"("test_formats.py":119:0))
#loc3 = loc("test_formats.py":41:0)
#loc4 = loc("embed"("test_formats.py":42:0))
#loc5 = loc("test_formats.py":42:0)
#loc6 = loc("blocks.0"("test_formats.py":44:0))
#loc7 = loc("test_formats.py":44:0)
#loc8 = loc("blocks.1"("test_formats.py":44:0))
#loc9 = loc("head"("test_formats.py":45:0))
#loc10 = loc("test_formats.py":49:0)
#loc11 = loc("test_formats.py":120:0)
#loc12 = loc("t.py":5:0)
#loc13 = loc("test_formats.py":45:0)
#loc14 = loc(unknown)
