#include "runtime/checkpoint/WeightNames.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <array>
#include <set>

namespace fsdpc {
namespace {

/// Pairs of a prefix to drop and one to add, with the plainest first.
std::set<std::pair<std::string, std::string>> listRenamings(const WeightFiles &files,
                                                            const std::vector<std::string> &names) {
  constexpr int kMaxLevels = 3;
  std::set<std::pair<std::string, std::string>> renamings = {{"", ""}};
  // A number marks one of several blocks, whose weights are not another's.
  const auto isBlock = [](std::string_view prefix) {
    return prefix.size() > 1 && std::isdigit(static_cast<unsigned char>(prefix[prefix.size() - 2])) != 0;
  };
  for (const std::string &name : names) {
    size_t end = name.find('.') + 1;
    for (int level = 0; level < kMaxLevels && end != 0 && !isBlock(name.substr(0, end));
         ++level, end = name.find('.', end) + 1)
      renamings.emplace(name.substr(0, end), "");
  }
  for (const auto &[key, tensor] : files.tensors())
    if (const std::string prefix = key.substr(0, key.find('.') + 1);
        prefix.find('/') == std::string::npos && !isBlock(prefix))
      renamings.emplace("", prefix);
  return renamings;
}

} // namespace

WeightNames::WeightNames(const WeightFiles &files, const std::vector<std::string> &names, std::string frozenModel,
                         bool needsModelName)
    : files_(files), frozenModel_(std::move(frozenModel)), names_(names.begin(), names.end()) {
  // An export holds a frozen model under the names that it has here.
  const std::string own = frozenModel_ + "/";
  const auto first = files.tensors().lower_bound(own);
  if (needsModelName || (!frozenModel_.empty() && first != files.tensors().end() && first->first.starts_with(own))) {
    added_ = own;
    return;
  }
  std::pair<std::string, std::string> best;
  int64_t most = 0;
  std::string rival;
  for (const auto &renaming : listRenamings(files, names)) {
    std::tie(dropped_, added_) = renaming;
    const int64_t found = std::ranges::count_if(names, [&](const std::string &name) { return !find(name).empty(); });
    if (found > most)
      std::tie(best, most, rival) = std::tuple(renaming, found, "");
    else if (found == most && !best.second.empty() && !added_.empty())
      rival = added_;
  }
  if (!rival.empty())
    throw Error(files.name(), " holds the model twice, under '", printable(best.second), "' and under '",
                printable(rival), "'; save the one that you mean by itself");
  std::tie(dropped_, added_) = best;
}

std::string WeightNames::find(const std::string &name) const {
  // PEFT moves a layer that it wraps or copies one level down, and old files name a norm's parameters otherwise.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kSpellings = {
      {{"", ""},
       {".base_layer.", "."},
       {".original_module.", "."},
       {".modules_to_save.default.", "."},
       {"LayerNorm.weight", "LayerNorm.gamma"},
       {"LayerNorm.bias", "LayerNorm.beta"}}};
  const size_t ofModel = frozenModel_.empty() ? 0 : frozenModel_.size() + 1;
  // A name keeps its prefix if it would otherwise be another tensor's.
  const bool isDropped = dropped_.size() > ofModel && name.starts_with(dropped_) &&
                         !names_.contains(name.substr(0, ofModel) + name.substr(dropped_.size()));
  const size_t start = isDropped ? dropped_.size() : ofModel;
  for (const auto &[ours, theirs] : kSpellings) {
    std::string key = added_ + name.substr(std::min(start, name.size()));
    if (const size_t place = key.rfind(ours);
        place != std::string::npos && files_.tensors().contains(key.replace(place, ours.size(), theirs)))
      return key;
  }
  return "";
}

} // namespace fsdpc
