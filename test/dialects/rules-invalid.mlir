// RUN: fsdp-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{which is no number, truth value or string}}
fsdp.optimizer "mine" [{lr = [0.1]}]

// -----

// expected-error @below {{has blocks of 3, which is no power of two that divides its 6 elements}}
fsdp.parameter @w : f32[6] group 0 aligned 3

// -----

// expected-error @below {{has blocks of 4, which is no power of two that divides its 6 elements}}
fsdp.parameter @w : f32[6] group 0 aligned 4

// -----

fsdp.parameter @w : f32[4] frozen
// expected-error @below {{is of @w, which is no parameter in an optimizer group}}
fsdp.state "m" of @w : f32[4]

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{is one number, so it has no dimensions and no split}}
fsdp.state "t" of @w : f32[1] in host

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{needs a split of a size above 0}}
fsdp.state "m" of @w : f32[4] split [0, 0]

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{is too large}}
fsdp.state "m" of @w : f32[4000000000, 4000000000]

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{must be named after its parameter and its key}}
"fsdp.state"() <{sym_name = "x", key = "m", parameter = @w, type = !compute.tensor<f32[4]>}> : () -> ()

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{needs applications that all have the same number of members}}
fsdp.rule for [[@w], []] {}

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{is for @v, which is no parameter in an optimizer group}}
fsdp.rule for [[@v]] {}

// -----

fsdp.parameter @w : f32[4] group 0
// expected-error @below {{has more than one fsdp.only_if}}
fsdp.rule for [[@w]] {
  %true = arith.constant true
  fsdp.only_if %true
  fsdp.only_if %true
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{refers to member 1, but the rule has 1}}
  %w = fsdp.get weights of 1 : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{must have the type}}
  %w = fsdp.get gradient : f32[5]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.state "t" of @w : f32[] in host
fsdp.rule for [[@w]] {
  // expected-error @below {{must have the type 'f64'}}
  %t = fsdp.get state "t" : f32[]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.parameter @v : f32[4] group 0
fsdp.state "m" of @w : f32[4]
fsdp.rule for [[@w], [@v]] {
  // expected-error @below {{refers to the state 'm', which 'v' does not declare}}
  %m = fsdp.get state "m" : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{refers to 'centered', which is no real number in optimizer group 0}}
  %c = fsdp.get setting "centered" : f64
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{needs a key for state, presence and settings}}
  %m = fsdp.get state : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{names a group, which only a setting has}}
  %w = fsdp.get weights group 0 : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  %w = fsdp.get weights : f32[4]
  // expected-error @below {{cannot set a gradient or a presence}}
  fsdp.set gradient to %w : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  %w = fsdp.get weights : f32[4]
  fsdp.set weights to %w : f32[4]
  // expected-error @below {{sets what the rule has set before}}
  fsdp.set weights to %w : f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{must be static, not random and not in place}}
  %x = compute.call "aten.rand"([4]) random 1 : () -> f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  %w = fsdp.get weights : f32[4]
  // expected-error @below {{covers bytes 8 to 24 of a source that has 16}}
  %x = compute.view %w offset 2 : f32[4] -> f32[4]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{cannot stand in a rule}}
  fsdp.backward
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  %lr = fsdp.get setting "lr" : f64
  // expected-error @below {{yields f32[] or f64[] only}}
  %x = fsdp.upload %lr : f32[1]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[]] {
  // expected-error @below {{needs a rule of one member}}
  fsdp.map "k"() reads [] writes []
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{lists a tensor other than}}
  fsdp.map "k"() reads ["setting/lr"] writes []
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{refers to the state 'm'}}
  fsdp.map "k"() reads [] writes ["state/m"]
}

// -----

fsdp.parameter @w : f32[4] group 0
fsdp.optimizer "mine" [{lr = 0.1, centered = true}]
fsdp.rule for [[@w]] {
  // expected-error @below {{needs lists for each of the 1 members}}
  fsdp.delegate() reads [] writes []
}
