// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{declares s1 where s0 comes next}}
compute.dim s1 from 1 to 2

// -----

// expected-error @below {{has the range 3 to 2}}
compute.dim s0 from 3 to 2

// -----

// expected-error @below {{has the range -1 to 2}}
compute.dim s0 from -1 to 2

// -----

// expected-error @below {{expected a dimension's name}}
compute.dim batch from 1 to 2

// -----

// expected-error @below {{tensors cannot hold}}
fsdp.buffer @b : i7[2]

// -----

// expected-error @below {{2 sizes but 1 strides}}
fsdp.buffer @b : f32[2, 2] strides [1]

// -----

// expected-error @below {{negative size or stride -2}}
fsdp.buffer @b : f32[-2]

// -----

fsdp.func "f" {
  // expected-error @below {{to an operator}}
  compute.call "op"({}) : ()
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{has 1 inputs, but places for 0}}
  "compute.call"(%x) <{callee = "op", arguments = [], operandSegmentSizes = array<i32: 1, 0>}> : (!compute.tensor<f32[4]>) -> ()
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{has 1 destinations for 0 results}}
  "compute.call"(%x) <{callee = "op", arguments = [], operandSegmentSizes = array<i32: 0, 1>}> : (!compute.tensor<f32[4]>) -> ()
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{has no result 0 of its destination's type}}
  %y = "compute.call"(%x) <{callee = "op", arguments = [], destinationResults = array<i64: 0>, operandSegmentSizes = array<i32: 0, 1>}> : (!compute.tensor<f32[4]>) -> !compute.tensor<f32[5]>
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{there is no result for this destination}}
  %y = compute.call "op"() into(_, %x) : () -> f32[4]
}

// -----

fsdp.func "f" {
  // expected-error @below {{the declared dimensions do not bound}}
  %x = compute.call "op"() : () -> f32[s0]
}

// -----

compute.dim s0 from 1 to 4
fsdp.func "f" {
  // expected-error @below {{the declared dimensions do not bound}}
  %x = compute.call "op"() : () -> f32[8 floordiv (s0 - 1)]
}

// -----

fsdp.func "f" {
  // expected-error @below {{the declared dimensions do not bound}}
  %x = compute.call "op"() : () -> f32[4294967296, 4294967296]
}

// -----

fsdp.func "f" {
  // expected-error @below {{has an argument that the declared dimensions do not bound}}
  compute.call "op"([size(s0)]) : ()
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{has an offset that the declared dimensions do not bound}}
  %v = compute.view %x offset s0 : f32[4] -> f32[1]
}

// -----

fsdp.func "f" {
  %x = compute.call "aten.zeros"([4]) : () -> f32[4]
  // expected-error @below {{covers bytes 8 to 20 of a source that has 16}}
  %v = compute.view %x offset 2 : f32[4] -> f32[3]
}
