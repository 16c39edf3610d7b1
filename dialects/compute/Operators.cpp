#include "dialects/compute/Operators.h"

#include "dialects/compute/NamedCalls.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace fsdpc::compute {
namespace {

/// A signature gives the leading arguments as `type name`, and after `->` the number of results, where `+` allows
/// more. The types are those of `kArgumentTypes`, and `Tensor<N>` has the rank N. With `?`, an argument may be `none`
/// or left out. The kind and the signature hold for the overload that `name` names, or with `.*` for all.
struct Row {
  StringRef name;
  unsigned properties = 0;
  Kind kind = Kind::Other;
  StringRef signature = "";
};

constexpr StringLiteral kAttention =
    "Tensor<4> query, Tensor<4> key, Tensor<4> value, Tensor<4>? mask, float dropout, bool causal, float scale, "
    "Tensor<2>? query_groups, Tensor<2>? key_groups, int? window_before, int? window_after -> 3";
constexpr StringLiteral kAttentionBackward =
    "Tensor<4> gradient, Tensor<4> query, Tensor<4> key, Tensor<4> value, Tensor<4> output, Tensor logsumexp, "
    "Tensor state, Tensor<4>? mask, float dropout, bool causal, float scale, "
    "Tensor<2>? query_groups, Tensor<2>? key_groups, int? window_before, int? window_after -> 3";
constexpr StringLiteral kSoftmax = "Tensor input, int dim -> 1";
constexpr StringLiteral kSoftmaxBackward = "Tensor gradient, Tensor output, int dim -> 1";
constexpr StringLiteral kTriangle = "any input, int? diagonal -> 1+";
constexpr StringLiteral kMaskedFill = "any input, Tensor mask, any filling -> 1+";
constexpr StringLiteral kUnary = "any input -> 1+";
constexpr StringLiteral kBinary = "any lhs, any rhs -> 1+";

// The formatter would wrap the rows.
// clang-format off
constexpr Row kRows[] = {
    {kKernelCallee, CannotFail, Kind::Kernel},

    {"aten.mm.*", CannotFail, Kind::Mm, "Tensor<2> lhs, Tensor<2> rhs -> 1+"},
    {"aten.addmm.*", CannotFail, Kind::Addmm, "Tensor addend, Tensor<2> lhs, Tensor<2> rhs -> 1+"},
    {"aten.bmm.*", CannotFail, Kind::BatchMatmul, "Tensor<3> lhs, Tensor<3> rhs -> 1+"},
    {"aten.baddbmm.*", CannotFail, Kind::BatchMatmul, "Tensor addend, Tensor<3> lhs, Tensor<3> rhs -> 1+"},
    {"fsdpc.product", CannotFail, Kind::WideMatmul, "Tensor<2> lhs, Tensor<2> rhs -> 1"},
    {"fsdpc.add_product", CannotFail, Kind::AddMatmul, "Tensor<2> addend, Tensor<2> lhs, Tensor<2> rhs -> 1"},
    {"aten.convolution.*", 0, Kind::Convolution, "Tensor input, Tensor weight -> 1+"},
    {"aten.convolution_backward.*", CannotFail, Kind::ConvolutionBackward,
     "Tensor gradient, Tensor input, Tensor weight"},

    {"aten._grouped_mm", 0, Kind::GroupedMatmul, "Tensor lhs, Tensor rhs, Tensor? ends -> 1"},
    {"fsdpc.shuffle", 0, Kind::Shuffle,
     "Tensor input, any axis, int joined, bool folds_joined, int? split, bool folds_split, bool idle_sends_zeros -> 1"},
    {"fsdpc.dispatch", 0, Kind::Dispatch, "Tensor<2> input, Tensor<2> ends, int route, bool goes_back -> 1"},
    {"aten.embedding", LooksUp, Kind::Embedding, "Tensor table, Tensor indices -> 1"},
    {"aten.gather", LooksUp},
    {"aten.index_select", LooksUp},
    {"aten.index.Tensor", LooksUp, Kind::Index, "any input, list indices -> 1"},
    {"aten.embedding_dense_backward", CannotFail, Kind::EmbeddingBackward,
     "Tensor gradient, Tensor indices, int rows, int padding_index, bool scales_by_frequency -> 1"},
    {"fsdpc.add_rows", CannotFail, Kind::AddRows,
     "Tensor<2> addend, Tensor gradient, Tensor indices, int padding_index -> 1"},

    {"fsdpc.attention", CannotFail, Kind::Attention, kAttention},
    {"fsdpc.attention_backward", CannotFail, Kind::AttentionBackward, kAttentionBackward},
    {"fsdpc.cuda_attention", CannotFail, Kind::CudaAttention, kAttention},
    {"fsdpc.cuda_attention_backward", CannotFail, Kind::CudaAttentionBackward, kAttentionBackward},

    {"fsdpc.check", 0, Kind::Other, "Tensor condition, list parts -> 0"},

    {"aten._softmax", 0, Kind::Softmax, kSoftmax},
    {"aten._softmax_backward_data", CannotFail, Kind::SoftmaxBackward, kSoftmaxBackward},
    {"aten._log_softmax", 0, Kind::LogSoftmax, kSoftmax},
    {"aten._log_softmax_backward_data", CannotFail, Kind::LogSoftmaxBackward, kSoftmaxBackward},
    {"aten.nll_loss_forward", 0, Kind::NllLoss,
     "Tensor input, Tensor labels, Tensor? class_weights, int reduction, int ignored_label -> 2"},
    {"aten.nll_loss_backward", 0, Kind::NllLossBackward, "Tensor gradient, Tensor input -> 1"},
    {"fsdpc.linear_cross_entropy", CannotFail, Kind::LinearCrossEntropy,
     "Tensor<2> input, Tensor<2> weight, Tensor<1>? bias, Tensor<1> labels, int ignored_label, "
     "bool[3] output_mask -> 3+"},

    {"aten.native_layer_norm", 0, Kind::LayerNorm,
     "Tensor input, list shape, Tensor? weight, Tensor? bias, float epsilon -> 3"},
    {"aten.native_layer_norm_backward", CannotFail, Kind::LayerNormBackward,
     "Tensor gradient, Tensor input, list shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, "
     "bool[3] output_mask"},
    {"aten.native_group_norm.*", 0, Kind::GroupNorm, "Tensor input -> 3+"},
    {"aten.native_group_norm_backward.*", CannotFail, Kind::GroupNormBackward,
     "Tensor gradient, Tensor input, Tensor mean, Tensor rstd"},
    {"aten.native_batch_norm.*", 0, Kind::BatchNorm, "Tensor input -> 3+"},
    {"aten._native_batch_norm_legit.*", 0, Kind::BatchNorm, "Tensor input -> 3+"},
    {"aten._native_batch_norm_legit_functional.*", 0, Kind::BatchNorm, "Tensor input -> 3+"},
    {"aten._native_batch_norm_legit_no_training.*", 0, Kind::BatchNorm, "Tensor input -> 3+"},
    {"aten.native_batch_norm_backward.*", CannotFail, Kind::BatchNormBackward,
     "Tensor gradient, Tensor input, Tensor? weight, Tensor? running_mean, Tensor? running_variance, Tensor? mean, "
     "Tensor? rstd"},

    {"aten._to_copy", CannotFail | Streams | Pointwise, Kind::Cast, "any input -> 1"},
    {"aten.clone", CannotFail | Streams | Pointwise, Kind::Clone, "any input -> 1"},
    {"aten.cat", CannotFail | Streams, Kind::Cat, "list parts, int? dim -> 1"},
    {"aten.ones", Fills, Kind::Ones},
    {"aten.ones_like", Pointwise, Kind::Ones},
    {"aten.new_ones", 0, Kind::Ones},
    {"aten.zeros", Fills, Kind::Zeros},
    {"aten.zeros_like", Pointwise, Kind::Zeros},
    {"aten.new_zeros", 0, Kind::Zeros},
    {"aten.full", Fills, Kind::Full, "any shape, any filling"},
    {"aten.full_like", Pointwise, Kind::Full, "any like, any filling"},
    {"aten.new_full", 0, Kind::Full, "any like, any shape, any filling"},
    {"aten.scalar_tensor", 0, Kind::Full, "any filling"},
    {"aten.arange.*", 0, Kind::Arange},
    {"aten.tril.*", 0, Kind::Tril, kTriangle},
    {"aten.tril_", 0, Kind::Tril, kTriangle},
    {"aten.triu.*", 0, Kind::Triu, kTriangle},
    {"aten.triu_", 0, Kind::Triu, kTriangle},
    {"aten.masked_fill.*", 0, Kind::MaskedFill, kMaskedFill},
    {"aten.masked_fill_.*", 0, Kind::MaskedFill, kMaskedFill},
    {"aten.where.self", 0, Kind::Where, "Tensor condition, any if_true, any if_false -> 1"},

    {"aten.sum.dim_IntList", CannotFail | Streams, Kind::Sum, "any input, any? dims, bool? keeps_dims -> 1"},
    {"aten.mean", CannotFail | Streams},
    {"aten.amax", CannotFail | Streams, Kind::Amax},
    {"aten.amin", Streams, Kind::Amin},
    {"aten.cumsum.*", 0, Kind::Cumsum, "any input, any? dim -> 1+"},

    {"aten.add.*", CannotFail, Kind::Add, kBinary},
    {"aten.sub.*", 0, Kind::Subtract, kBinary},
    {"aten.mul.*", CannotFail, Kind::Multiply, kBinary},
    {"aten.div", CannotFail},
    {"aten.abs", 0, Kind::Abs, kUnary},
    {"aten.bitwise_not", 0, Kind::Not, kUnary},
    {"aten.logical_not", 0, Kind::Not, kUnary},
    {"aten.bitwise_or.*", 0, Kind::Or, kBinary},
    {"aten.bitwise_or_.*", 0, Kind::Or, kBinary},
    {"aten.logical_or.*", 0, Kind::Or, kBinary},
    {"aten.bitwise_and.*", 0, Kind::And, kBinary},
    {"aten.bitwise_and_.*", 0, Kind::And, kBinary},
    {"aten.logical_and.*", 0, Kind::And, kBinary},
    {"aten.eq.*", 0, Kind::Equal, kBinary},
    {"aten.ne.*", 0, Kind::NotEqual, kBinary},
    {"aten.lt.*", 0, Kind::Less, kBinary},
    {"aten.le.*", 0, Kind::LessOrEqual, kBinary},
    {"aten.gt.*", 0, Kind::Greater, kBinary},
    {"aten.ge.*", 0, Kind::GreaterOrEqual, kBinary},

    {"aten.native_dropout", CannotFail},
    {"aten.max_pool2d_with_indices_backward", CannotFail},
    {"aten.select_backward", CannotFail},
    {"aten.slice_backward", CannotFail},
};
// clang-format on

/// These are pointwise too, with or without the underscore of an operator that works in place.
constexpr StringLiteral kPointwise =
    "abs add addcdiv addcmul atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min copy "
    "cos cosh div elu elu_backward empty_like eq erf erfc exp exp2 expm1 fill floor floor_divide fmod ge gelu "
    "gelu_backward gt hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward isinf "
    "isnan le leaky_relu leaky_relu_backward lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor "
    "lt masked_fill maximum minimum mish mish_backward mul nan_to_num native_dropout native_dropout_backward ne neg "
    "pow reciprocal relu remainder round rsqrt rsub sgn sigmoid sigmoid_backward sign silu silu_backward sin sinh "
    "softplus softplus_backward sqrt sub tan tanh tanh_backward threshold threshold_backward trunc xlogy zero";

struct ArgumentType {
  StringRef name;
  /// How a message calls the type.
  StringRef description;
  bool (*accepts)(Attribute);
};

bool isOutputMask(Attribute argument) {
  auto list = dyn_cast<ArrayAttr>(argument);
  return list && list.size() == 3 && llvm::all_of(list, llvm::IsaPred<BoolAttr>);
}

constexpr ArgumentType kArgumentTypes[] = {
    {"Tensor", "a tensor", [](Attribute each) { return isa<OperandAttr>(each); }},
    {"int", "an integer", [](Attribute each) { return isa<IntegerAttr, SizeAttr>(each); }},
    {"float", "a number", [](Attribute each) { return isa<FloatAttr, IntegerAttr, SizeAttr>(each); }},
    {"bool", "a Boolean", [](Attribute each) { return isa<BoolAttr>(each); }},
    {"bool[3]", "three Booleans", isOutputMask},
    {"list", "a list", [](Attribute each) { return isa<ArrayAttr>(each); }},
    {"any", "a value", [](Attribute /*each*/) { return true; }},
};

struct Parameter {
  explicit Parameter(StringRef text) : name(text.split(' ').second) {
    StringRef spelling = text.split(' ').first;
    isOptional = spelling.consume_back("?");
    if (size_t number = 0; !spelling.split('<').second.rtrim('>').getAsInteger(10, number))
      rank = number;
    type = llvm::find_if(kArgumentTypes, [&](const auto &each) { return each.name == spelling.split('<').first; });
    if (type == std::end(kArgumentTypes))
      llvm::report_fatal_error("an operator's signature has an unknown type in '" + text + "'");
  }

