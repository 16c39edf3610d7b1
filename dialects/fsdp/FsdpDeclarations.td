#ifndef FSDPC_FSDP_DECLARATIONS_TD
#define FSDPC_FSDP_DECLARATIONS_TD

include "dialects/fsdp/FsdpBase.td"

class Fsdp_Declaration<string mnemonic, list<Trait> traits = []>
    : Fsdp_Op<mnemonic, !listconcat([HasParent<"::mlir::ModuleOp">], traits)> {
  let hasVerifier = 1;
}

def Fsdp_FormatOp : Fsdp_Declaration<"format"> {
  let summary = "States the version of the format in which a model was exported";
  let description = [{
    It comes first, and is checked as it is parsed, so that a newer file is
    refused for its version and not for its syntax.
  }];
  let arguments = (ins I64Attr:$version);
  let assemblyFormat = "`version` custom<Version>($version) attr-dict";
  let hasVerifier = 0;
}

def Fsdp_IndivisibleOp : Fsdp_Declaration<"indivisible"> {
  let summary = "States that a step is right only if one micro-batch is the whole global batch";
  let description = [{
    That is so for a loss such as the root of a mean. `reason` names the user's line
    and a remedy. The runtime refuses a second micro-batch with it.

    Constraints: the mesh, if there is one, has one rank.
  }];
  let arguments = (ins StrAttr:$reason);
  let assemblyFormat = "$reason attr-dict";
}

def Fsdp_InputOp : Fsdp_Declaration<"input"> {
  let summary = "Declares a key of the batch";
  let description = [{
    ```mlir
    fsdp.input "labels" : i64[s0, 256] indexes 50257 ignoring -100 from tokens
    ```

    `indexes` says that values must lie below that number, or be the ignored one.
    `from` says how a token file fills the key.

    Constraints: keys are unique, tensors are row-major, each size is a constant
    or one dimension, and only integers index.
  }];
  let arguments = (ins
    StrAttr:$key,
    TypeAttrOf<Compute_Tensor>:$type,
    OptionalAttr<I64Attr>:$indexLimit,
    OptionalAttr<I64Attr>:$ignoredIndex,
    OptionalAttr<Fsdp_TokenRole>:$role);
  let assemblyFormat = [{
    $key `:` custom<Tensor>($type) (`indexes` $indexLimit^)? (`ignoring` $ignoredIndex^)?
    (`from` $role^)? attr-dict
  }];
}

