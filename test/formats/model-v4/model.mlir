module {
  fsdp.format version 4
  compute.dim s0 from 1 to 3
  fsdp.input "ids" : i64[s0, 5] indexes 11 from tokens
  fsdp.input "labels" : i64[s0, 5] indexes 11 ignoring -100 from next_tokens
  fsdp.parameter @"embed.weight" : f32[11, 4] also ["head.weight"] group 1
  fsdp.parameter @"blocks.0.weight" : f32[4, 4] in "blocks.0" group 0 aligned 4
  fsdp.parameter @"blocks.0.bias" : f32[4] in "blocks.0" group 0 frozen starts_frozen
  fsdp.parameter @"blocks.1.weight" : f32[4, 4] in "blocks.1" group 0 aligned 4
  fsdp.parameter @"blocks.1.bias" : f32[4] in "blocks.1" group 0
  fsdp.buffer @"calls" : i64[]
  fsdp.buffer @"positions" : f32[5, 4] = "0x000080BF790D65BFF21A4ABF6C282FBFE53514BFBC86F2BEAFA1BCBEA2BC86BE28AF21BE349457BD3494573D28AF213EA2BC863EAFA1BC3EBC86F23EE535143F6C282F3FF21A4A3F790D653F0000803F"
  fsdp.buffer @"constant0" : f32[4] constant = "0x0000803F000000400000404000008040"
  fsdp.optimizer "factored" [{rate = 0.05, decay = 0.5, damps = true, ticks = 0.0}]
  fsdp.optimizer "rmsprop" [{lr = 0.01, momentum = 0.0, alpha = 0.99, eps = 0.001, centered = false, weight_decay = 0.0, maximize = false}]
  fsdp.state "step" of @"embed.weight" : f32[] in host
  fsdp.state "square_avg" of @"embed.weight" : f32[11, 4]
  fsdp.state "momentum_buffer" of @"embed.weight" : f32[11, 4]
  fsdp.state "count" of @"blocks.0.weight" : i64[] in host number
  fsdp.state "mean" of @"blocks.0.weight" : f32[4, 4]
  fsdp.state "rows" of @"blocks.0.weight" : f32[4, 1]
  fsdp.state "count" of @"blocks.0.bias" : i64[] in host number
  fsdp.state "mean" of @"blocks.0.bias" : f32[4]
  fsdp.state "rows" of @"blocks.0.bias" : f32[4, 1]
  fsdp.state "count" of @"blocks.1.weight" : i64[] in host number
  fsdp.state "mean" of @"blocks.1.weight" : f32[4, 4]
  fsdp.state "rows" of @"blocks.1.weight" : f32[4, 1]
  fsdp.state "count" of @"blocks.1.bias" : i64[] in host number
  fsdp.state "mean" of @"blocks.1.bias" : f32[4]
  fsdp.state "rows" of @"blocks.1.bias" : f32[4, 1]
  fsdp.rule for [[@"blocks.0.weight"], [@"blocks.1.weight"]] {
    %0 = fsdp.get state "count" : f64
    %1 = fsdp.get presence "count" : i1
    %2 = fsdp.get setting "decay" : f64
    %3 = fsdp.get setting "rate" : f64
    %4 = fsdp.get setting "ticks" : f64
    %5 = fsdp.get presence "mean" : i1
    %6 = fsdp.get presence "rows" : i1
    %7 = fsdp.get weights : f32[4, 4]
    %8 = fsdp.get state "mean" : f32[4, 4]
    %9 = fsdp.get gradient : f32[4, 4]
    %10 = fsdp.get state "rows" : f32[4, 1]
    %11 = arith.constant 1.0 : f64
    %12 = arith.addf %0, %11 : f64
    %13 = arith.divf %11, %12 : f64
    %14 = arith.truncf %13 : f64 to f32
    %15 = arith.constant 0.5 : f64
    %16 = arith.truncf %15 : f64 to f32
    %17 = arith.cmpf olt, %14, %16 : f32
    %18 = arith.constant 1.0 : f64
    %19 = arith.truncf %18 : f64 to f32
    %20 = arith.subf %14, %19 : f32
    %21 = arith.select %17, %14, %20 : f32
    %22 = arith.addf %4, %11 : f64
    %23 = arith.divf %3, %22 : f64
    %24 = arith.andi %5, %6 : i1
    %25 = arith.constant true
    %26 = arith.xori %5, %25 : i1
    %27 = arith.xori %6, %25 : i1
    %28 = arith.andi %26, %27 : i1
    %29 = arith.select %1, %24, %28 : i1
    %30 = arith.constant 0.0 : f64
    %31 = arith.cmpf une, %22, %30 : f64
    %32 = arith.cmpf une, %12, %30 : f64
    %33 = arith.uitofp %17 : i1 to f64
    %34 = fsdp.upload %33 : f32[]
    %35 = compute.call "aten.ne.Scalar"(%34, 0.0) : (f32[]) -> i1[]
    %36 = compute.call "aten.where.self"(%35, %8, %9) {fsdp.pointwise} : (i1[], f32[4, 4], f32[4, 4]) -> f32[4, 4]
    %37 = compute.call "aten.sub.Tensor"(%9, %8) {fsdp.pointwise} : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
    %38 = arith.extf %21 : f32 to f64
    %39 = fsdp.upload %38 : f32[]
    %40 = compute.call "aten.mul.Tensor"(%37, %39) {fsdp.pointwise} : (f32[4, 4], f32[]) -> f32[4, 4]
    %41 = compute.call "aten.add.Tensor"(%36, %40) {fsdp.pointwise} : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
    %42 = arith.uitofp %1 : i1 to f64
    %43 = fsdp.upload %42 : f32[]
    %44 = compute.call "aten.ne.Scalar"(%43, 0.0) : (f32[]) -> i1[]
    %45 = arith.constant 1.0 : f64
    %46 = fsdp.upload %45 : f32[]
    %47 = compute.call "aten.where.self"(%44, %10, %46) {fsdp.pointwise} : (i1[], f32[4, 1], f32[]) -> f32[4, 1]
    %48 = fsdp.upload %2 : f32[]
    %49 = compute.call "aten.mul.Tensor"(%47, %48) {fsdp.pointwise} : (f32[4, 1], f32[]) -> f32[4, 1]
    %50 = compute.call "aten.mul.Tensor"(%9, %9) {fsdp.pointwise} : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
    %51 = compute.call "aten.sum.dim_IntList"(%50, [1], true) : (f32[4, 4]) -> f32[4, 1]
    %52 = compute.call "aten.add.Tensor"(%49, %51) {fsdp.pointwise} : (f32[4, 1], f32[4, 1]) -> f32[4, 1]
    %53 = compute.call "aten.sqrt"(%52) {fsdp.pointwise} : (f32[4, 1]) -> f32[4, 1]
    %54 = compute.call "aten.div.Tensor"(%41, %53) {fsdp.pointwise} : (f32[4, 4], f32[4, 1]) -> f32[4, 4]
    %55 = fsdp.upload %23 : f32[]
    %56 = compute.call "aten.mul.Tensor"(%54, %55) {fsdp.pointwise} : (f32[4, 4], f32[]) -> f32[4, 4]
    %57 = compute.call "aten.sub.Tensor"(%7, %56) {fsdp.pointwise} : (f32[4, 4], f32[4, 4]) -> f32[4, 4]
    fsdp.require %29, "the state of a parameter has other keys than Factored can give it"
    fsdp.require %31, "test_declared_state.py:52: a division by zero in step()"
    fsdp.require %32, "test_declared_state.py:49: a division by zero in step()"
    fsdp.set weights to %57 : f32[4, 4]
    fsdp.set state "count" to %12 : f64
    fsdp.set state "mean" to %41 : f32[4, 4]
    fsdp.set state "rows" to %52 : f32[4, 1]
  }
  fsdp.rule for [[@"blocks.0.bias"], [@"blocks.1.bias"]] {
    %0 = fsdp.get state "count" : f64
    %1 = fsdp.get presence "count" : i1
    %2 = fsdp.get setting "decay" : f64
    %3 = fsdp.get setting "rate" : f64
    %4 = fsdp.get setting "ticks" : f64
    %5 = fsdp.get presence "mean" : i1
    %6 = fsdp.get presence "rows" : i1
    %7 = fsdp.get weights : f32[4]
    %8 = fsdp.get state "mean" : f32[4]
    %9 = fsdp.get gradient : f32[4]
    %10 = fsdp.get state "rows" : f32[4, 1]
    %11 = arith.constant 1.0 : f64
    %12 = arith.addf %0, %11 : f64
    %13 = arith.divf %11, %12 : f64
    %14 = arith.truncf %13 : f64 to f32
    %15 = arith.constant 0.5 : f64
    %16 = arith.truncf %15 : f64 to f32
    %17 = arith.cmpf olt, %14, %16 : f32
    %18 = arith.constant 1.0 : f64
    %19 = arith.truncf %18 : f64 to f32
    %20 = arith.subf %14, %19 : f32
    %21 = arith.select %17, %14, %20 : f32
    %22 = arith.addf %4, %11 : f64
    %23 = arith.divf %3, %22 : f64
    %24 = arith.andi %5, %6 : i1
    %25 = arith.constant true
    %26 = arith.xori %5, %25 : i1
    %27 = arith.xori %6, %25 : i1
    %28 = arith.andi %26, %27 : i1
    %29 = arith.select %1, %24, %28 : i1
    %30 = arith.constant 0.0 : f64
    %31 = arith.cmpf une, %22, %30 : f64
    %32 = arith.cmpf une, %12, %30 : f64
    %33 = arith.uitofp %17 : i1 to f64
    %34 = fsdp.upload %33 : f32[]
    %35 = compute.call "aten.ne.Scalar"(%34, 0.0) : (f32[]) -> i1[]
    %36 = compute.call "aten.where.self"(%35, %8, %9) {fsdp.pointwise} : (i1[], f32[4], f32[4]) -> f32[4]
    %37 = compute.call "aten.sub.Tensor"(%9, %8) {fsdp.pointwise} : (f32[4], f32[4]) -> f32[4]
    %38 = arith.extf %21 : f32 to f64
    %39 = fsdp.upload %38 : f32[]
    %40 = compute.call "aten.mul.Tensor"(%37, %39) {fsdp.pointwise} : (f32[4], f32[]) -> f32[4]
    %41 = compute.call "aten.add.Tensor"(%36, %40) {fsdp.pointwise} : (f32[4], f32[4]) -> f32[4]
    %42 = compute.view %41 : f32[4] -> f32[4, 1]
    %43 = arith.uitofp %1 : i1 to f64
    %44 = fsdp.upload %43 : f32[]
    %45 = compute.call "aten.ne.Scalar"(%44, 0.0) : (f32[]) -> i1[]
    %46 = arith.constant 1.0 : f64
    %47 = fsdp.upload %46 : f32[]
    %48 = compute.call "aten.where.self"(%45, %10, %47) {fsdp.pointwise} : (i1[], f32[4, 1], f32[]) -> f32[4, 1]
    %49 = fsdp.upload %2 : f32[]
    %50 = compute.call "aten.mul.Tensor"(%48, %49) {fsdp.pointwise} : (f32[4, 1], f32[]) -> f32[4, 1]
    %51 = compute.view %9 : f32[4] -> f32[4, 1]
    %52 = compute.call "aten.mul.Tensor"(%51, %51) {fsdp.pointwise} : (f32[4, 1], f32[4, 1]) -> f32[4, 1]
    %53 = compute.call "aten.add.Tensor"(%50, %52) {fsdp.pointwise} : (f32[4, 1], f32[4, 1]) -> f32[4, 1]
    %54 = compute.call "aten.sqrt"(%53) {fsdp.pointwise} : (f32[4, 1]) -> f32[4, 1]
    %55 = compute.call "aten.div.Tensor"(%42, %54) {fsdp.pointwise} : (f32[4, 1], f32[4, 1]) -> f32[4, 1]
    %56 = compute.view %55 : f32[4, 1] -> f32[4]
    %57 = fsdp.upload %23 : f32[]
    %58 = compute.call "aten.mul.Tensor"(%56, %57) {fsdp.pointwise} : (f32[4], f32[]) -> f32[4]
    %59 = compute.call "aten.sub.Tensor"(%7, %58) {fsdp.pointwise} : (f32[4], f32[4]) -> f32[4]
    fsdp.require %29, "the state of a parameter has other keys than Factored can give it"
    fsdp.require %31, "test_declared_state.py:52: a division by zero in step()"
    fsdp.require %32, "test_declared_state.py:49: a division by zero in step()"
    fsdp.set weights to %59 : f32[4]
    fsdp.set state "count" to %12 : f64
    fsdp.set state "mean" to %41 : f32[4]
    fsdp.set state "rows" to %53 : f32[4, 1]
  }
  fsdp.rule for [[]] {
    %0 = fsdp.get setting "ticks" group 0 : f64
    %1 = arith.constant 1.0 : f64
    %2 = arith.addf %0, %1 : f64
    fsdp.set setting "ticks" group 0 to %2 : f64
  }
  fsdp.rule for [[@"embed.weight"]] {
    %0 = fsdp.get setting "momentum" : f64
    %1 = fsdp.get setting "weight_decay" : f64
    %2 = fsdp.get setting "alpha" : f64
    %3 = fsdp.get setting "eps" : f64
    %4 = fsdp.get setting "lr" : f64
    %5 = fsdp.get state "step" : f64
    %6 = fsdp.get presence "step" : i1
    %7 = fsdp.get presence "square_avg" : i1
    %8 = fsdp.get presence "momentum_buffer" : i1
    %9 = fsdp.get weights : f32[11, 4]
    %10 = fsdp.get state "momentum_buffer" : f32[11, 4]
    %11 = fsdp.get gradient : f32[11, 4]
    %12 = fsdp.get state "square_avg" : f32[11, 4]
    %13 = arith.constant 0.0 : f64
    %14 = arith.cmpf ogt, %0, %13 : f64
    %15 = arith.cmpf une, %1, %13 : f64
    %16 = arith.constant 1.0 : f64
    %17 = arith.subf %16, %2 : f64
    %18 = arith.negf %4 : f64
    %19 = arith.truncf %5 : f64 to f32
    %20 = arith.constant 1.0 : f64
    %21 = arith.truncf %20 : f64 to f32
    %22 = arith.addf %19, %21 : f32
    %23 = arith.extf %22 : f32 to f64
    %24 = arith.constant true
    %25 = arith.xori %7, %24 : i1
    %26 = arith.xori %8, %24 : i1
    %27 = arith.andi %25, %26 : i1
    %28 = arith.select %6, %7, %27 : i1
    %29 = arith.xori %14, %24 : i1
    %30 = arith.ori %8, %29 : i1
    %31 = arith.andi %7, %30 : i1
    %32 = arith.select %6, %31, %27 : i1
    %33 = fsdp.upload %0 : f32[]
    %34 = compute.call "aten.mul.Tensor"(%10, %33) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %35 = fsdp.upload %1 : f32[]
    %36 = compute.call "aten.mul.Tensor"(%9, %35) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %37 = compute.call "aten.add.Tensor"(%11, %36) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %38 = arith.uitofp %15 : i1 to f64
    %39 = fsdp.upload %38 : f32[]
    %40 = compute.call "aten.ne.Scalar"(%39, 0.0) : (f32[]) -> i1[]
    %41 = compute.call "aten.where.self"(%40, %37, %11) {fsdp.pointwise} : (i1[], f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %42 = fsdp.upload %2 : f32[]
    %43 = compute.call "aten.mul.Tensor"(%12, %42) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %44 = fsdp.upload %17 : f32[]
    %45 = compute.call "aten.mul.Tensor"(%41, %44) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %46 = compute.call "aten.mul.Tensor"(%45, %41) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %47 = compute.call "aten.add.Tensor"(%43, %46) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %48 = compute.call "aten.sqrt"(%47) {fsdp.pointwise} : (f32[11, 4]) -> f32[11, 4]
    %49 = fsdp.upload %3 : f32[]
    %50 = compute.call "aten.add.Tensor"(%48, %49) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %51 = compute.call "aten.div.Tensor"(%41, %50) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %52 = compute.call "aten.add.Tensor"(%34, %51) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %53 = fsdp.upload %18 : f32[]
    %54 = compute.call "aten.mul.Tensor"(%52, %53) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %55 = compute.call "aten.add.Tensor"(%9, %54) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    fsdp.only_if %14
    fsdp.require %28, "the state of a parameter has other keys than RMSprop can give it"
    fsdp.require %32, "torch/optim/rmsprop.py:139: step() raises KeyError: 'momentum_buffer'"
    fsdp.set weights to %55 : f32[11, 4]
    fsdp.set state "step" to %23 : f64
    fsdp.set state "square_avg" to %47 : f32[11, 4]
    fsdp.set state "momentum_buffer" to %52 : f32[11, 4]
  }
  fsdp.rule for [[@"embed.weight"]] {
    %0 = fsdp.get setting "momentum" : f64
    %1 = fsdp.get setting "weight_decay" : f64
    %2 = fsdp.get setting "lr" : f64
    %3 = fsdp.get setting "alpha" : f64
    %4 = fsdp.get setting "eps" : f64
    %5 = fsdp.get state "step" : f64
    %6 = fsdp.get presence "step" : i1
    %7 = fsdp.get presence "square_avg" : i1
    %8 = fsdp.get presence "momentum_buffer" : i1
    %9 = fsdp.get weights : f32[11, 4]
    %10 = fsdp.get gradient : f32[11, 4]
    %11 = fsdp.get state "square_avg" : f32[11, 4]
    %12 = arith.constant 0.0 : f64
    %13 = arith.cmpf ogt, %0, %12 : f64
    %14 = arith.constant true
    %15 = arith.xori %13, %14 : i1
    %16 = arith.cmpf une, %1, %12 : f64
    %17 = arith.negf %2 : f64
    %18 = arith.constant 1.0 : f64
    %19 = arith.subf %18, %3 : f64
    %20 = arith.truncf %5 : f64 to f32
    %21 = arith.constant 1.0 : f64
    %22 = arith.truncf %21 : f64 to f32
    %23 = arith.addf %20, %22 : f32
    %24 = arith.extf %23 : f32 to f64
    %25 = arith.xori %7, %14 : i1
    %26 = arith.xori %8, %14 : i1
    %27 = arith.andi %25, %26 : i1
    %28 = arith.select %6, %7, %27 : i1
    %29 = arith.ori %8, %15 : i1
    %30 = arith.andi %7, %29 : i1
    %31 = arith.select %6, %30, %27 : i1
    %32 = fsdp.upload %1 : f32[]
    %33 = compute.call "aten.mul.Tensor"(%9, %32) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %34 = compute.call "aten.add.Tensor"(%10, %33) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %35 = arith.uitofp %16 : i1 to f64
    %36 = fsdp.upload %35 : f32[]
    %37 = compute.call "aten.ne.Scalar"(%36, 0.0) : (f32[]) -> i1[]
    %38 = compute.call "aten.where.self"(%37, %34, %10) {fsdp.pointwise} : (i1[], f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %39 = fsdp.upload %17 : f32[]
    %40 = compute.call "aten.mul.Tensor"(%38, %39) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %41 = fsdp.upload %3 : f32[]
    %42 = compute.call "aten.mul.Tensor"(%11, %41) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %43 = fsdp.upload %19 : f32[]
    %44 = compute.call "aten.mul.Tensor"(%38, %43) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %45 = compute.call "aten.mul.Tensor"(%44, %38) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %46 = compute.call "aten.add.Tensor"(%42, %45) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %47 = compute.call "aten.sqrt"(%46) {fsdp.pointwise} : (f32[11, 4]) -> f32[11, 4]
    %48 = fsdp.upload %4 : f32[]
    %49 = compute.call "aten.add.Tensor"(%47, %48) {fsdp.pointwise} : (f32[11, 4], f32[]) -> f32[11, 4]
    %50 = compute.call "aten.div.Tensor"(%40, %49) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    %51 = compute.call "aten.add.Tensor"(%9, %50) {fsdp.pointwise} : (f32[11, 4], f32[11, 4]) -> f32[11, 4]
    fsdp.only_if %15
    fsdp.require %28, "the state of a parameter has other keys than RMSprop can give it"
    fsdp.require %31, "torch/optim/rmsprop.py:139: step() raises KeyError: 'momentum_buffer'"
    fsdp.set weights to %51 : f32[11, 4]
    fsdp.set state "step" to %24 : f64
    fsdp.set state "square_avg" to %46 : f32[11, 4]
  }
  fsdp.func "micro_batch" {
    %0 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %1 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %2 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %3 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %4 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %5 = fsdp.read_batch "ids" : i64[s0, 5]
    %6 = fsdp.read_buffer @"positions" : f32[5, 4]
    %7 = fsdp.read_batch "labels" : i64[s0, 5]
    %8 = fsdp.read_buffer @"calls" : i64[]
    %9 = compute.call "aten.add_.Tensor"(%8, 1) : (i64[]) -> i64[] loc(#loc0)
    %10 = compute.call "aten.embedding"(%0, %5) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc1)
    %11 = fsdp.read_buffer @"constant0" : f32[4]
    %12 = compute.call "aten.clone"(%11) : (f32[4]) -> f32[4] loc(#loc2)
    %13 = compute.call "aten.mul.Tensor"(%6, %12) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc2)
    %14 = compute.call "aten.add.Tensor"(%10, %13) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc2)
    %15 = compute.view %14 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc3)
    %16 = compute.view %1 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc3)
    %17 = compute.call "aten.addmm"(%2, %15, %16) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc3)
    %18 = compute.view %17 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %19 = compute.view %14 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %20, %21, %22 = compute.call "fsdpc.attention"(%18, %19, %19, none, 0.0, true, 0.5) random 806890856085106658 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %23 = compute.call "aten.add.Tensor"(%19, %20) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %24 = compute.view %23 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %25 = compute.view %3 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc5)
    %26 = compute.call "aten.addmm"(%4, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %28, %29, %30 = compute.call "fsdpc.attention"(%27, %23, %23, none, 0.0, true, 0.5) random 2665845779194558372 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %31 = compute.call "aten.add.Tensor"(%23, %28) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %32 = compute.view %31 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %33 = compute.view %0 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc6)
    %34 = compute.call "aten.mm"(%32, %33) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc6)
    %35 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc7)
    %36 = compute.view %7 : i64[s0, 5] -> i64[5 * s0] loc(#loc7)
    %37, %38 = compute.call "aten.nll_loss_forward"(%35, %36, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc7)
    %39 = compute.call "aten.ne.Scalar"(%36, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc7)
    %40 = compute.call "aten.sum"(%39) : (i1[5 * s0]) -> i64[] loc(#loc7)
    %41 = compute.call "aten._to_copy"(%37, f64) : (f32[]) -> f64[] loc(#loc8)
    %42 = compute.call "aten._to_copy"(%40, f64) : (i64[]) -> f64[] loc(#loc8)
    fsdp.tally "loss" sum %41 count %42
    fsdp.backward
    %43 = compute.call "aten.ones_like"(%41) : (f64[]) -> f64[] loc(#loc8)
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
    %62 = compute.view %61 : f32[1, 4] -> f32[4] loc(#loc8)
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
    %75 = compute.view %74 : f32[1, 4] -> f32[4] loc(#loc8)
    %76 = compute.view %71 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc3)
    %77 = compute.call "aten.add.Tensor"(%69, %76) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc3)
    %78 = compute.view %77 : f32[s0, 1, 5, 4] -> f32[s0, 5, 4] loc(#loc1)
    %79 = compute.call "aten.embedding_dense_backward"(%78, %5, 11, -1, false) : (f32[s0, 5, 4], i64[s0, 5]) -> f32[11, 4] loc(#loc1)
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
    %0 = fsdp.totals : f64[2]
    %1 = compute.view %0 : f64[2] -> f64[] loc(#loc8)
    %2 = compute.view %0 offset 1 : f64[2] -> f64[] loc(#loc8)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc8)
    fsdp.report %3 as "loss"
    fsdp.report %2 as "count"
    %squares = fsdp.optimizer_step count %2
    %norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]
    fsdp.report %norm as "grad_norm"
  }
  fsdp.func "micro_batch" evaluation {
    %0 = fsdp.read_parameter @"embed.weight" : f32[11, 4]
    %1 = fsdp.read_parameter @"blocks.0.weight" : f32[4, 4]
    %2 = fsdp.read_parameter @"blocks.0.bias" : f32[4]
    %3 = fsdp.read_parameter @"blocks.1.weight" : f32[4, 4]
    %4 = fsdp.read_parameter @"blocks.1.bias" : f32[4]
    %5 = fsdp.read_batch "ids" : i64[s0, 5]
    %6 = fsdp.read_buffer @"positions" : f32[5, 4]
    %7 = fsdp.read_batch "labels" : i64[s0, 5]
    %8 = fsdp.read_buffer @"calls" : i64[]
    %9 = compute.call "aten.add_.Tensor"(%8, 1) : (i64[]) -> i64[] loc(#loc0)
    %10 = compute.call "aten.embedding"(%0, %5) : (f32[11, 4], i64[s0, 5]) -> f32[s0, 5, 4] loc(#loc1)
    %11 = fsdp.read_buffer @"constant0" : f32[4]
    %12 = compute.call "aten.clone"(%11) : (f32[4]) -> f32[4] loc(#loc2)
    %13 = compute.call "aten.mul.Tensor"(%6, %12) : (f32[5, 4], f32[4]) -> f32[5, 4] loc(#loc2)
    %14 = compute.call "aten.add.Tensor"(%10, %13) : (f32[s0, 5, 4], f32[5, 4]) -> f32[s0, 5, 4] loc(#loc2)
    %15 = compute.view %14 : f32[s0, 5, 4] -> f32[5 * s0, 4] loc(#loc3)
    %16 = compute.view %1 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc3)
    %17 = compute.call "aten.addmm"(%2, %15, %16) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc3)
    %18 = compute.view %17 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %19 = compute.view %14 : f32[s0, 5, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %20, %21, %22 = compute.call "fsdpc.attention"(%18, %19, %19, none, 0.0, true, 0.5) random 806890856085106658 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %23 = compute.call "aten.add.Tensor"(%19, %20) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %24 = compute.view %23 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc5)
    %25 = compute.view %3 : f32[4, 4] -> f32[4, 4] strides [1, 4] loc(#loc5)
    %26 = compute.call "aten.addmm"(%4, %24, %25) : (f32[4], f32[5 * s0, 4], f32[4, 4] strides [1, 4]) -> f32[5 * s0, 4] loc(#loc5)
    %27 = compute.view %26 : f32[5 * s0, 4] -> f32[s0, 1, 5, 4] loc(#loc4)
    %28, %29, %30 = compute.call "fsdpc.attention"(%27, %23, %23, none, 0.0, true, 0.5) random 2665845779194558372 : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4], f32[s0, 1, 5], i64[] loc(#loc4)
    %31 = compute.call "aten.add.Tensor"(%23, %28) : (f32[s0, 1, 5, 4], f32[s0, 1, 5, 4]) -> f32[s0, 1, 5, 4] loc(#loc4)
    %32 = compute.view %31 : f32[s0, 1, 5, 4] -> f32[5 * s0, 4] loc(#loc6)
    %33 = compute.view %0 : f32[11, 4] -> f32[4, 11] strides [1, 4] loc(#loc6)
    %34 = compute.call "aten.mm"(%32, %33) : (f32[5 * s0, 4], f32[4, 11] strides [1, 4]) -> f32[5 * s0, 11] loc(#loc6)
    %35 = compute.call "aten._log_softmax"(%34, 1, false) : (f32[5 * s0, 11]) -> f32[5 * s0, 11] loc(#loc7)
    %36 = compute.view %7 : i64[s0, 5] -> i64[5 * s0] loc(#loc7)
    %37, %38 = compute.call "aten.nll_loss_forward"(%35, %36, none, 2, -100) : (f32[5 * s0, 11], i64[5 * s0]) -> f32[], f32[] loc(#loc7)
    %39 = compute.call "aten.ne.Scalar"(%36, -100) : (i64[5 * s0]) -> i1[5 * s0] loc(#loc7)
    %40 = compute.call "aten.sum"(%39) : (i1[5 * s0]) -> i64[] loc(#loc7)
    %41 = compute.call "aten._to_copy"(%37, f64) : (f32[]) -> f64[] loc(#loc8)
    %42 = compute.call "aten._to_copy"(%40, f64) : (i64[]) -> f64[] loc(#loc8)
    fsdp.tally "loss" sum %41 count %42
    %43 = compute.call "aten.clone"(%9, 0) : (i64[]) -> i64[] loc(#loc8)
    fsdp.write_buffer %43 to @"calls" : i64[]
  }
  fsdp.func "update" evaluation {
    %0 = fsdp.totals : f64[2]
    %1 = compute.view %0 : f64[2] -> f64[] loc(#loc8)
    %2 = compute.view %0 offset 1 : f64[2] -> f64[] loc(#loc8)
    %3 = compute.call "aten.div.Tensor"(%1, %2) : (f64[], f64[]) -> f64[] loc(#loc8)
    fsdp.report %3 as "loss"
    fsdp.report %2 as "count"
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
#loc0 = loc("test_formats.py":46:0)
#loc1 = loc("embed"("test_formats.py":47:0))
#loc2 = loc("test_formats.py":47:0)
#loc3 = loc("blocks.0"("test_formats.py":49:0))
#loc4 = loc("test_formats.py":49:0)
#loc5 = loc("blocks.1"("test_formats.py":49:0))
#loc6 = loc("head"("test_formats.py":50:0))
#loc7 = loc("test_formats.py":54:0)
#loc8 = loc(unknown)
#loc9 = loc("test_formats.py":50:0)
