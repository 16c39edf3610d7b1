// RUN: fsdp-opt %s --fsdp-select-variant | FileCheck %s --check-prefix=PLAIN --implicit-check-not=fsdp.func
// RUN: fsdp-opt %s --fsdp-select-variant=precision=bf16 -o %t
// RUN: FileCheck %s --check-prefix=BF16 --implicit-check-not=fsdp.func < %t
// What is left is the default.
// RUN: fsdp-opt %t --fsdp-select-variant | diff - %t
// RUN: fsdp-opt %s --fsdp-select-variant=evaluation | FileCheck %s --check-prefix=EVAL --implicit-check-not=fsdp.func
// RUN: not fsdp-opt %s --fsdp-select-variant="precision=bf16 evaluation" 2>&1 | FileCheck %s --check-prefix=ABSENT
// RUN: not fsdp-opt %s --fsdp-select-variant=precision=fp8 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: fsdp-opt %s --fsdp-select-variant=precision=bf16-params | FileCheck %s --check-prefix=PARAMS --implicit-check-not=fsdp.func
// RUN: not fsdp-opt %t --fsdp-select-variant=precision=bf16-params 2>&1 | FileCheck %s --check-prefix=REMEDY

// PLAIN: fsdp.func "micro_batch" {
// PLAIN: fsdp.func "gather_weights" {
// BF16: fsdp.func "micro_batch" bf16 {
// BF16: fsdp.func "gather_weights" {
// PARAMS: fsdp.func "micro_batch" bf16_params {
// PARAMS: fsdp.func "gather_weights" {
// REMEDY: without a graph for training in bf16-params; export it with precision="bf16-params"
// EVAL: fsdp.func "micro_batch" evaluation {
// ABSENT: exported without a graph for evaluation in bf16
// UNKNOWN: must be fp32, bf16 or bf16-params, not 'fp8'

fsdp.parameter @w : f32[2] group 0
fsdp.func "micro_batch" { fsdp.backward }
fsdp.func "micro_batch" bf16 { fsdp.backward }
fsdp.func "micro_batch" bf16_params { fsdp.backward }
fsdp.func "micro_batch" evaluation { %w = fsdp.read_parameter @w : f32[2] }
fsdp.func "gather_weights" { %w = fsdp.read_parameter @w : f32[2] }
