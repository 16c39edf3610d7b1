// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{has format version 99, but this release of fsdpc reads versions 1 to 4}}
fsdp.format version 99
fsdp.something_new

// -----

// expected-note @below {{the first is here}}
fsdp.input "x" : f32[2]
// expected-error @below {{is declared twice}}
fsdp.input "x" : f32[3]

// -----

// expected-error @below {{must be row-major}}
fsdp.input "x" : f32[2, 2] strides [1, 2]

// -----

compute.dim s0 from 1 to 4
// expected-error @below {{each size a constant or one dimension}}
fsdp.input "x" : f32[s0 + 1]

// -----

// expected-error @below {{do not bound}}
fsdp.input "x" : f32[s0]

// -----

// expected-error @below {{indexes a table, but holds 'f32'}}
fsdp.input "x" : f32[2] indexes 5

// -----

// expected-error @below {{only real numbers can be trained}}
fsdp.parameter @w : i32[2] group 0

// -----

// expected-error @below {{belongs to a frozen model, but has an optimizer group}}
fsdp.parameter @w : f32[2] of "teacher" group 0 frozen

// -----

// expected-error @below {{is not frozen, but has no optimizer group}}
fsdp.parameter @w : f32[2]
fsdp.optimizer "sgd" [{lr = 0.1}]

// -----

// expected-error @below {{is in group 1, but the optimizer has 1}}
fsdp.parameter @w : f32[2] group 1
fsdp.optimizer adamw [{lr = 0.1, beta1 = 0.9, beta2 = 0.99, eps = 1.0e-8, weight_decay = 0.0}]

// -----

// expected-error @below {{needs a norm that is finite and above 0}}
fsdp.guard max_grad_norm 0.0

// -----

// expected-note @below {{the first is here}}
fsdp.guard skip_nonfinite
// expected-error @below {{is declared twice}}
fsdp.guard max_grad_norm 1.0

// -----

fsdp.func "f" {
^bb0:
}
// expected-note @below {{the first is here}}
fsdp.func "f" bf16 {
^bb0:
}
// expected-error @below {{is declared twice}}
fsdp.func "f" bf16 {
^bb0:
}

// -----

// expected-error @below {{is a constant without a value}}
fsdp.buffer @b : f32[1] constant

// -----

// expected-error @below {{8 hexadecimal digits}}
fsdp.buffer @b : f32[1] = "0x00"

// -----

// expected-error @below {{8 hexadecimal digits}}
fsdp.buffer @b : f32[1] = "0x0000000G"

// -----

// expected-error @below {{needs at least one rank}}
fsdp.mesh [replica = 0, shard = 0]

// -----

// expected-note @below {{the first is here}}
fsdp.mesh [replica = 1, shard = 2]
// expected-error @below {{is declared twice}}
fsdp.mesh [replica = 1, shard = 2]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{must be one-dimensional}}
fsdp.segment @s : f32[2, 5] holds [@w] at [0]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{has 1 parameters but 2 offsets}}
fsdp.segment @s : f32[10] holds [@w] at [0, 5]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{needs at least one shard}}
fsdp.segment @s : f32[10] holds [@w] at [0] shards 0

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{holds 10 elements; 4 shards need 12}}
fsdp.segment @s : f32[10] holds [@w] at [0] shards 4

// -----

// expected-error @below {{holds @w, which is not a parameter}}
fsdp.segment @s : f32[10] holds [@w] at [0]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{cannot hold @w, which is 'f32'}}
fsdp.segment @s : f16[10] holds [@w] at [0]

// -----

fsdp.parameter @w : f32[10] group 0
fsdp.parameter @b : f32[2] group 0
// expected-error @below {{puts @b at 8, but the elements before 10 are taken}}
fsdp.segment @s : f32[16] holds [@w, @b] at [0, 8]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{has 12 elements, but @w ends at 14}}
fsdp.segment @s : f32[12] holds [@w] at [4]

// -----

// expected-note @below {{the first is here}}
fsdp.func "f" {
  fsdp.backward
}
// expected-error @below {{is declared twice}}
fsdp.func "f" {
  fsdp.backward
}

// -----

// expected-error @below {{must have the axes replica and shard, in this order}}
fsdp.mesh [shard = 2, replica = 2]

// -----

// expected-error @below {{and at most 1048576 in all}}
fsdp.mesh [replica = 4294967296, shard = 4294967296]

// -----

fsdp.parameter @w : f32[10] group 0
// expected-error @below {{must hold one parameter, from its start}}
fsdp.segment @s : f32[12] holds [@w] at [2] by_rows

// -----

// expected-note @below {{the first is here}}
fsdp.attachment "a" = ""
// expected-error @below {{is declared twice}}
fsdp.attachment "a" = ""

// -----

// expected-error @below {{refers to @w, which is no parameter or buffer}}
fsdp.source @w from ["a"] at [0]

// -----

fsdp.buffer @b : f32[4]
// expected-error @below {{needs an offset for each key, rising from 0 to at most 4}}
fsdp.source @b from ["a", "b"] at [0, 5]

// -----

// expected-error @below {{has the negative size -1}}
fsdp.budget 10 fixed -1 workspace 0 smallest 0

// -----

// expected-note @below {{the first is here}}
fsdp.budget 10 fixed 1 workspace 0 smallest 0
// expected-error @below {{is declared twice}}
fsdp.budget 10 fixed 1 workspace 0 smallest 0

// -----

// expected-error @below {{the batch cannot be divided among 3 ranks: the loss is a root}}
fsdp.indivisible "the loss is a root"
fsdp.mesh [replica = 1, shard = 3]

// -----

fsdp.parameter @w : bf16[16] frozen
// expected-error @below {{keeps a rounded copy, so it must be f32}}
fsdp.segment @s : bf16[16] holds [@w] at [0] rounded

// -----

// expected-error @below {{must stand for a tensor of real numbers, in one of the formats nf4, nf4-single, int8}}
fsdp.parameter @w : ui8[128] quantized "int4" from f32[4, 4] frozen

// -----

// expected-error @below {{is quantised, so its type must be ui8[128]}}
fsdp.parameter @w : ui8[16] quantized "int8" from f32[4, 4] frozen

// -----

fsdp.parameter @w : f32[16] group 0
// expected-error @below {{keeps a rounded copy, so its weights must be on the device}}
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1 rounded weights_in host

// -----

fsdp.parameter @w : f32[16] group 0
// expected-error @below {{is updated on the host, so none of its state may be on the device}}
fsdp.segment @s : f32[16] holds [@w] at [0] shards 1 weights_in host state_in disk updates_on_host
