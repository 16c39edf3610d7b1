// RUN: fsdp-opt %s --fsdp-verify-schedule --allow-unregistered-dialect --split-input-file --verify-diagnostics

// A correct schedule, of which the cases below each break one rule.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
  fsdp.reshard %whole : f32[16]
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
}

// -----

// The optimizer reads a gradient shard before its reduction's wait.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{that starts here}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{touches the stored gradient of @s before the wait for 'fsdp.reduce_scatter'}}
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
  fsdp.wait %r : <>
}

// -----

// The optimizer changes a shard that other ranks may still be gathering.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  // expected-note @below {{that starts here}}
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{touches the stored weights of @s before the wait for 'fsdp.all_gather'}}
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
  fsdp.wait %p : <>
  fsdp.reshard %whole : f32[16]
}

// -----

// A buffer is read while its reduction is in flight.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{that starts here}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  // expected-error @below {{touches a buffer before the wait for 'fsdp.reduce_scatter'}}
  %x = compute.call "aten.neg"(%g) at [64] : (f32[16]) -> f32[16]
  fsdp.wait %r : <>
}

// -----

// No wait at all.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  // expected-error @below {{must be waited for exactly once}}
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
}

// -----

// Two waits.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  // expected-error @below {{must be waited for exactly once}}
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
  fsdp.wait %p : <>
}

// -----

// A use after reshard, through a view that was made before it.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
  %w = fsdp.parameter_view @w in %whole : f32[16] -> f32[16]
  // expected-note @below {{resharded here}}
  fsdp.reshard %whole : f32[16]
  // expected-error @below {{uses @s after its reshard}}
  %x = compute.call "aten.neg"(%w) at [64] : (f32[16]) -> f32[16]
}

// -----

// Two reshards.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
  // expected-note @below {{resharded here}}
  fsdp.reshard %whole : f32[16]
  // expected-error @below {{uses @s after its reshard}}
  fsdp.reshard %whole : f32[16]
}

// -----

// No reshard.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  // expected-error @below {{holds @s, which is never resharded}}
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
}

// -----

// A result overlaps its input.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  // expected-note @below {{that buffer starts here}}
  %a = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
  // expected-error @below {{takes bytes 32 to 96, which overlap the live buffer at 0 to 64}}
  %b = compute.call "aten.neg"(%a) at [32] : (f32[16]) -> f32[16]
}

// -----

// Compute uses memory that the gather stream is already filling.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  // expected-note @below {{that buffer starts here}}
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  // expected-error @below {{overlap the live buffer}}
  %x = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
  fsdp.wait %p : <>
  fsdp.reshard %whole : f32[16]
}

// -----

// Compute uses memory that the reduce stream is still reading.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  // expected-note @below {{that buffer starts here}}
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  // expected-error @below {{overlap the live buffer}}
  %x = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
  fsdp.wait %r : <>
}

// -----

// The buffers are apart for the smallest batch only.
fsdp.mesh [replica = 1, shard = 1]
compute.dim s0 from 1 to 32
fsdp.func "f" arena 1024 {
  // expected-note @below {{that buffer starts here}}
  %a = compute.call "aten.ones"([size(s0)]) at [0] : () -> f32[s0]
  // expected-error @below {{overlap the live buffer at 0 to 128}}
  %b = compute.call "aten.neg"(%a) at [64] : (f32[s0]) -> f32[s0]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "f" arena 1024 {
  // expected-error @below {{needs 64 bytes at 1000, outside the arena of 1024}}
  %a = compute.call "aten.ones"([16]) at [1000] : () -> f32[16]
}

// -----

fsdp.mesh [replica = 1, shard = 1]
// expected-error @below {{has no arena}}
fsdp.func "f" {
  fsdp.backward
}

// -----

// A gradient outside any gradient buffer.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %g = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
  // expected-error @below {{so it is never reduced}}
  fsdp.gradient %g of @w : f32[16]
}

// -----

// A gradient that nothing writes.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  // expected-error @below {{is not computed}}
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
}

// -----

// A gradient that is not reduced.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  // expected-error @below {{holds a gradient of @s that is never reduced}}
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
}

// -----

// A gradient that is reduced twice.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{the first is here}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  %r2.shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{reduces @s a second time}}
  %r2 = fsdp.reduce_scatter %buffer to %r2.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r2 : <>
}

// -----

// A gradient that comes too late for its reduction.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{reduced here}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  // expected-error @below {{is computed after its buffer is reduced}}
  fsdp.gradient %place of @w : f32[16]
}

// -----

// Two gradients of one parameter.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  // expected-note @below {{the first is here}}
  fsdp.gradient %place of @w : f32[16]
  // expected-error @below {{is the second gradient of @w}}
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
}

// -----

// A second buffer would overwrite the first one's sum.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  %other = fsdp.gradient_buffer @s at [0] : f32[16]
  %r2.shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{takes a micro-batch's gradient of @s a second time}}
  %r2 = fsdp.reduce_scatter %other to %r2.shard over [shard] adding [middle, last] : f32[16] -> f32[16]
  fsdp.wait %r2 : <>
}

