#pragma once

// What the compiler says about a program. The runtime follows it, and decides nothing.

#include "schema/Mesh.h"
#include "schema/Quantized.h"
#include "schema/Rules.h"
#include "schema/Settings.h"
#include "schema/Spaces.h"

#include <span>
#include <string>
#include <variant>
#include <vector>

namespace fsdpc::schema {

/// A constant, or an entry of the table of sizes that depend on the dimensions.
struct Size {
  int64_t encoded = 0;

  static Size ofEntry(int64_t entry) { return {-1 - entry}; }
  bool isConstant() const { return encoded >= 0; }
  /// The dimensions are the table's first entries.
  size_t entry() const { return -1 - encoded; }
  int64_t in(std::span<const int64_t> table) const { return isConstant() ? encoded : table[entry()]; }
  bool operator==(const Size &) const = default;
};

inline Shape evaluate(std::span<const Size> sizes, std::span<const int64_t> table) {
  Shape shape(sizes.size());
  std::ranges::transform(sizes, shape.begin(), [&](Size size) { return size.in(table); });
  return shape;
}

struct DimInfo {
  int64_t low = 1;
  int64_t high = 1;
  /// Why `low` is above 1, if it is.
  std::string reason;
  /// Whether a call gives it its size, and not the batch.
  bool isComputed = false;
  /// A batch's size is a multiple of this.
  int64_t step = 1;
  /// Whether it follows from the rank and the earlier dimensions. If it is the rank's index along an axis of the mesh,
  /// `rankStride` is that axis's stride.
  bool isDerived = false;
  int64_t rankStride = 0;
  FSDPC_FIELDS(low, high, reason, isComputed, step, isDerived, rankStride)

  bool isOfBatch() const { return !isComputed && !isDerived; }
};

/// How a token file fills a batch key.
enum class TokenRole : uint8_t { None, Tokens, NextTokens, Ones };

struct InputInfo {
  std::string key;
  Dtype dtype = kDefaultDtype;
  std::vector<Size> sizes;
  std::optional<int64_t> indexLimit;
  std::optional<int64_t> ignoredIndex;
  TokenRole role = TokenRole::None;
  FSDPC_FIELDS(key, dtype, sizes, indexLimit, ignoredIndex, role)
};

struct TensorInfo {
  /// Tied tensors have several.
  std::vector<std::string> names;
  Dtype dtype = kDefaultDtype;
  Shape shape;
  /// The name of the frozen model, such as a teacher, that it belongs to. Its own names then start with that and a
  /// slash.
  std::string frozenModel = {};
  /// What its bytes stand for, if it is a quantised weight.
  std::optional<Quantized> quantized = std::nullopt;

  bool isSaved() const { return frozenModel.empty(); }
  const std::string &name() const { return names.front(); }
  int64_t elements() const { return elementsIn(shape); }
  int64_t bytes() const { return bytesOf(dtype, elements()); }
  /// The tensor as a state dict has it.
  TensorInfo dequantized() const {
    return quantized ? TensorInfo{names, quantized->dtype, quantized->shape, frozenModel} : *this;
  }
  bool operator==(const TensorInfo &) const = default;
};

struct ParameterInfo : TensorInfo {
  size_t segment = 0;
  int64_t offsetElements = 0;
  std::optional<int64_t> group;
  /// Whether this program computes its gradient.
  bool trained = false;
  /// If the model may skip it: the size that is above 0 after a micro-batch that has used it.
  std::optional<Size> usedIf = std::nullopt;
  FSDPC_FIELDS(names, dtype, shape, frozenModel, quantized, segment, offsetElements, group, trained, usedIf)
};

struct BufferInfo : TensorInfo {
  bool constant = false;
  /// Whether this program changes it.
  bool written = false;
  /// Into the program's constants. A buffer without it is read from the weights.
  std::optional<int64_t> valueOffset;
  FSDPC_FIELDS(names, dtype, shape, frozenModel, constant, written, valueOffset)

  bool isInStateDict() const { return !valueOffset && isSaved(); }
};

struct SegmentInfo {
  std::string name;
  Dtype dtype = kDefaultDtype;
  int64_t elements = 0;
  /// Whether it is stored a second time, as bfloat16.
  bool isRounded = false;
  /// The axis whose ranks each have a slab of its parameters. `elements` covers all slabs, and offsets count in one.
  std::optional<Axis> slabAxis = std::nullopt;
  FSDPC_FIELDS(name, dtype, elements, isRounded, slabAxis)

