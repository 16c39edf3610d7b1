// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

fsdp.func "f" {
  // expected-error @below {{must yield f64[2]}}
  %g = fsdp.read_guard : f32[2]
}

// -----

fsdp.func "update" {
  // expected-error @below {{must stand in "early_update"}}
  %squares = fsdp.applied_squares
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.func "f" {
  // expected-error @below {{which is no part of}}
  %w = fsdp.read weights @w : f32[5]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.func "f" {
  // expected-error @below {{which is no part of}}
  %w = fsdp.read rounded @w : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.state "t" of @w : f32[] in host
fsdp.func "f" {
  // expected-error @below {{reads what is not on the device}}
  %t = fsdp.read state @"w/t" : f32[]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.state "m" of @w : f32[4]
fsdp.func "f" {
  // expected-error @below {{has 1 states and 0 tensors}}
  %p = fsdp.state_gather [@"w/m"] : <>
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.state "m" of @w : f32[4]
fsdp.func "f" {
  // expected-error @below {{but @"w/m" is}}
  %p = fsdp.state_gather [@"w/m"] : <f32[16]>
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.state "m" of @w : f32[4]
fsdp.func "f" {
  %x = fsdp.scratch : f32[2]
  // expected-error @below {{but @"w/m" is}}
  fsdp.emit %x as @"w/m" : f32[2]
}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must store to an argument of its function}}
  fsdp.store %x to %x : f32[4]
}

// -----

// expected-error @below {{whose size the declared dimensions do not bound}}
fsdp.func "f" (%a: f32[s1]) {}

// -----

fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{refers to "f", which is no earlier function}}
  fsdp.invoke "f"(%x) : f32[4]
}

// -----

fsdp.func "g" (%a: f32[4]) {}
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{passes 2 tensors to a function that takes 1}}
  fsdp.invoke "g"(%x, %x) : f32[4], f32[4]
}

// -----

fsdp.func "g" (%a: f32[4]) {}
fsdp.func "f" {
  %x = fsdp.scratch : f32[3]
  // expected-error @below {{f32[3]>' for}}
  fsdp.invoke "g"(%x) : f32[3]
}

// -----

fsdp.func "g" parts_up_to 4 (%a: f32[s1]) {}
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must pass a split whose parts fit}}
  fsdp.invoke "g"(%x) part [16, 8, 0] : f32[4]
}

// -----

fsdp.func "g" parts_up_to 4 (%a: f32[s1]) {}
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{must pass a split whose parts fit}}
  fsdp.invoke "g"(%x) : f32[4]
}

// -----

fsdp.func "g" (%a: f32[4]) {}
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{names a rank, but no application}}
  fsdp.invoke "g"(%x) on 0 : f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{needs a mesh, and a whole, an application, a rank and a split for each part}}
  %p = fsdp.gather parts(%x) wholes(%x) for [] by [0] split [2, 0] : f32[4] -> f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  // expected-error @below {{names rank 2, but the mesh has 2}}
  %p = fsdp.gather parts(%x) wholes(%x) for [0] by [2] split [2, 0] : f32[4] -> f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 2]
fsdp.func "f" {
  %x = fsdp.scratch : f32[4]
  %y = fsdp.scratch : f32[16]
  // expected-error @below {{for parts of 8 elements of}}
  %p = fsdp.scatter parts(%x) wholes(%y) for [0] by [1] split [8, 0] : f32[4] -> f32[16]
}
