// RUN: fsdp-opt %s --fsdp-verify-schedule --split-input-file --verify-diagnostics

// A correct pair, of which the cases below each break one rule. A result needs no place in the arena, even if a second
// call has added to it in place.
fsdp.mesh [replica = 1, shard = 1]
fsdp.buffer @fixed : f32[] constant = "0x0000803F"
fsdp.func "forward" arena 0 {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  %b = compute.call "aten.neg"(%a) into(%a) : (f32[4]) -> f32[4]
  fsdp.return %b : f32[4]
}
fsdp.func "backward" arena 0 (%gradient: f64[], %saved: f32[4]) {
  %fixed = fsdp.read_buffer @fixed : f32[]
  fsdp.tally "loss" sum %gradient count %gradient
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.input "x" : f32[4]
fsdp.func "f" arena 0 {
  %x = fsdp.read_batch "x" : f32[4]
  // expected-error @below {{result 0 is not all of a call's own storage, so it needs a copy}}
  fsdp.return %x : f32[4]
}

// -----

// The call that provides the storage would write beyond the result's memory.
fsdp.mesh [replica = 1, shard = 1]
fsdp.func "f" arena 0 {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  %half = compute.view %a : f32[4] -> f32[2]
  %b = compute.call "aten.ones"([2]) into(%half) : () -> f32[2]
  // expected-error @below {{result 0 is not all of a call's own storage}}
  fsdp.return %b : f32[2]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "f" arena 0 {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  // expected-error @below {{results 0 and 1 share their storage}}
  fsdp.return %a, %a : f32[4], f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
// expected-error @below {{needs both a "forward" and a "backward"}}
fsdp.func "backward" arena 0 (%gradient: f64[]) {
}

// -----

fsdp.mesh [replica = 1, shard = 1]
// expected-error @below {{must take no arguments}}
fsdp.func "forward" arena 0 (%x: f32[4]) {
}
fsdp.func "backward" arena 0 (%gradient: f64[]) {
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "forward" arena 0 {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  fsdp.return %a : f32[4]
}
// expected-error @below {{must take f64[] and then the 1 results of "forward", and return nothing}}
fsdp.func "backward" arena 0 (%gradient: f64[], %saved: f32[8]) {
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "forward" arena 64 {
  %a = compute.call "aten.ones"([]) at [0] : () -> f64[]
  // expected-error @below {{adds to the step, but stands in "forward", which no backward need follow}}
  fsdp.tally "loss" sum %a count %a
}
fsdp.func "backward" arena 0 (%gradient: f64[]) {
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.input "x" : f32[4]
fsdp.func "forward" arena 0 {
}
fsdp.func "backward" arena 0 (%gradient: f64[]) {
  // expected-error @below {{stands in "backward", but another forward may have changed its tensor}}
  %x = fsdp.read_batch "x" : f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.buffer @mean : f32[4]
fsdp.func "forward" arena 0 {
}
fsdp.func "backward" arena 0 (%gradient: f64[]) {
  // expected-error @below {{another forward may have changed its tensor}}
  %mean = fsdp.read_buffer @mean : f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "forward" arena 0 {
  %a = compute.call "aten.ones"([4]) : () -> f32[4]
  fsdp.return %a : f32[4]
}
fsdp.func "backward" arena 0 (%gradient: f64[], %saved: f32[4]) {
  // expected-error @below {{overwrites a saved tensor, which a second backward would read}}
  %a = compute.call "aten.neg"(%saved) into(%saved) : (f32[4]) -> f32[4]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
// expected-error @below {{needs a "call_forward"}}
fsdp.func "call_backward" arena 0 (%gradient: f32[4]) {
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "call_forward" arena 0 {
  %output = compute.call "aten.ones"([4]) : () -> f32[4]
  %saved = compute.call "aten.ones"([8]) : () -> f32[8]
  fsdp.return %output, %saved named ["y"] : f32[4], f32[8]
}
// expected-error @below {{must take gradients and then the 1 results of "call_forward" that have no name}}
fsdp.func "call_backward" arena 0 (%gradient: f32[4], %saved: f32[4]) {
}
