// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

fsdp.func "f" {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  // expected-error @below {{must be the last op of its function}}
  fsdp.return %a : f32[4]
  %b = compute.call "aten.ones"([4]) : () -> f32[4]
}

// -----

fsdp.func "f" {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  // expected-error @below {{has 2 names for 1 results}}
  fsdp.return %a named ["a", "b"] : f32[4]
}

// -----

fsdp.func "f" {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  // expected-error @below {{has the name "a", which is empty or not unique}}
  fsdp.return %a, %a named ["a", "a"] : f32[4], f32[4]
}

// -----

fsdp.func "f" {
  %a = compute.call "aten.ones"([2, 2]) : () -> f32[2, 2] strides [1, 2]
  // expected-error @below {{names the result "a", which is not row-major}}
  fsdp.return %a named ["a"] : f32[2, 2] strides [1, 2]
}

// -----

fsdp.func "callee" (%x: f32[4]) {
  %a = compute.call "aten.neg"(%x) : (f32[4]) -> f32[4]
  fsdp.return %a : f32[4]
}
fsdp.func "caller" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{runs a function that has results}}
  fsdp.invoke "callee"(%x) : f32[4]
}