// -----

// Something other than the gradient buffer is reduced.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{what is not its gradient buffer}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
}

// -----

// A reduced gradient that no step applies.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{which no optimizer step updates}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
}

// -----

// A step without a gradient.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{updates @s, which has no reduced gradient left to apply}}
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
}

// -----

// A step that still covers whole parameters.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{is not sharded}}
  %squares = fsdp.optimizer_step count %n at [576]
}

// -----

// A collective that only some ranks may reach.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-note @below {{ranks may take different paths here}}
  "test.if"(%n) ({
    // expected-error @below {{the order of collectives could differ between ranks}}
    %p = fsdp.all_reduce %n over [shard] at [0] : f64[]
    %sum = fsdp.wait %p : <f64[]>
  }, {}) : (!compute.tensor<f64[]>) -> ()
}

// -----

// Two streams would reach one communicator in either order.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  // expected-note @below {{this one is still in flight}}
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  %q.shard = fsdp.read weights @s : f32[16]
  %again = fsdp.weight_buffer @s at [64] : f32[16]
  // expected-error @below {{their order could differ between ranks}}
  %q = fsdp.all_gather %q.shard to %again over [shard] on reduce : f32[16] -> f32[16]
  fsdp.wait %p : <>
  fsdp.wait %q : <>
}

// -----

// The ranks of a pool have one batch, but those along `expert` do not.
fsdp.mesh [replica = 1, shard = 1, expert = 2]
compute.dim s0 from 1 to 4
fsdp.func "f" arena 1024 {
  %x = compute.call "aten.ones"([1, size(s0)]) at [0] : () -> f32[1, s0]
  // expected-error @below {{has a size that depends on the batch}}
  %p = fsdp.shuffle %x over "expert" joins 0 at [64] : f32[1, s0] -> <f32[2, s0]>
  %all = fsdp.wait %p : <f32[2, s0]>
}

// -----

// Each rank's batch has its own size.
fsdp.mesh [replica = 1, shard = 1]
compute.dim s0 from 1 to 4
fsdp.func "f" arena 1024 {
  %x = compute.call "aten.ones"([size(s0)]) at [0] : () -> f64[s0]
  // expected-error @below {{has a size that depends on the batch}}
  %p = fsdp.all_reduce %x over [shard] at [64] : f64[s0]
  %sum = fsdp.wait %p : <f64[s0]>
}

// -----

// expected-error @below {{is in no segment}}
fsdp.parameter @w : f32[16] group 0

// -----

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 2]
// expected-error @below {{is not padded for the mesh}}
fsdp.segment @s : f32[16] holds [@w] at [0] shards 4

// -----

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
// expected-error @below {{holds @w, which another segment holds too}}
fsdp.segment @t : f32[16] holds [@w] at [0] shards 1

// -----

// Each replica would follow its own gradient.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 2, shard = 2]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" arena 1024 {
  // expected-error @below {{that is never summed over "replica"}}
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %p.shard = fsdp.read gradient @s : f32[8]
  %p = fsdp.reduce_scatter %buffer to %p.shard over [shard] adding [middle, last] : f32[16] -> f32[8]
  fsdp.wait %p : <>
}

// -----

// Each rank would go on with stale copies of the other shards.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 2] resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{which the other ranks' resident weights never get}}
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
}

// -----

// Resident weights are read while they are being replaced.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 2] resident
fsdp.segment @s : f32[16] holds [@w] at [0] shards 2
fsdp.func "f" arena 1024 {
  %whole = fsdp.resident weights @s : f32[16]
  %shard = fsdp.read weights @s : f32[8]
  // expected-note @below {{that starts here}}
  %p = fsdp.all_gather %shard to %whole over [shard] on gather : f32[8] -> f32[16]
  // expected-error @below {{touches the stored weights of @s before the wait}}
  %x = compute.call "aten.neg"(%whole) at [0] : (f32[16]) -> f32[16]
  fsdp.wait %p : <>
}

// -----

// One of the two ways to end a step drops a gradient.
fsdp.parameter @w : f32[4, 4] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "micro_batch" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[4, 4]
  %g = compute.call "aten.ones"([4, 4]) into(%place) at [-1] : () -> f32[4, 4]
  fsdp.gradient %place of @w : f32[4, 4]
  %p.shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{reduces @s, which no optimizer step updates}}
  %p = fsdp.reduce_scatter %buffer to %p.shard over [shard] adding [middle, last] : f32[16] -> f32[16]
  fsdp.wait %p : <>
}
fsdp.func "update" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  %squares = fsdp.optimizer_step of [@s] count %n scaled_by %n at [576]
}
fsdp.func "guarded_update" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  %squares = fsdp.optimizer_step of [] count %n scaled_by %n at [576]
}

// -----

