module {
  fsdp.format version 1
  compute.dim s0 from 1 to 3
  fsdp.input "ids" : i64[s0, 5] indexes 11 from tokens
  fsdp.input "labels" : i64[s0, 5] indexes 11 ignoring -100 from next_tokens
  fsdp.parameter @"embed.weight" : f32[11, 4] also ["head.weight"] group 0
  fsdp.parameter @"blocks.0.weight" : f32[4, 4] in "blocks.0" group 1
  fsdp.parameter @"blocks.0.bias" : f32[4] in "blocks.0" group 1 frozen starts_frozen
  fsdp.parameter @"blocks.1.weight" : f32[4, 4] in "blocks.1" group 1
  fsdp.parameter @"blocks.1.bias" : f32[4] in "blocks.1" group 1
  fsdp.buffer @"calls" : i64[]
  fsdp.buffer @"positions" : f32[5, 4] = "0x000080BF790D65BFF21A4ABF6C282FBFE53514BFBC86F2BEAFA1BCBEA2BC86BE28AF21BE349457BD3494573D28AF213EA2BC863EAFA1BC3EBC86F23EE535143F6C282F3FF21A4A3F790D653F0000803F"
  fsdp.buffer @"constant0" : f32[4] constant = "0x0000803F000000400000404000008040"
  fsdp.optimizer adamw [{lr = 0.01, beta1 = 0.9, beta2 = 0.999, eps = 0.0001, weight_decay = 0.01}, {lr = 0.02, beta1 = 0.9, beta2 = 0.999, eps = 0.0001, weight_decay = 0.01}]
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
    %9 = compute.call "aten.add_.Tensor"(%5, 1) : (i64[]) -> i64[] loc(#loc0)
    %10 = compute.call "aten.embedding"(%0, %7) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc1)
    %11 = fsdp.read_buffer @"constant0" : f32[4]
    %12 = compute.call "aten.clone"(%11) : (f32[4]) -> f32[4] loc(#loc2)
    %13 = compute.call "aten.mul.Tensor"(%6, %12) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc2)
    %14 = compute.call "aten.add.Tensor"(%10, %13) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc2)
    %15 = compute.view %14 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc3)
    %16 = compute.view %1 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc3)
    %17 = compute.call "aten.addmm"(%2, %15, %16) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc3)
    %18 = compute.view %17 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %19 = compute.view %14 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %20, %21, %22 = compute.call "fsdpc.attention"(%18, %19, %19, none, 0.0, true, 0.5) random 900450186894289455 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %23 = compute.call "aten.add.Tensor"(%19, %20) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %24 = compute.view %23 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %25 = compute.view %3 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc5)
    %26 = compute.call "aten.addmm"(%4, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %28, %29, %30 = compute.call "fsdpc.attention"(%27, %23, %23, none, 0.0, true, 0.5) random 3969543146641149120 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %31 = compute.call "aten.add.Tensor"(%23, %28) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %32 = compute.view %31 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %33 = compute.view %0 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc6)
    %34 = compute.call "aten.mm"(%32, %33) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc6)
    %35 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc7)
    %36 = compute.view %8 : i64[s0, 5] -> i64[5 * s0] loc(#loc7)
    %37, %38 = compute.call "aten.nll_loss_forward"(%35, %36, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc7)
    %39 = compute.call "aten.ne.Scalar"(%36, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc7)
    %40 = compute.call "aten.sum"(%39) : (i1[5 * s0]) -> i64[] loc(#loc7)
    %41 = compute.call "aten._to_copy"(%37, f64) : (f32[]) -> f64[] loc(#loc8)
    %42 = compute.call "aten._to_copy"(%40, f64) : (i64[]) -> f64[] loc(#loc8)
    fsdp.tally "loss" sum %41 count %42
    fsdp.backward
    %43 = compute.call "aten.ones_like"(%41, none, none, none, false) : (f64[]) -> f64[] loc(#loc8)
    %44 = compute.call "aten._to_copy"(%43, f32) : (f64[]) -> f32[] loc(#loc8)
    %45 = compute.call "aten.nll_loss_backward"(%44, %35, %36, none, 2, -100, %38) : (f32[], f32[5 * s0, 11], i64[5 * s0], f32[]) -> f32[5 * s0, 11] loc(#loc7)
    %46 = compute.call "aten._log_softmax_backward_data"(%45, %35, 1, f32) : (f32[5 * s0, 11], f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc7)
    %47 = compute.view %46 : f32[5 * s0, 11] -> f32[11, 5 * s0] strides [1, 11] loc(#loc6)
    %48 = compute.call "aten.mm"(%47, %32) : (f32[11, 5 * s0] strides [1, 11], f32[5 * s0, 4]) -> f32[11, 4] loc(#loc6)
    %49 = compute.call "aten.mm"(%46, %0) : (f32[5 * s0, 11], f32[11, 4]) -> f32[5 * s0, 4] loc(#loc6)
    %50 = compute.view %49 : f32[5 * s0, 4] -> f32[s0, 5, 4] loc(#loc9)
    %51 = compute.call "aten.select_backward"(%50, [size(s0), 1, 5, 4], 1, 0) : (f32[s0, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc9)
    %52, %53, %54 = compute.call "fsdpc.attention_backward"(%51, %27, %23, %23, %28, %29, %30, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc4)
    %55 = compute.call "aten.add.Tensor"(%51, %53) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %56 = compute.call "aten.add.Tensor"(%55, %54) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %57 = compute.view %52 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %58 = compute.call "aten.mm"(%57, %3) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %59 = compute.view %52 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc5)
    %60 = compute.call "aten.mm"(%59, %24) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc5)
    %61 = compute.call "aten.sum.dim_IntList"(%57, [0], true) : (f32[5 * s0, 4]) -> f32[1, 4] loc(#loc5)
    %62 = compute.view %61 : f32[1, 4] -> f32[4] loc(#loc10)
    %63 = compute.view %58 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc5)
    %64 = compute.call "aten.add.Tensor"(%56, %63) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc5)
    %65, %66, %67 = compute.call "fsdpc.attention_backward"(%64, %18, %19, %19, %20, %21, %22, none, 0.0, true, 0.5) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4] loc(#loc4)
    %68 = compute.call "aten.add.Tensor"(%64, %66) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %69 = compute.call "aten.add.Tensor"(%68, %67) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %70 = compute.view %65 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc3)
    %71 = compute.call "aten.mm"(%70, %1) : (f32[5 * s0, 4], f32[4, 4]) -> f32[5 * s0, 4] loc(#loc3)
    %72 = compute.view %65 : f32[s0, 1, 5, 4] -> f32[4, 5 * s0] strides [1, 4] loc(#loc3)
    %73 = compute.call "aten.mm"(%72, %15) : (f32[4, 5 * s0] strides [1, 4], f32[5 * s0, 4]) -> f32[4, 4] loc(#loc3)
    %74 = compute.call "aten.sum.dim_IntList"(%70, [0], true) : (f32[5 * s0, 4]) -> f32[1, 4] loc(#loc3)
    %75 = compute.view %74 : f32[1, 4] -> f32[4] loc(#loc10)
    %76 = compute.view %71 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc3)
    %77 = compute.call "aten.add.Tensor"(%69, %76) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc3)
    %78 = compute.view %77 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc1)
    %79 = compute.call "aten.embedding_dense_backward"(%78, %7, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc1)
    %80 = compute.call "aten.add.Tensor"(%48, %79) : (f32[11, 4], f32[11, 4]) -> f32[11, 4] loc(#loc1)
    %81 = compute.call "aten.clone"(%9, 0) : (i64[]) -> i64[] loc(#loc8)
    fsdp.gradient %62 of @"blocks.1.bias" : f32[4]
    fsdp.gradient %60 of @"blocks.1.weight" : f32[4, 4]
    fsdp.gradient %75 of @"blocks.0.bias" : f32[4]
    fsdp.gradient %73 of @"blocks.0.weight" : f32[4, 4]
    fsdp.gradient %80 of @"embed.weight" : f32[11, 4]
    fsdp.write_buffer %81 to @"calls" : i64[]
  }
  fsdp.func "update" {
    %totals = fsdp.totals : f64[2]
    %sum0 = compute.view %totals offset 0 : f64[2] -> f64[]
    %count0 = compute.view %totals offset 1 : f64[2] -> f64[]
    %mean0 = compute.call "aten.div.Tensor"(%sum0, %count0) : (f64[], f64[]) -> f64[]
    fsdp.report %mean0 as "loss"
    fsdp.report %count0 as "count"
    %squares = fsdp.optimizer_step count %count0
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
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
#loc0 = loc("test_formats.py":29:0)
#loc1 = loc("embed"("test_formats.py":30:0))
#loc2 = loc("test_formats.py":30:0)
#loc3 = loc("blocks.0"("test_formats.py":32:0))
#loc4 = loc("test_formats.py":32:0)
#loc5 = loc("blocks.1"("test_formats.py":32:0))
#loc6 = loc("head"("test_formats.py":33:0))
#loc7 = loc("test_formats.py":37:0)
#loc8 = loc("<string>":3:0)
#loc9 = loc("test_formats.py":33:0)
#loc10 = loc(unknown)