  bool operator==(const SegmentInfo &) const = default;
};

struct TensorType {
  Dtype dtype = kDefaultDtype;
  std::vector<Size> sizes;
  std::vector<Size> strides;
  FSDPC_FIELDS(dtype, sizes, strides)
};

struct Argument {
  struct None {};
  /// The call's next input.
  struct Input {};
  std::variant<None, Input, bool, int64_t, double, std::string, Dtype, Size, std::vector<Argument>> value;
};

struct SiteInfo {
  /// Such as "aten.sum.dim_IntList".
  std::string op;
  std::vector<Argument> arguments;
  /// Numbers of `Manifest::types`.
  std::vector<size_t> inputs;
  std::vector<size_t> results;
  std::optional<int64_t> randomKey;
  /// The model's file, line and module.
  std::string origin;
  /// The dimensions that it computes.
  std::vector<int64_t> binds = {};
  /// It runs only where this size is above 0.
  std::optional<Size> condition = std::nullopt;
  /// It is added to `randomKey`, where the ranks that share a micro-batch must each draw numbers of their own.
  std::optional<Size> randomOffset = std::nullopt;
  /// Whether it works on other ranks' tokens, and so runs on a rank that has no micro-batch too.
  bool servesOthers = false;
  FSDPC_FIELDS(op, arguments, inputs, results, randomKey, origin, binds, condition, randomOffset, servesOthers)
};

/// An argument or a result of a function. The caller provides its memory.
struct ValueInfo {
  /// Empty unless it is a result that the caller reads.
  std::string name;
  /// A number of `Manifest::types`.
  size_t type = 0;
  /// For the largest batch, and rounded up so that the next may lie behind it.
  int64_t bytes = 0;
  FSDPC_FIELDS(name, type, bytes)
};

/// A function that the runtime calls.
struct FunctionInfo {
  std::string name;
  std::vector<ValueInfo> arguments;
  std::vector<ValueInfo> results;
  FSDPC_FIELDS(name, arguments, results)
};

/// The memory that a rank may take.
struct Budget {
  int64_t bytes = 0;
  /// All but the arena and the operators' workspace.
  int64_t fixedBytes = 0;
  int64_t workspaceBytes = 0;
  /// Whether `fixedBytes` includes gradient shards.
  bool hasGradients = false;
  FSDPC_FIELDS(bytes, fixedBytes, workspaceBytes, hasGradients)
};

/// What a program keeps off the device.
struct Offloading {
  /// By segment.
  std::vector<Places> places;
  /// The arenas of the activations that it moves.
  int64_t hostArenaBytes = 0;
  int64_t diskArenaBytes = 0;
  /// Unless the model's programs may offload, there is none. It is "" if they may use only the host's memory.
  std::optional<std::string> folder;
  FSDPC_FIELDS(places, hostArenaBytes, diskArenaBytes, folder)

  int64_t arenaBytesIn(Space space) const { return space == Space::Host ? hostArenaBytes : diskArenaBytes; }
  bool isAny() const { return uses(Space::Host) || uses(Space::Disk); }
  bool uses(Space space) const {
    return arenaBytesIn(space) > 0 || std::ranges::any_of(places, [&](const Places &each) {
             return each.weights == space || each.gradient == space || each.state == space;
           });
  }
};

struct Manifest {
  /// The values that a size of an input may take.
  DimInfo rangeOf(Size size) const {
    return size.isConstant() ? DimInfo{size.encoded, size.encoded, ""} : dims[size.entry()];
  }

  /// Whether the program has the functions "forward" and "backward" in place of "micro_batch".
  bool isSplit() const { return std::ranges::find(functions, "backward", &FunctionInfo::name) != functions.end(); }
  /// Whether it is a module call, with "call_forward" and perhaps "call_backward".
  bool isCall() const { return std::ranges::find(functions, "call_forward", &FunctionInfo::name) != functions.end(); }

  bool hasComputedDims() const { return std::ranges::any_of(dims, &DimInfo::isComputed); }
  bool maySkipParameters() const {
    return std::ranges::any_of(parameters, [](const ParameterInfo &each) { return each.usedIf.has_value(); });
  }

  std::string hash;
  /// If the model has collectives of its own, its code may differ from rank to rank. The ranks then compare this hash
  /// of the state and the collectives. Otherwise it is empty.
  std::string protocol;
  /// The step, from 1, at which this program takes over.
  int64_t firstStep = 1;
  /// Whether it evaluates, and does not train.
  bool isEvaluation = false;
  std::string precision;
  /// "cpu" or "cuda", and for the second the oldest GPU that will do, such as 80.
  std::string target;
  int64_t cudaArch = 0;
  Mesh mesh;
  int64_t arenaBytes = 0;
  size_t sizeCount = 0;
  int64_t accumulatorCount = 0;
  std::vector<DimInfo> dims;
  std::vector<InputInfo> inputs;
  std::vector<ParameterInfo> parameters;
  std::vector<BufferInfo> buffers;
  std::vector<SegmentInfo> segments;
  /// As exported.
  StepSettings settings;
  std::vector<StateInfo> states;
  /// In the order of `fsdpc_program.rules`.
  std::vector<RuleInfo> rules;
  std::vector<TensorType> types;
  std::vector<SiteInfo> sites;
  std::vector<std::string> reports;
  std::vector<FunctionInfo> functions;
  /// Files that belong beside the weights, by name.
  std::map<std::string, std::string> attachments;
  /// By a tensor's name: the other keys under which files may hold it, each with the element that it starts at.
  std::map<std::string, std::vector<std::pair<std::string, int64_t>>> sources;
  /// The names of the generated kernels and, if the CPU runs any, the level of x86-64 that they need.
  std::vector<std::string> kernels;
  std::string cpuArch;
  /// Whether its reductions can apply the update.
  bool updatesEarly = false;
  /// The sets of `fsdpc_mode` that its code tests for. It does the same in two modes that no set tells apart.
  std::vector<int64_t> modeSets;
  /// At the bottom of the arena: what one micro-batch leaves for the next.
  int64_t keptBytes = 0;
  std::optional<Budget> budget;
  Offloading offloading;
  /// How many numbers the function "count" sums over the global batch; 0 if there is no such function.
  int64_t counts = 0;
  /// Why a step must be one micro-batch, if it must.
  std::string indivisible;
  FSDPC_FIELDS(hash, protocol, firstStep, isEvaluation, precision, target, cudaArch, mesh, arenaBytes, sizeCount,
               accumulatorCount, dims, inputs, parameters, buffers, segments, settings, states, rules, types, sites,
               reports, functions, attachments, sources, kernels, cpuArch, updatesEarly, modeSets, keptBytes, budget,
               offloading, counts, indivisible)
};

} // namespace fsdpc::schema