// The norm is taken of gradients that are still being summed.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 2, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %p.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{that starts here}}
  %p = fsdp.reduce_scatter %buffer to %p.shard over [shard] adding [middle, last] on reduce : f32[16] -> f32[16]
  // expected-error @below {{touches the stored gradient of @s before the wait}}
  %squares = fsdp.gradient_squares of [@s] scaled_by %n at [576]
  fsdp.wait %p : <>
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.func "f" arena 1024 {
  %a = compute.call "aten.ones"([4, 4]) at [0] : () -> f32[4, 4]
  %x = compute.call "aten.ones"([4, 4]) at [64] : () -> f32[4, 4]
  // expected-note @below {{overwritten here}}
  %b = compute.call "fsdpc.add_product"(%a, %x, %x) into(%a) at [-1] : (f32[4, 4], f32[4, 4], f32[4, 4]) -> f32[4, 4]
  // expected-error @below {{reads a tensor that has been overwritten}}
  %c = compute.call "aten.neg"(%a) at [128] : (f32[4, 4]) -> f32[4, 4]
}

// -----

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  fsdp.allow_updates
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{by this reduction}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] updating on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  %p.shard = fsdp.read weights @s : f32[16]
  %whole = fsdp.weight_buffer @s at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] on gather : f32[16] -> f32[16]
  // expected-error @below {{waits for @s, whose shards may have been updated}}
  fsdp.wait %p : <>
  fsdp.reshard %whole : f32[16]
}

// -----

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %place = fsdp.parameter_view @w in %buffer : f32[16] -> f32[16]
  %g = compute.call "aten.ones"([16]) into(%place) : () -> f32[16]
  fsdp.gradient %place of @w : f32[16]
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{this is on the wrong side}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] updating on reduce : f32[16] -> f32[16]
  fsdp.wait %r : <>
  // expected-error @below {{must come after the tallies and before the reductions}}
  fsdp.allow_updates
}

// -----

fsdp.mesh [replica = 2, shard = 1]
fsdp.func "f" arena 0 {
  // expected-error @below {{needs a mesh without replicas or resident weights}}
  fsdp.allow_updates
}

// -----

fsdp.mesh [replica = 1, shard = 1]
fsdp.budget 1000 fixed 500 workspace 400 smallest 0
// expected-error @below {{has an arena of 128 bytes, but the budget leaves 100}}
fsdp.func "f" arena 128 {
}

// -----

fsdp.parameter @w : f32[16] frozen
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %p.shard = fsdp.read weights @s : f32[16]
  // expected-note @below {{that buffer starts here}}
  %whole = fsdp.weight_buffer @s kept at [0] : f32[16]
  %p = fsdp.all_gather %p.shard to %whole over [shard] when [only, first] on gather : f32[16] -> f32[16]
  fsdp.wait %p : <>
  fsdp.reshard %whole : f32[16]
  // expected-error @below {{takes bytes 0 to 64, which overlap the live buffer at 0 to 64}}
  %x = compute.call "aten.ones"([16]) at [0] : () -> f32[16]
}

// -----

// An early update rewrites the rounded copy that backward still reads.
fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1 rounded
fsdp.func "f" arena 1024 {
  %whole = fsdp.resident rounded @s : bf16[16]
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  fsdp.allow_updates
  %r.shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{by this reduction}}
  %r = fsdp.reduce_scatter %buffer to %r.shard over [shard] adding [middle, last] updating on reduce : f32[16] -> f32[16]
  // expected-error @below {{reads @s, whose shards may have been updated}}
  %x = compute.call "aten.neg"(%whole) at [64] : (bf16[16]) -> bf16[16]
  fsdp.wait %r : <>
}

// -----

// The runtime would end an early step with a function that the program lacks.
fsdp.mesh [replica = 1, shard = 1]
fsdp.func "micro_batch" arena 0 {
  // expected-error @below {{needs a function "early_update" to end its steps}}
  fsdp.allow_updates
}
fsdp.func "update" arena 0 {
}

// -----

// The step would be applied twice.
fsdp.mesh [replica = 1, shard = 1]
fsdp.func "micro_batch" arena 0 {
  fsdp.allow_updates
}
fsdp.func "early_update" arena 1024 {
  %n = compute.call "aten.ones"([]) at [512] : () -> f64[]
  // expected-error @below {{reads gradient shards, but a step that updates early stores none}}
  %squares = fsdp.optimizer_step of [] count %n scaled_by %n at [576]
}

// -----

fsdp.parameter @w : f32[16] group 0
fsdp.mesh [replica = 1, shard = 1]
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1
fsdp.func "f" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %shard = fsdp.read gradient @s : f32[16]
  // expected-note @below {{here}}
  %r = fsdp.reduce_scatter %buffer to %shard over [shard] adding [middle, last] : f32[16] -> f32[16]
  fsdp.wait %r : <>
}
fsdp.func "g" arena 1024 {
  %buffer = fsdp.gradient_buffer @s at [0] : f32[16]
  %shard = fsdp.read gradient @s : f32[16]
  // expected-error @below {{reduces @s, as another function does}}
  %r = fsdp.reduce_scatter %buffer to %shard over [shard] adding [middle, last] : f32[16] -> f32[16]
  fsdp.wait %r : <>
}
