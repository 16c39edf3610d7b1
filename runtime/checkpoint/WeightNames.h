#pragma once

#include "runtime/checkpoint/WeightFiles.h"

#include <set>

namespace fsdpc {

/// How a model's names become keys of some weight files.
class WeightNames {
public:
  /// Chooses the prefix to drop or to add with which the files have the most of `names`, which are those of
  /// `frozenModel`, if that is not empty. With `needsModelName`, its name must be part of the keys.
  WeightNames(const WeightFiles &files, const std::vector<std::string> &names, std::string frozenModel,
              bool needsModelName);

  /// The key that the files have a tensor of this name under, or "".
  std::string find(const std::string &name) const;
  /// Whether the key is one of another model in the same files.
  bool isForeign(const std::string &key) const { return added_.ends_with('/') && !key.starts_with(added_); }

private:
  const WeightFiles &files_;
  std::string frozenModel_;
  std::set<std::string> names_;
  std::string dropped_;
  std::string added_;
};

} // namespace fsdpc
