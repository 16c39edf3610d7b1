// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

compute.dim s0 from 0 to 8 computed
// expected-error @below {{must come before the computed ones}}
compute.dim s1 from 1 to 8

// -----

// expected-error @below {{has the step 4, but}}
compute.dim s0 from 0 to 6 step 4

// -----

// expected-error @below {{has the step 2, but is computed}}
compute.dim s0 from 0 to 6 step 2 computed

// -----

compute.dim s0 from 0 to 8 computed
// expected-error @below {{has the size s0, which is computed}}
fsdp.input "x" : f32[s0]

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{binds s1, which is no size of a result}}
  %i = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s0, 1]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{returns one integer, but binds 2 dimensions}}
  compute.call "aten._local_scalar_dense"(%mask) binds [s1, s1] : (i1[s0])
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{binds s0, which is no computed dimension}}
  %i = compute.call "aten.nonzero"(%mask) binds [s0] : (i1[s0]) -> i64[s0, 1]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-note @below {{first here}}
  %i = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
  // expected-error @below {{binds s1 again}}
  %j = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{needs s1, which no earlier call binds}}
  %zeros = compute.call "aten.zeros"([size(s1)]) : () -> f32[s1]
  %i = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{needs s1, which no earlier call binds}}
  %any = compute.call "aten.any"(%mask) if s1 : (i1[s0]) -> i1[]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.parameter @w : f32[] group 0
fsdp.func "f" {
  %w = fsdp.read_parameter @w : f32[]
  // expected-error @below {{has an argument that the declared dimensions do not bound}}
  fsdp.gradient %w of @w if s2 : f32[]
}

// -----

compute.dim s0 from 1 to 8
compute.dim s1 from 0 to 8 computed
fsdp.input "mask" : i1[s0]
fsdp.func "f" {
  %mask = fsdp.read_batch "mask" : i1[s0]
  // expected-error @below {{needs a list for `parts`}}
  compute.call "fsdpc.check"(%mask, "no") : (i1[s0])
}