def Fsdp_ParameterOp : Fsdp_Declaration<"parameter", [Symbol]> {
  let summary = "Declares one of the model's parameters";
  let description = [{
    ```mlir
    fsdp.parameter @wte.weight : f32[50257, 768] also ["lm_head.weight"] group 0
    fsdp.parameter @h.0.ln.bias : f32[768] in "h.0" group 1 frozen starts_frozen
    ```

    `also` lists tied names, `in` the block, and `group` the optimizer's group.
    `frozen` holds for this program. `starts_frozen` decides the layout, and so
    stays the same in every program that trains the same storage. `of` names the
    frozen model, such as a teacher, that it belongs to; it is then never saved.
    An `exact` matrix is one that autocast leaves alone, and so is not rounded in bf16.
    `aligned` asks the layout to keep blocks of so many elements on one rank.

    A `quantized` parameter is stored, sharded and gathered as the bytes that stand for a
    tensor in that format.

    ```mlir
    fsdp.parameter @w : ui8[3392] quantized "nf4" from f32[64, 64] frozen starts_frozen
    ```

    A parameter `in_slabs` is cut along dimension 0 into so many equal slabs, of which the last are
    padded. The ranks along that axis each store, gather and reduce one slab alone.

    ```mlir
    fsdp.parameter @w : f32[101, 48] in_slabs 2 over "tensor" group 0    // a slab is f32[51, 48]
    ```

    Constraints: slabs need a dimension, and match the mesh's axis. A quantised parameter has the bytes of its format. A parameter that is not frozen holds real numbers and has a
    group, and the optimizer has that group. One of a frozen model has none.
    The size of its blocks is a power of two, and divides its own.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name,
    TypeAttrOf<Compute_DenseTensor>:$type,
    OptionalAttr<StrArrayAttr>:$aliases,
    OptionalAttr<StrAttr>:$frozenModel,
    OptionalAttr<StrAttr>:$block,
    UnitAttr:$exact,
    OptionalAttr<I64Attr>:$group,
    UnitAttr:$frozen,
    UnitAttr:$startsFrozen,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$aligned,
    OptionalAttr<StrAttr>:$quantized,
    OptionalAttr<TypeAttrOf<Compute_DenseTensor>>:$dequantizedType,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$slabs,
    OptionalAttr<StrAttr>:$slabAxis);
  let assemblyFormat = [{
    $sym_name `:` custom<Tensor>($type) (`quantized` $quantized^ `from` custom<Tensor>($dequantizedType))?
    (`in_slabs` $slabs^ `over` $slabAxis)? (`also` $aliases^)? (`of` $frozenModel^)? (`in` $block^)?
    (`exact` $exact^)? (`group` $group^)? (`frozen` $frozen^)? (`starts_frozen` $startsFrozen^)?
    (`aligned` $aligned^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// Whether it is stored as f32, and a step in this precision reads only its rounding to bf16.
    bool isRoundedIn(Precision precision);
    /// The type of one slab, or of the parameter if it has none.
    compute::TensorType getSlabType();
  }];
}

def Fsdp_BufferOp : Fsdp_Declaration<"buffer", [Symbol]> {
  let summary = "Declares a tensor of which each rank has its own copy";
  let description = [{
    ```mlir
    fsdp.buffer @bn.running_mean : f32[64]
    fsdp.buffer @rotary.inv_freq : f32[2] = "0x0000803FCDCCCC3D"
    ```

    A buffer without a value is part of the state dict, and is read from the
    weights. A `constant` is a tensor that the trace met, and no part of the model.
    `of` means what it does for a parameter.

    Constraints: the value is the tensor's bytes in hexadecimal, and a constant
    has one.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name,
    TypeAttrOf<Compute_DenseTensor>:$type,
    OptionalAttr<StrArrayAttr>:$aliases,
    OptionalAttr<StrAttr>:$frozenModel,
    UnitAttr:$constant,
    OptionalAttr<StrAttr>:$value);
  let assemblyFormat = [{
    $sym_name `:` custom<Tensor>($type) (`also` $aliases^)? (`of` $frozenModel^)? (`constant` $constant^)?
    (`=` $value^)? attr-dict
  }];
}

def Fsdp_SourceOp : Fsdp_Declaration<"source", [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "States under which other keys a library stores a parameter or a buffer";
  let description = [{
    Hugging Face files keep older names, and keep apart the experts that a model
    stacks. Each key holds the elements from its offset up to the next one.

    ```mlir
    fsdp.source @mlp.experts from ["moe.0.weight", "moe.1.weight"] at [0, 64]
    ```

    Constraints: each key has an offset, and those rise from 0 inside the tensor.
  }];
  let arguments = (ins FlatSymbolRefAttr:$tensor, StrArrayAttr:$keys, DenseI64ArrayAttr:$starts);
  let assemblyFormat = "$tensor `from` $keys `at` $starts attr-dict";
  let hasVerifier = 0;
}

def Fsdp_OptimizerOp : Fsdp_Declaration<"optimizer"> {
  let summary = "Declares an optimizer, with each group's first settings";
  let description = [{
    Real numbers are inputs at run time, and these are an executable's defaults.
    The other settings are fixed: the rules were traced for them. Groups are
    numbered through all the module's optimizers.

    ```mlir
    fsdp.optimizer "mine" [ {lr = 0.1, decay = 0.01, centered = true}, {lr = 0.1, decay = 0.0, centered = true} ]
    ```

    Constraints: a setting is an f64 that is not NaN, an i64, a truth value or a string.
  }];
  let arguments = (ins StrAttr:$algorithm, DictArrayAttr:$groups);
  let assemblyFormat = "custom<Name>($algorithm) $groups attr-dict";
}

def Fsdp_GuardOp : Fsdp_Declaration<"guard"> {
  let summary = "States an executable's defaults for clipping and for skipping steps";
  let description = [{
    ```mlir
    fsdp.guard max_grad_norm 1.0 skip_nonfinite
    ```

    Constraints: a module has at most one, and the norm is finite and above 0.
  }];
  let arguments = (ins OptionalAttr<F64Attr>:$maxGradNorm, UnitAttr:$skipNonfinite);
  let assemblyFormat = "(`max_grad_norm` $maxGradNorm^)? (`skip_nonfinite` $skipNonfinite^)? attr-dict";
}

def Fsdp_AttachmentOp : Fsdp_Declaration<"attachment"> {
  let summary = "Holds a file that belongs beside the model's weights";
  let description = [{
    Checkpoints carry it along, and `fsdp-ckpt export` writes it out.

    ```mlir
    fsdp.attachment "config.json" = "..."
    ```

    Constraints: names are unique.
  }];
  let arguments = (ins StrAttr:$name, StrAttr:$contents);
  let assemblyFormat = "$name `=` $contents attr-dict";
}

def Fsdp_MeshOp : Fsdp_Declaration<"mesh"> {
  let summary = "States how many ranks run the program, and how they share the state";
  let description = [{
    Ranks are numbered in row-major order of the axes. Those along `shard` hold one
    replica of the state, with a shard on each. With `resident`, every rank keeps the
    weights whole all the same. Every strategy is such a mesh.

    ```mlir
    fsdp.mesh [replica = 1, shard = 4]             // full_shard, shard_grad_op
    fsdp.mesh [replica = 2, shard = 2]             // hybrid_shard
    fsdp.mesh [replica = 1, shard = 4] resident    // shard_optimizer
    fsdp.mesh [replica = 4, shard = 1] resident    // no_shard
    ```

    Three more axes may follow, which share a replica's state too. The ranks along `context` and
    `tensor` pool their micro-batches, and run each of them together. Those along `expert` each
    have their own, and hold different experts.

    ```mlir
    fsdp.mesh [replica = 1, shard = 32, context = 2, tensor = 8]
    ```

    A collective `over` some axes joins the ranks that differ only along them. Those
    are its process group.

    Constraints: a module has at most one mesh. Its axes are `replica` and `shard`, and then any of
    `expert`, `context` and `tensor`, in this order. It has from 1 to 2^20 ranks.
  }];
  let arguments = (ins StrArrayAttr:$axes, DenseI64ArrayAttr:$sizes, UnitAttr:$resident);
  let assemblyFormat = "custom<MeshAxes>($axes, $sizes) (`resident` $resident^)? attr-dict";
  let extraClassDeclaration = [{
    static constexpr int64_t kMaxRanks = int64_t{1} << 20;
    /// Empty unless the mesh has these axes in this order, and they skip no other than `expert`.
    std::optional<ProcessGroup> getGroup(::mlir::ArrayAttr axes);
    /// The ranks along one axis, or a single rank if the mesh lacks it.
    ProcessGroup getGroupAlong(::llvm::StringRef axis);
    int64_t getRanks() { return getGroup(getAxes()).value_or(ProcessGroup()).size; }
    /// 1 for an axis that the mesh lacks.
    int64_t getSize(::llvm::StringRef axis);
    int64_t getShards() { return getRanks() / getSize(kReplicaAxis); }
    /// The axes that share a replica's state, apart from that of its slabs, which may be null.
    ::mlir::ArrayAttr getStateAxes(::mlir::StringAttr slabAxis = nullptr);
    /// How many ranks run a micro-batch together.
    int64_t getPoolSize() { return getSize(kContextAxis) * getSize(kTensorAxis); }
    bool hasReplicas() { return getRanks() > getShards(); }
    /// Whether a rank updates only a part of the weights that it keeps whole.
    bool needsRefresh() { return getResident() && getShards() > 1; }
    /// Whether each rank stores all of the weights.
    bool storesWhole() { return getResident() || getShards() == 1; }
  }];
}

def Fsdp_BudgetOp : Fsdp_Declaration<"budget"> {
  let summary = "States the memory that a rank may take";
  let description = [{
    ```mlir
    fsdp.budget 400000000 fixed 240000000 workspace 4000000 smallest 350000000 with_gradients
    ```

    All are bytes. `fixed` covers the state and the runtime itself; it has room
    for gradient shards only `with_gradients`. Operators need `workspace`, and may
    use all that the arena leaves. `smallest` is the least budget that has a plan.

    Constraints: a module has at most one, and no number is negative.
  }];
  let arguments = (ins
    I64Attr:$bytes, I64Attr:$fixedBytes, I64Attr:$workspaceBytes, I64Attr:$smallestBytes, UnitAttr:$withGradients);
  let assemblyFormat = [{
    $bytes `fixed` $fixedBytes `workspace` $workspaceBytes `smallest` $smallestBytes
    (`with_gradients` $withGradients^)? attr-dict
  }];
}

def Fsdp_SegmentOp : Fsdp_Declaration<"segment", [
    Symbol, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Declares the contiguous storage of some parameters";
  let description = [{
    Offsets count elements. Once padded, a segment splits into `shards` equal
    parts, and a rank stores one of them. `by_rows` keeps each row of its one
    parameter on one rank. A segment `over` an axis holds one slab of each of its parameters, which
    differs from rank to rank along that axis, and is sharded over the other axes.

    A `rounded` segment is stored a second time, as bf16. Whatever changes its
    weights renews that copy, and every read of the segment as bf16 is of the copy.

    ```mlir
    fsdp.segment @h.0 : f32[64] holds [@w, @b] at [0, 48] shards 2 rounded
    fsdp.segment @h.1 : f32[64] holds [@v] at [0] shards 2 weights_in host state_in disk
    ```

    A rank's weights, its gradient shard and the optimizer's state of the segment's
    parameters each lie on the device, in pinned `host` memory, or on the `disk`. Off the
    device, only `fsdp.copy` reaches them, and the update's kernels, through which they are
    streamed. With `updates_on_host`, the host's processor runs those kernels.

    Constraints: a segment is one-dimensional and divides by its shards. Its
    parameters have its dtype and its axis, lie inside it in order and do not overlap. A
    segment `by_rows` holds one parameter, from its start. A `rounded` one is f32,
    with its weights on the device. One that the host updates has nothing on the device.
  }];
  let arguments = (ins
    SymbolNameAttr:$sym_name,
    TypeAttrOf<Compute_DenseTensor>:$type,
    FlatSymbolRefArrayAttr:$parameters,
    DenseI64ArrayAttr:$parameterOffsets,
    UnitAttr:$byRows,
    OptionalAttr<I64Attr>:$shards,
    UnitAttr:$rounded,
    InSpace:$weightsIn,
    InSpace:$gradientIn,
    InSpace:$stateIn,
    UnitAttr:$updatesOnHost,
    OptionalAttr<StrAttr>:$slabAxis);
  let assemblyFormat = [{
    $sym_name `:` custom<Tensor>($type) `holds` $parameters `at` $parameterOffsets
    (`over` $slabAxis^)? (`by_rows` $byRows^)? (`shards` $shards^)? (`rounded` $rounded^)? (`weights_in` $weightsIn^)?
    (`gradient_in` $gradientIn^)? (`state_in` $stateIn^)? (`updates_on_host` $updatesOnHost^)? attr-dict
  }];
  let extraClassDeclaration = "Space getSpaceOf(Slot slot);";
}

def Fsdp_FuncOp : Fsdp_Declaration<"func", [IsolatedFromAbove, NoTerminator, SingleBlock]> {
  let summary = "A function that the runtime, or `fsdp.invoke`, calls by name";
  let description = [{
    `micro_batch` runs forward and backward and reduces the gradients. `update`,
    `guarded_update` or `early_update` ends a step, and `gather_weights` and
    `gather_optimizer_state` hand out whole tensors. If the loss needs counts of the
    global batch, `count` and `sum_counts` come first. The name is no symbol, so
    that it cannot collide with a parameter's. `arena` is the planned memory in bytes.

    An export holds `count`, `micro_batch` and `update` in several variants: traced in
    the model's own dtypes, in `bf16` under autocast, or with `bf16_params`; and for
    `evaluation` or for training. A program has one.

    Arguments are tensors, which the function may write. One with `parts_up_to` runs on a
    rank's part of a split tensor, of at most that size. The two dimensions after those
    of the batch are then where the part starts, and its size.

    ```mlir
    fsdp.func "rule0.part1" parts_up_to 32 (%w: f32[s2], %g: f32[s2]) { ... }
    ```

    A function may end in an `fsdp.return` of results. `--fsdp-split-backward` replaces
    `micro_batch` by `forward`, which returns the saved tensors, and `backward`, which takes them.

    Constraints: names are unique within a variant, sizes use declared dimensions
    only, and a view stays inside its source.
  }];
  let arguments = (ins
    StrAttr:$name,
    DefaultValuedAttr<Fsdp_Precision, "::fsdpc::fsdp::Precision::Fp32">:$precision,
    UnitAttr:$evaluation,
    OptionalAttr<I64Attr>:$arenaBytes,
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$maxPart);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "Precision":$precision, "bool":$evaluation,
                                 "::mlir::IntegerAttr":$arenaBytes), [{
    build($_builder, $_state, name, precision, evaluation, arenaBytes, nullptr);
  }]>];
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $name ($precision^)? (`evaluation` $evaluation^)? (`parts_up_to` $maxPart^)? (`arena` $arenaBytes^)?
    attr-dict-with-keyword custom<Body>($region)
  }];
  let extraClassDeclaration = [{
    std::pair<Precision, bool> getVariant() { return {getPrecision(), getEvaluation()}; }
    /// Those of the module's dimensions, and of a part's.
    compute::Bounds getBounds();
    /// The operands of its `fsdp.return`, if it has one.
    ::mlir::ValueRange getReturned();
  }];
  let hasRegionVerifier = 1;
}

#endif
