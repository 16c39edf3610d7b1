#pragma once

// The part of a manifest that describes the optimizer: its state, and the rules that update it.

#include "schema/Dtype.h"
#include "schema/Fields.h"

#include <optional>
#include <string>
#include <vector>

namespace fsdpc::schema {

using Shape = std::vector<int64_t>;

/// How the elements of a flattened tensor are divided among the shards of a replica.
struct Split {
  int64_t elements = 0;
  /// With 0, every rank holds the whole tensor.
  int64_t shardElements = 0;
  /// How far into shard 0 the tensor's first element lies.
  int64_t offsetElements = 0;
  /// Unless `slabElements` is 0, the tensor is first cut into slabs of that size, one for each of `slabs` ranks that
  /// lie `slabStride` apart. The fields above then split each slab over the replica's other ranks.
  int64_t slabElements = 0;
  int64_t slabStride = 1;
  int64_t slabs = 1;
  FSDPC_FIELDS(elements, shardElements, offsetElements, slabElements, slabStride, slabs)

  bool isWhole() const { return shardElements == 0; }
  /// The first element of a shard's part, and how many it has.
  int64_t firstIn(int64_t shard) const { return isWhole() ? 0 : edgeOf(shard, 0); }
  int64_t countIn(int64_t shard) const { return isWhole() ? elements : edgeOf(shard, 1) - edgeOf(shard, 0); }
  /// Where a shard's part starts or, for a `side` of 1, ends.
  int64_t edgeOf(int64_t shard, int64_t side) const {
    const int64_t inSlab = (shard / (slabStride * slabs) * slabStride) + (shard % slabStride) + side;
    const int64_t edge =
        std::clamp<int64_t>((inSlab * shardElements) - offsetElements, 0, slabElements > 0 ? slabElements : elements);
    return std::min((shard / slabStride % slabs * slabElements) + edge, elements);
  }
  bool operator==(const Split &) const = default;
};

/// A value that the optimizer keeps for a parameter. It outlives programs, which know it by parameter and key.
struct StateInfo {
  std::string key;
  size_t parameter = 0;
  Dtype dtype = kDefaultDtype;
  Shape shape;
  /// Whether it is one number, which the host keeps as a `double`.
  bool onHost = false;
  /// Whether state dicts have it as a Python number.
  bool isNumber = false;
  /// Host state has none.
  Split split;
  FSDPC_FIELDS(key, parameter, dtype, shape, onHost, isNumber, split)

  bool operator==(const StateInfo &) const = default;
};

/// Something that a rule reads or writes, for whichever parameters it is applied to.
struct Ref {
  enum class Kind : uint8_t { Weights, Gradient, Rounded, State, Presence, Setting };
  Kind kind = Kind::Weights;
  /// Of the state or the setting.
  std::string key;
  /// Which of the application's parameters it belongs to.
  size_t member = 0;
  /// For a setting of another group than the member's.
  std::optional<size_t> group;
  FSDPC_FIELDS(kind, key, member, group)
};

/// A step is refused if the rule applies and this output is 0.
struct Requirement {
  size_t output = 0;
  std::string message;
  FSDPC_FIELDS(output, message)
};

/// Host state or a setting that takes an output's value, unless the step is skipped.
struct Assignment {
  Ref target;
  size_t output = 0;
  FSDPC_FIELDS(target, output)
};

/// Describes one of `fsdpc_program.rules`. Truth values are 0.0 and 1.0.
struct RuleInfo {
  /// Host state, presences and settings.
  std::vector<Ref> inputs;
  /// The first outputs are the kernel's numbers.
  size_t outputCount = 0;
  /// The output that says whether the rule applies in a step. Without one, it always does.
  std::optional<size_t> condition;
  std::vector<Requirement> requirements;
  std::vector<Assignment> assignments;
  /// The device state that is read or set, and the part of that which becomes present.
  std::vector<Ref> touched;
  std::vector<Ref> set;
  /// The name of the elementwise kernel that does all of the rule's work on the device, or "".
  std::string kernel;
  std::vector<Ref> tensors;
  /// Each lists the numbers of its member parameters. Applications are numbered through all rules in order.
  std::vector<std::vector<size_t>> applications;
  FSDPC_FIELDS(inputs, outputCount, condition, requirements, assignments, touched, set, kernel, tensors, applications)
};

} // namespace fsdpc::schema
