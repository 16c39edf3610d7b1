#ifndef FSDPC_FSDP_RULES_TD
#define FSDPC_FSDP_RULES_TD

include "dialects/fsdp/FsdpDeclarations.td"

def Fsdp_StateOp : Fsdp_Declaration<"state", [Symbol, UsesSymbols]> {
  let summary = "Declares something that the optimizer keeps for a parameter";
  let description = [{
    ```mlir
    fsdp.state "rows" of @w : f32[6, 1]
    fsdp.state "average" of @w : f32[6, 8] split [32, 16]
    fsdp.state "count" of @w : i64[] in host number
    ```

    Its symbol is `@"w/rows"`. It holds zeros, and takes no memory, until a rule
    sets it. State `in host` is one number, on which only the host computes. A
    `number` is a Python number in state dicts, and any other state a tensor.

    With `split [size, offset]`, shard `i` holds the flat elements from
    `i * size - offset` on, up to `size` of them. Without it, each rank holds all. For a parameter in
    slabs, three more numbers give a slab's elements, the stride of its axis, and the number of slabs.
    The first two then split each slab over the other axes.

    Constraints: the parameter is in an optimizer group. State on the host and
    numbers have no dimensions, and no split. A split has a size above 0 and an
    offset of at least 0.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name,
    StrAttr:$key,
    FlatSymbolRefAttr:$parameter,
    TypeAttrOf<Compute_DenseTensor>:$type,
    UnitAttr:$onHost,
    UnitAttr:$number,
    OptionalAttr<DenseI64ArrayAttr>:$split);
  let assemblyFormat = [{
    custom<StateName>($sym_name, $key, $parameter) `:` custom<Tensor>($type) (`in` `host` $onHost^)?
    (`number` $number^)? (`split` $split^)? attr-dict
  }];
  let extraClassDeclaration = [{
    static ::mlir::StringAttr symbolFor(::mlir::FlatSymbolRefAttr parameter, ::llvm::StringRef key);
  }];
}

def Fsdp_RuleOp : Fsdp_Declaration<"rule", [
    IsolatedFromAbove, NoTerminator, NoRegionArguments, SingleBlock, UsesSymbols]> {
  let summary = "What the optimizer's step does to some parameters";
  let description = [{
    It is traced from `step()`, and applied once to each list of members. Most rules
    have one member; a norm over several parameters gives a rule with several.

    ```mlir
    fsdp.rule for [[@a], [@b]] {
      %w = fsdp.get weights : f32[6, 8]
      %g = fsdp.get gradient : f32[6, 8]
      %lr = fsdp.get setting "lr" : f64
      %rate = fsdp.upload %lr : f32[]
      %step = compute.call "aten.mul.Tensor"(%g, %rate) : (f32[6, 8], f32[]) -> f32[6, 8]
      %new = compute.call "aten.sub.Tensor"(%w, %step) : (f32[6, 8], f32[6, 8]) -> f32[6, 8]
      fsdp.set weights to %new : f32[6, 8]
    }
    ```

    Numbers of the builtin types live on the host, where `arith` and `math` ops compute
    on them before the step. Passes move the work on tensors out of the rule, into a
    kernel or into functions.

    Constraints: all applications have the same number of members, each a parameter
    in an optimizer group. What the body gets or sets is declared for each, with that
    type, and is set only once. Calls are static, not random and not in place. There is
    at most one `fsdp.only_if`.
  }];
  let arguments = (ins TypedArrayAttrBase<FlatSymbolRefArrayAttr, "lists of parameters">:$applications);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`for` $applications attr-dict-with-keyword $region";
  let extraClassDeclaration = [{
    ::mlir::FlatSymbolRefAttr getMember(size_t application, size_t member);
  }];
  let hasRegionVerifier = 1;
}

class Fsdp_RuleMember<string mnemonic, list<Trait> traits = []>
    : Fsdp_Op<mnemonic, !listconcat([HasParent<"RuleOp">], traits)>;

defvar Member = DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">;
defvar Group = OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>;

def Fsdp_GetOp : Fsdp_RuleMember<"get", [Pure]> {
  let summary = "Yields a value as it was before the step";
  let description = [{
    ```mlir
    %g = fsdp.get gradient of 1 : f32[6, 8]
    %count = fsdp.get state "count" : f64
    %has = fsdp.get presence "average" : i1
    %lr = fsdp.get setting "lr" : f64
    ```

    `of` names the member. A gradient is already divided and clipped. A setting
    is that of the member's group, unless `group` names one.
  }];
  let arguments = (ins Fsdp_Slot:$slot, OptionalAttr<StrAttr>:$key, Member:$member, Group:$group);
  let results = (outs AnyTypeOf<[Compute_DenseTensor, F64, I1]>:$result);
  let assemblyFormat = "$slot ($key^)? (`of` $member^)? (`group` $group^)? attr-dict `:` custom<Stored>(type($result))";
  let extraClassDeclaration = "Place getPlace();";
}

def Fsdp_SetOp : Fsdp_RuleMember<"set"> {
  let summary = "Gives weights, state or a setting their value after the step";
  let arguments = (ins
    Fsdp_Slot:$slot, OptionalAttr<StrAttr>:$key, Member:$member, Group:$group,
    AnyTypeOf<[Compute_DenseTensor, F64]>:$value);
  let assemblyFormat = [{
    $slot ($key^)? (`of` $member^)? (`group` $group^)? `to` $value attr-dict `:` custom<Stored>(type($value))
  }];
  let extraClassDeclaration = "Place getPlace();";
}

def Fsdp_UploadOp : Fsdp_RuleMember<"upload", [Pure]> {
  let summary = "Yields a host's number as a tensor";
  let description = [{ Constraints: the tensor is f32 or f64, without dimensions. }];
  let arguments = (ins F64:$number);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$number attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_OnlyIfOp : Fsdp_RuleMember<"only_if"> {
  let summary = "Has an application do nothing in a step, unless the condition holds";
  let arguments = (ins I1:$condition);
  let assemblyFormat = "$condition attr-dict";
}

def Fsdp_RequireOp : Fsdp_RuleMember<"require"> {
  let summary = "Refuses a step, before anything changes, unless the condition holds";
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}

def Fsdp_MapOp : Fsdp_RuleMember<"map"> {
  let summary = "Stands for a rule's work on tensors, where that is one kernel";
  let description = [{
    `fsdp.optimizer_step`, or a reduction that updates early, runs the kernel in
    place on this rank's part of the member.

    ```mlir
    fsdp.map "update_5f0c"(%lr) reads ["gradient", "weights", "state/average"] writes ["weights", "state/average"]
    ```

    Constraints: the rule has one member, for which each tensor is declared.
  }];
  let arguments = (ins StrAttr:$kernel, Variadic<F64>:$numbers, StrArrayAttr:$reads, StrArrayAttr:$writes);
  let assemblyFormat = "$kernel `(` $numbers `)` `reads` $reads `writes` $writes attr-dict";
  let extraClassDeclaration = [{
    /// The kernel's arguments: the gradient, the other reads, and then the writes that are not read.
    ::llvm::SmallVector<::llvm::StringRef> getTensors();
  }];
}

defvar NamesByMember = TypedArrayAttrBase<StrArrayAttr, "a list of tensors for each member">;

def Fsdp_DelegateOp : Fsdp_RuleMember<"delegate"> {
  let summary = "Stands for a rule's work on tensors, where functions do that";
  let description = [{
    They find the operands through `fsdp.numbers`. The lists name each member's
    tensors as those of `fsdp.map` do.

    Constraints: each member has a list, whose tensors are declared for it.
  }];
  let arguments = (ins Variadic<F64>:$numbers, NamesByMember:$reads, NamesByMember:$writes);
  let assemblyFormat = "`(` $numbers `)` `reads` $reads `writes` $writes attr-dict";
}

#endif