  bool acceptsArgument(CallOp call, size_t number) const {
    const Attribute argument = argumentOf(call, number);
    if (!argument)
      return isOptional;
    return type->accepts(argument) && (!rank || typeOf(tensorOf(call, number)).getSizes().size() == rank);
  }

  StringRef name;
  const ArgumentType *type = nullptr;
  std::optional<size_t> rank;
  bool isOptional = false;
};

/// A row with its name and its signature parsed.
struct Operator {
  explicit Operator(const Row &row) : callee(row.name), properties(row.properties), kind(row.kind) {
    hasAllOverloads = callee.consume_back(".*");
    auto [arguments, count] = row.signature.split(" -> ");
    for (const StringRef text : llvm::split(arguments, ", "))
      if (!text.empty())
        parameters.emplace_back(text);
    allowsMoreResults = count.consume_back("+") || count.empty();
    llvm::to_integer(count, results);
  }

  StringRef callee;
  unsigned properties;
  Kind kind;
  bool hasAllOverloads = false;
  SmallVector<Parameter, 0> parameters;
  unsigned results = 0;
  bool allowsMoreResults = false;
};

/// "aten.add" for "aten.add.Tensor".
StringRef withoutOverload(StringRef callee) { return callee.take_front(callee.find('.', callee.find('.') + 1)); }

/// The operator of which `callee` is some overload, or null.
const Operator *findOperator(StringRef callee) {
  static const llvm::StringMap<Operator> operators = [] {
    llvm::StringMap<Operator> byName;
    for (const Row &row : kRows)
      if (!byName.try_emplace(withoutOverload(row.name), row).second)
        llvm::report_fatal_error("the table of operators has two rows for " + withoutOverload(row.name));
    return byName;
  }();
  const auto found = operators.find(withoutOverload(callee));
  return found == operators.end() ? nullptr : &found->second;
}

/// The operator whose signature holds for this call, or null.
const Operator *findOverload(CallOp call) {
  const Operator *found = findOperator(call.getCallee());
  return found != nullptr && (found->hasAllOverloads || found->callee == call.getCallee()) ? found : nullptr;
}

ArrayRef<Parameter> parametersOf(CallOp call) {
  const Operator *found = findOverload(call);
  return found == nullptr ? ArrayRef<Parameter>() : found->parameters;
}

} // namespace

