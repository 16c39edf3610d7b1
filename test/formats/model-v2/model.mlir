module {
  fsdp.format version 2
  compute.dim s0 from 1 to 3
  fsdp.input "ids" : i64[s0, 5] indexes 11 from tokens
  fsdp.input "labels" : i64[s0, 5] indexes 11 ignoring 0 from next_tokens
  fsdp.parameter @"embed.weight" : f32[11, 4] also ["head.weight"] group 0
  fsdp.parameter @"blocks.0.weight" : f32[4, 4] in "blocks.0" group 1
  fsdp.parameter @"blocks.0.bias" : f32[4] in "blocks.0" group 1 frozen starts_frozen
  fsdp.parameter @"blocks.1.weight" : f32[4, 4] in "blocks.1" group 1
  fsdp.parameter @"blocks.1.bias" : f32[4] in "blocks.1" group 1
  fsdp.buffer @"calls" : i64[]
  fsdp.buffer @"positions" : f32[5, 4] = "0x000080BF790D65BFF21A4ABF6C282FBFE53514BFBC86F2BEAFA1BCBEA2BC86BE28AF21BE349457BD3494573D28AF213EA2BC863EAFA1BC3EBC86F23EE535143F6C282F3FF21A4A3F790D653F0000803F"
  fsdp.buffer @"constant0" : f32[4] constant = "0x0000803F000000400000404000008040"
  fsdp.optimizer adamw [{lr = 0.01, weight_decay = 0.01, beta1 = 0.9, beta2 = 0.999, eps = 0.0001}, {lr = 0.02, weight_decay = 0.01, beta1 = 0.9, beta2 = 0.999, eps = 0.0001}]
  fsdp.func "count" {
    %0 = fsdp.read_batch "labels" : i64[s0, 5]
    %1 = compute.view %0 : i64[s0, 5] -> i64[5 * s0] loc(#loc0)
    %2 = compute.call "aten.ne.Scalar"(%1, 0) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc0)
    %3 = compute.call "aten.sum"(%2) : (i1[5 * s0]) -> i64[] loc(#loc0)
    %4 = compute.call "aten.ne.Scalar"(%1, 1) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc0)
    %5 = compute.call "aten.sum"(%4) : (i1[5 * s0]) -> i64[] loc(#loc0)
    %6 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    %7 = compute.view %6 : f64[] -> f64[1] loc(#loc1)
    %8 = compute.call "aten._to_copy"(%3, f64) : (i64[]) -> f64[] loc(#loc1)
    %9 = compute.view %8 : f64[] -> f64[1] loc(#loc1)
    %10 = compute.call "aten._to_copy"(%5, f64) : (i64[]) -> f64[] loc(#loc1)
    %11 = compute.view %10 : f64[] -> f64[1] loc(#loc1)
    %12 = fsdp.read_counts : f64[3]
    %13 = compute.call "aten.cat"([%7, %9, %11]) : (f64[1], f64[1], f64[1]) -> f64[3] loc(#loc1)
    %14 = compute.call "aten.add.Tensor"(%12, %13) : (f64[3], f64[3]) -> f64[3] loc(#loc1)
    fsdp.write_counts %14 : f64[3]
  }
  fsdp.func "micro_batch" {
    %0 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %1 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %2 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %3 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %4 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %5 = fsdp.read_buffer @"calls" : i64[]
    %6 = fsdp.read_buffer @"positions" : f32[5, 4]
    %7 = fsdp.read_batch "ids" : i64[s0, 5]
    %8 = fsdp.read_batch "labels" : i64[s0, 5]
    %9 = compute.call "aten.add_.Tensor"(%5, 1) : (i64[]) -> i64[] loc(#loc2)
    %10 = compute.call "aten.embedding"(%0, %7) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc3)
    %11 = fsdp.read_buffer @"constant0" : f32[4]
    %12 = compute.call "aten.clone"(%11) : (f32[4]) -> f32[4] loc(#loc4)
    %13 = compute.call "aten.mul.Tensor"(%6, %12) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc4)
    %14 = compute.call "aten.add.Tensor"(%10, %13) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc4)
    %15 = compute.view %14 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %16 = compute.view %1 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc5)
    %17 = compute.call "aten.addmm"(%2, %15, %16) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %18 = compute.view %17 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %19 = compute.view %14 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %20, %21, %22 = compute.call "fsdpc.attention"(%18, %19, %19, none, 0.0, true, 0.5) random 900450186894289455 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc6)
    %23 = compute.call "aten.add.Tensor"(%19, %20) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %24 = compute.view %23 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc7)
    %25 = compute.view %3 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc7)
    %26 = compute.call "aten.addmm"(%4, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc7)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %28, %29, %30 = compute.call "fsdpc.attention"(%27, %23, %23, none, 0.0, true, 0.5) random 3969543146641149120 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc6)
    %31 = compute.call "aten.add.Tensor"(%23, %28) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %32 = compute.view %31 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc8)
    %33 = compute.view %0 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc8)
    %34 = compute.call "aten.mm"(%32, %33) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc8)
    %35 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %36 = compute.view %8 : i64[s0, 5] -> i64[5 * s0] loc(#loc0)
    %37, %38 = compute.call "aten.nll_loss_forward"(%35, %36, none, 2, 0) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc0)
    %39 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %40, %41 = compute.call "aten.nll_loss_forward"(%39, %36, none, 2, 1) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc0)
    %42 = fsdp.read_counts : f64[3]
    %43 = compute.view %42 : f64[3] -> f64[] loc(#loc1)
    %44 = compute.call "aten._to_copy"(%37, f64) : (f32[]) -> f64[] loc(#loc1)
    %45 = compute.call "aten.mul.Tensor"(%44, %43) : (f64[], f64[]) -> f64[] loc(#loc1)
    %46 = compute.call "aten._to_copy"(%45, f32) : (f64[]) -> f32[] loc(#loc1)
    %47 = compute.view %42 offset 1 : f64[3] -> f64[] loc(#loc1)
    %48 = compute.call "aten.round"(%47) : (f64[]) -> f64[] loc(#loc1)
    %49 = compute.call "aten._to_copy"(%48, i64) : (f64[]) -> i64[] loc(#loc1)
    %50 = compute.call "aten.div.Tensor"(%46, %49) : (f32[], i64[]) -> f32[] loc(#loc0)
    %51 = compute.call "aten._to_copy"(%40, f64) : (f32[]) -> f64[] loc(#loc1)
    %52 = compute.call "aten.mul.Tensor"(%51, %43) : (f64[], f64[]) -> f64[] loc(#loc1)
    %53 = compute.call "aten._to_copy"(%52, f32) : (f64[]) -> f32[] loc(#loc1)
    %54 = compute.view %42 offset 2 : f64[3] -> f64[] loc(#loc1)
    %55 = compute.call "aten.round"(%54) : (f64[]) -> f64[] loc(#loc1)
    %56 = compute.call "aten._to_copy"(%55, i64) : (f64[]) -> i64[] loc(#loc1)
    %57 = compute.call "aten.div.Tensor"(%53, %56) : (f32[], i64[]) -> f32[] loc(#loc0)
    %58 = compute.call "aten.add.Tensor"(%50, %57) : (f32[], f32[]) -> f32[] loc(#loc0)
    %59 = compute.call "aten._to_copy"(%58, f64) : (f32[]) -> f64[] loc(#loc1)
    %60 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    %61 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc1)
    %62 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    fsdp.tally "loss" sum %59 count %60
    fsdp.tally "count" sum %61 count %62
    fsdp.backward
    %63 = compute.call "aten.ones_like"(%59) : (f64[]) -> f64[] loc(#loc1)
    %64 = compute.call "aten._to_copy"(%63, f32) : (f64[]) -> f32[] loc(#loc1)
    %65 = compute.call "aten.div.Tensor"(%64, %56) : (f32[], i64[]) -> f32[] loc(#loc0)
    %66 = compute.call "aten.mul.Tensor"(%65, %43) : (f32[], f64[]) -> f64[] loc(#loc0)
    %67 = compute.call "aten._to_copy"(%66, f32) : (f64[]) -> f32[] loc(#loc0)
    %68 = compute.call "aten.nll_loss_backward"(%67, %39, %36, none, 2, 1, %41) : (f32[], f32[5 * s0, 11], i64[5 * s0], f32[]) -> f32[5 * s0, 11] loc(#loc0)
    %69 = compute.call "aten._log_softmax_backward_data"(%68, %39, 1, f32) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %70 = compute.call "aten.div.Tensor"(%64, %49) : (f32[], i64[]) -> f32[] loc(#loc0)
    %71 = compute.call "aten.mul.Tensor"(%70, %43) : (f32[], f64[]) -> f64[] loc(#loc0)
    %72 = compute.call "aten._to_copy"(%71, f32) : (f64[]) -> f32[] loc(#loc0)
    %73 = compute.call "aten.nll_loss_backward"(%72, %35, %36, none, 2, 0, %38) : (f32[], f32[5 * s0, 11], i64[5 * s0], f32[]) -> f32[5 * s0, 11] loc(#loc0)
    %74 = compute.call "aten._log_softmax_backward_data"(%73, %35, 1, f32) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %75 = compute.call "aten.add.Tensor"(%69, %74) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %76 = compute.view %75 : f32[5 * s0, 11] -> f32[11, 5 * s0] strides [1, 11] loc(#loc8)
    %77 = compute.call "aten.mm"(%76, %32) : (f32[11, 5 * s0] strides [1, 11], f32[5 * s0, 4]) -> f32[11, 4] loc(#loc8)
    %78 = compute.call "aten.mm"(%75, %0) : (f32[5 * s0, 11], f32[11, 4]) -> f32[5 * s0, 4] loc(#loc8)
    %79 = compute.view %78 : f32[5 * s0, 4] -> f32[s0, 5, 4] loc(#loc9)
    %80 = compute.call "aten.select_backward"(%79, [size(s0), 1, 5, 4], 1, 0) : (f32[s0, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc9)
    %81, %82, %83 = compute.call "fsdpc.attention_backward"(%80, %27, %23, %23, %28, %29, %30, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc6)
    %84 = compute.call "aten.add.Tensor"(%80, %82) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %85 = compute.call "aten.add.Tensor"(%84, %83) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %86 = compute.view %81 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc7)
    %87 = compute.call "aten.mm"(%86, %3) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc7)
    %88 = compute.view %81 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc7)
    %89 = compute.call "aten.mm"(%88, %24) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc7)
    %90 = compute.call "aten.sum.dim_IntList"(%86, [0], true) : (f32[5 * s0, 4]) -> f32[1, 4] loc(#loc7)
    %91 = compute.view %90 : f32[1, 4] -> f32[4] loc(#loc1)
    %92 = compute.view %87 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc7)
    %93 = compute.call "aten.add.Tensor"(%85, %92) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc7)
    %94, %95, %96 = compute.call "fsdpc.attention_backward"(%93, %18, %19, %19, %20, %21, %22, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc6)
    %97 = compute.call "aten.add.Tensor"(%93, %95) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %98 = compute.call "aten.add.Tensor"(%97, %96) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %99 = compute.view %94 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %100 = compute.call "aten.mm"(%99, %1) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %101 = compute.view %94 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc5)
    %102 = compute.call "aten.mm"(%101, %15) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc5)
    %103 = compute.call "aten.sum.dim_IntList"(%99, [0], true) : (f32[5 * s0, 4]) -> f32[1, 4] loc(#loc5)
    %104 = compute.view %103 : f32[1, 4] -> f32[4] loc(#loc1)
    %105 = compute.view %100 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc5)
    %106 = compute.call "aten.add.Tensor"(%98, %105) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc5)
    %107 = compute.view %106 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc3)
    %108 = compute.call "aten.embedding_dense_backward"(%107, %7, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc3)
    %109 = compute.call "aten.add.Tensor"(%77, %108) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc3)
    %110 = compute.call "aten.clone"(%9, 0) : (i64[]) -> i64[] loc(#loc1)
    fsdp.gradient %91 of @"blocks.1.bias" : f32[4]
    fsdp.gradient %89 of @"blocks.1.weight" : f32[4, 4]
    fsdp.gradient %104 of @"blocks.0.bias" : f32[4]
    fsdp.gradient %102 of @"blocks.0.weight" : f32[4, 4]
    fsdp.gradient %109 of @"embed.weight" : f32[11, 4]
    fsdp.write_buffer %110 to @"calls" : i64[]
  }
  fsdp.func "update" {
    %0 = fsdp.totals : f64[4]
    %1 = compute.view %0 : f64[4] -> f64[] loc(#loc1)
    %2 = compute.view %0 offset 1 : f64[4] -> f64[] loc(#loc1)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc1)
    %4 = compute.view %0 offset 2 : f64[4] -> f64[] loc(#loc1)
    fsdp.report %3 as "loss"
    fsdp.report %4 as "count"
    %squares = fsdp.optimizer_step count %2
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
  }
  fsdp.func "count" evaluation {
    %0 = fsdp.read_batch "labels" : i64[s0, 5]
    %1 = compute.view %0 : i64[s0, 5] -> i64[5 * s0] loc(#loc0)
    %2 = compute.call "aten.ne.Scalar"(%1, 0) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc0)
    %3 = compute.call "aten.sum"(%2) : (i1[5 * s0]) -> i64[] loc(#loc0)
    %4 = compute.call "aten.ne.Scalar"(%1, 1) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc0)
    %5 = compute.call "aten.sum"(%4) : (i1[5 * s0]) -> i64[] loc(#loc0)
    %6 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    %7 = compute.view %6 : f64[] -> f64[1] loc(#loc1)
    %8 = compute.call "aten._to_copy"(%3, f64) : (i64[]) -> f64[] loc(#loc1)
    %9 = compute.view %8 : f64[] -> f64[1] loc(#loc1)
    %10 = compute.call "aten._to_copy"(%5, f64) : (i64[]) -> f64[] loc(#loc1)
    %11 = compute.view %10 : f64[] -> f64[1] loc(#loc1)
    %12 = fsdp.read_counts : f64[3]
    %13 = compute.call "aten.cat"([%7, %9, %11]) : (f64[1], f64[1], f64[1]) -> f64[3] loc(#loc1)
    %14 = compute.call "aten.add.Tensor"(%12, %13) : (f64[3], f64[3]) -> f64[3] loc(#loc1)
    fsdp.write_counts %14 : f64[3]
  }
  fsdp.func "micro_batch" evaluation {
    %0 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %1 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %2 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %3 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %4 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %5 = fsdp.read_buffer @"calls" : i64[]
    %6 = fsdp.read_buffer @"positions" : f32[5, 4]
    %7 = fsdp.read_batch "ids" : i64[s0, 5]
    %8 = fsdp.read_batch "labels" : i64[s0, 5]
    %9 = compute.call "aten.add_.Tensor"(%5, 1) : (i64[]) -> i64[] loc(#loc2)
    %10 = compute.call "aten.embedding"(%0, %7) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc3)
    %11 = fsdp.read_buffer @"constant0" : f32[4]
    %12 = compute.call "aten.clone"(%11) : (f32[4]) -> f32[4] loc(#loc4)
    %13 = compute.call "aten.mul.Tensor"(%6, %12) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc4)
    %14 = compute.call "aten.add.Tensor"(%10, %13) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc4)
    %15 = compute.view %14 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %16 = compute.view %1 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc5)
    %17 = compute.call "aten.addmm"(%2, %15, %16) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %18 = compute.view %17 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %19 = compute.view %14 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %20, %21, %22 = compute.call "fsdpc.attention"(%18, %19, %19, none, 0.0, true, 0.5) random 900450186894289455 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc6)
    %23 = compute.call "aten.add.Tensor"(%19, %20) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %24 = compute.view %23 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc7)
    %25 = compute.view %3 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc7)
    %26 = compute.call "aten.addmm"(%4, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc7)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc6)
    %28, %29, %30 = compute.call "fsdpc.attention"(%27, %23, %23, none, 0.0, true, 0.5) random 3969543146641149120 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc6)
    %31 = compute.call "aten.add.Tensor"(%23, %28) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc6)
    %32 = compute.view %31 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc8)
    %33 = compute.view %0 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc8)
    %34 = compute.call "aten.mm"(%32, %33) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc8)
    %35 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %36 = compute.view %8 : i64[s0, 5] -> i64[5 * s0] loc(#loc0)
    %37, %38 = compute.call "aten.nll_loss_forward"(%35, %36, none, 2, 0) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc0)
    %39 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc0)
    %40, %41 = compute.call "aten.nll_loss_forward"(%39, %36, none, 2, 1) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc0)
    %42 = fsdp.read_counts : f64[3]
    %43 = compute.view %42 : f64[3] -> f64[] loc(#loc1)
    %44 = compute.call "aten._to_copy"(%37, f64) : (f32[]) -> f64[] loc(#loc1)
    %45 = compute.call "aten.mul.Tensor"(%44, %43) : (f64[], f64[]) -> f64[] loc(#loc1)
    %46 = compute.call "aten._to_copy"(%45, f32) : (f64[]) -> f32[] loc(#loc1)
    %47 = compute.view %42 offset 1 : f64[3] -> f64[] loc(#loc1)
    %48 = compute.call "aten.round"(%47) : (f64[]) -> f64[] loc(#loc1)
    %49 = compute.call "aten._to_copy"(%48, i64) : (f64[]) -> i64[] loc(#loc1)
    %50 = compute.call "aten.div.Tensor"(%46, %49) : (f32[], i64[]) -> f32[] loc(#loc0)
    %51 = compute.call "aten._to_copy"(%40, f64) : (f32[]) -> f64[] loc(#loc1)
    %52 = compute.call "aten.mul.Tensor"(%51, %43) : (f64[], f64[]) -> f64[] loc(#loc1)
    %53 = compute.call "aten._to_copy"(%52, f32) : (f64[]) -> f32[] loc(#loc1)
    %54 = compute.view %42 offset 2 : f64[3] -> f64[] loc(#loc1)
    %55 = compute.call "aten.round"(%54) : (f64[]) -> f64[] loc(#loc1)
    %56 = compute.call "aten._to_copy"(%55, i64) : (f64[]) -> i64[] loc(#loc1)
    %57 = compute.call "aten.div.Tensor"(%53, %56) : (f32[], i64[]) -> f32[] loc(#loc0)
    %58 = compute.call "aten.add.Tensor"(%50, %57) : (f32[], f32[]) -> f32[] loc(#loc0)
    %59 = compute.call "aten._to_copy"(%58, f64) : (f32[]) -> f64[] loc(#loc1)
    %60 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    %61 = compute.call "aten.scalar_tensor"(size(s0), f64) : () -> f64[] loc(#loc1)
    %62 = compute.call "aten.scalar_tensor"(1, f64) : () -> f64[] loc(#loc1)
    fsdp.tally "loss" sum %59 count %60
    fsdp.tally "count" sum %61 count %62
    %63 = compute.call "aten.clone"(%9, 0) : (i64[]) -> i64[] loc(#loc1)
    fsdp.write_buffer %63 to @"calls" : i64[]
  }
  fsdp.func "update" evaluation {
    %0 = fsdp.totals : f64[4]
    %1 = compute.view %0 : f64[4] -> f64[] loc(#loc1)
    %2 = compute.view %0 offset 1 : f64[4] -> f64[] loc(#loc1)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc1)
    %4 = compute.view %0 offset 2 : f64[4] -> f64[] loc(#loc1)
    fsdp.report %3 as "loss"
    fsdp.report %4 as "count"
  }
  fsdp.func "gather_weights" {
    %0 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    fsdp.emit %0 as @"embed.weight" : f32[11, 4]
    %1 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    fsdp.emit %1 as @"blocks.0.weight" : f32[4, 4]
    %2 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    fsdp.emit %2 as @"blocks.0.bias" : f32[4]
    %3 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    fsdp.emit %3 as @"blocks.1.weight" : f32[4, 4]
    %4 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    fsdp.emit %4 as @"blocks.1.bias" : f32[4]
  }
}
#loc0 = loc("test_formats.py":90:0)
#loc1 = loc(unknown)
#loc2 = loc("test_formats.py":41:0)
#loc3 = loc("embed"("test_formats.py":42:0))
#loc4 = loc("test_formats.py":42:0)
#loc5 = loc("blocks.0"("test_formats.py":44:0))
#loc6 = loc("test_formats.py":44:0)
#loc7 = loc("blocks.1"("test_formats.py":44:0))
#loc8 = loc("head"("test_formats.py":45:0))
#loc9 = loc("test_formats.py":45:0)