Kind kindOf(Operation *op) {
  auto call = dyn_cast<CallOp>(op);
  const Operator *found = call ? findOverload(call) : nullptr;
  return found == nullptr ? Kind::Other : found->kind;
}

bool hasProperty(CallOp call, Property property) {
  static const llvm::StringSet<> pointwise(llvm::from_range, llvm::split(kPointwise, ' '));
  if (StringRef name = withoutOverload(call.getCallee()).rtrim('_');
      property == Pointwise &&
      (kindOf(call) == Kind::Where || (name.consume_front("aten.") && pointwise.contains(name))))
    return true;
  const Operator *found = findOperator(call.getCallee());
  return found != nullptr && (found->properties & property) != 0;
}

StringRef calleeFor(Kind kind) {
  return findOperator(llvm::find_if(kRows, [&](const Row &row) { return row.kind == kind; })->name)->callee;
}

std::optional<size_t> findArgument(CallOp call, StringRef name) {
  for (auto [number, parameter] : llvm::enumerate(parametersOf(call)))
    if (parameter.name == name)
      return number;
  return std::nullopt;
}

bool hasUnnamedArguments(CallOp call) { return call.getArguments().size() > parametersOf(call).size(); }

LogicalResult verifySignature(CallOp call) {
  const Operator *known = findOverload(call);
  if (known == nullptr)
    return success();
  const auto refuse = [&] { return call.emitOpError("of ") << call.getCallee() << " needs "; };
  for (auto [number, parameter] : llvm::enumerate(known->parameters))
    if (!parameter.acceptsArgument(call, number))
      return refuse() << parameter.type->description
                      << (parameter.rank ? " of rank " + std::to_string(*parameter.rank) : "") << " for `"
                      << parameter.name << "`, its argument " << number + 1;
  // ATen's schemas gain arguments from release to release, and the runtime's own do not.
  if (call.getCallee().starts_with("fsdpc.") && !known->parameters.empty() && hasUnnamedArguments(call))
    return refuse() << known->parameters.size() << " arguments, not " << call.getArguments().size();
  if (call.getNumResults() < known->results || (call.getNumResults() > known->results && !known->allowsMoreResults))
    return refuse() << (known->allowsMoreResults ? "at least " : "") << known->results
                    << (known->results == 1 ? " result" : " results") << ", not " << call.getNumResults();
  auto attention = dyn_cast<AnyAttentionOp>(*call);
  return attention ? attention.verifyGroups() : success();
}

} // namespace fsdpc::compute
