#include "runtime/exec/Optimizer.h"

#include "runtime/exec/Orthogonalize.h"
#include "runtime/support/Error.h"

#include <ATen/ops/from_blob.h>

namespace fsdpc {
namespace {

bool isAdam(const GroupSettings &group) {
  return group.algorithm == Algorithm::AdamW || group.algorithm == Algorithm::Adam;
}

/// `step` counts from 1.
UpdateCoefficients<double> adamAt(int64_t step, const GroupSettings &group) {
  const auto steps = static_cast<double>(step);
  const bool isDecoupled = group.algorithm == Algorithm::AdamW;
  return {.decay = isDecoupled ? 1 - (group.lr * group.weightDecay) : 1,
          .l2 = isDecoupled ? 0 : group.weightDecay,
          .stepSize = group.lr / (1 - std::pow(group.beta1, steps)),
          .takeFirst = 1 - group.beta1,
          .keepSecond = group.beta2,
          .takeSecond = 1 - group.beta2,
          .correction = 1 / std::sqrt(1 - std::pow(group.beta2, steps)),
          .eps = group.eps};
}

/// The momentum buffer starts as the first gradient, undamped.
UpdateCoefficients<double> sgdWith(const GroupSettings &group, bool hasMomentum) {
  return {.l2 = group.weightDecay,
          .stepSize = group.lr,
          .keepFirst = group.momentum,
          .takeFirst = hasMomentum ? 1 - group.dampening : 1,
          .ofGradient = group.nesterov ? 1.0 : 0.0,
          .ofFirst = group.nesterov ? group.momentum : 1};
}

UpdateCoefficients<double> muonDirection(const GroupSettings &group) {
  return {.keepFirst = group.momentum,
          .takeFirst = 1 - group.momentum,
          .ofGradient = group.nesterov ? 1 - group.momentum : 0,
          .ofFirst = group.nesterov ? group.momentum : 1};
}

double muonLrFactor(const GroupSettings &group, const Shape &shape) {
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(shape[1]);
  if (group.adjustLr == "match_rms_adamw")
    return 0.2 * std::sqrt(std::max(rows, columns));
  return std::sqrt(group.adjustLr == "original" ? std::max(rows / columns, 1.0) : rows / columns);
}

} // namespace

Optimizer::Optimizer(const Manifest &manifest, const StepSettings &settings, State &state, Device &device)
    : manifest_(manifest), settings_(settings), state_(state), device_(device) {
  const std::vector<GroupSettings> &compiled = manifest.settings.groups;
  if (settings.groups.size() != compiled.size())
    throw Error("the program has ", compiled.size(), " optimizer groups, but the step has settings for ",
                settings.groups.size());
  for (size_t number = 0; number < compiled.size(); ++number)
    if (settings.groups[number].algorithm != compiled[number].algorithm)
      throw Error("the program's optimizer group ", number, " is of ", nameOf(compiled[number].algorithm),
                  ", but the step has settings for ", nameOf(settings.groups[number].algorithm));
}

const GroupSettings &Optimizer::groupOf(size_t parameter) const {
  return settings_.groups.at(manifest_.parameters[parameter].group.value_or(-1));
}

std::set<Store> Optimizer::storesOf(size_t parameter) const {
  const ParameterInfo &info = manifest_.parameters[parameter];
  if (!info.trained)
    return {};
  const GroupSettings &group = groupOf(parameter);
  std::set<Store> stores;
  if (isAdam(group))
    stores = {Store::Averages, Store::AverageSquares};
  else if (group.algorithm == Algorithm::Muon || group.momentum != 0)
    stores = {Store::Momentum};
  if (isNarrow(info.dtype))
    stores.insert(Store::Master);
  return stores;
}

void Optimizer::prepare() {
  for (const ParameterInfo &parameter : manifest_.parameters)
    if (parameter.trained)
      state_.provideGradients(parameter.segment);
  state_.provideOptimizerState([&](size_t parameter) { return storesOf(parameter); });
}

UpdateRange Optimizer::storageOf(size_t parameter) const {
  const auto dataIn = [&](Store store) { return state_.owned(store, parameter).bytes.data(); };
  return {.dtype = manifest_.parameters[parameter].dtype,
          .elements = state_.owned(Store::Weights, parameter).elements,
          .weights = dataIn(Store::Weights),
          .gradients = dataIn(Store::Gradients),
          .first = dataIn(isAdam(groupOf(parameter)) ? Store::Averages : Store::Momentum),
          .second = dataIn(Store::AverageSquares),
          .master = reinterpret_cast<float *>(dataIn(Store::Master))};
}

UpdateRange Optimizer::stepOf(size_t parameter) const {
  const GroupSettings &group = groupOf(parameter);
  const OptimizerRecord &record = state_.recordOf(parameter);
  UpdateRange range = storageOf(parameter);
  if (isAdam(group)) {
    range.rule = UpdateRule::Adam;
    range.coefficients = adamAt(record.steps + 1, group);
  } else if (group.algorithm == Algorithm::Muon) {
    range.rule = UpdateRule::Direction;
    range.coefficients = muonDirection(group);
  } else {
    range.rule = group.momentum != 0 ? UpdateRule::Momentum : UpdateRule::Plain;
    range.coefficients = sgdWith(group, record.stores.contains(Store::Momentum));
  }
  return range;
}

std::vector<UpdateRange> Optimizer::stepsIn(std::span<const int64_t> segments) const {
  const std::set<size_t> listed(segments.begin(), segments.end());
  std::vector<UpdateRange> ranges;
  for (size_t number = 0; number < manifest_.parameters.size(); ++number)
    if (manifest_.parameters[number].trained && listed.contains(manifest_.parameters[number].segment))
      ranges.push_back(stepOf(number));
  return ranges;
}

void Optimizer::gradientSquares(std::span<const int64_t> segments, const double *count, double *squares) {
  device_.sumSquares(stepsIn(segments), {.count = count}, squares);
}

void Optimizer::step(std::span<const int64_t> segments, const double *count, const double *wholeSquares,
                     double *squares) {
  GradientScale scale{.count = count};
  if (wholeSquares != nullptr) {
    const auto options = at::TensorOptions(Dtype::Double).device(device_.torchDevice());
    wholeSquares_ = at::from_blob(const_cast<double *>(wholeSquares), {}, options).clone();
    scale = {count, wholeSquares, guard().maxGradNorm.value_or(0), guard().skipNonfinite};
  }
  device_.update(stepsIn(isSkipped_ ? segments.first(0) : segments), scale, squares);
}

std::vector<Optimizer::Assignment> Optimizer::assign(std::span<const int64_t> entries, std::byte *room) const {
  std::vector<Assignment> assignments;
  std::map<int, int64_t> takenBytes;
  for (size_t entry = 0; entry < entries.size(); entry += 2) {
    const ParameterInfo &info = manifest_.parameters[entries[entry]];
    const auto rank = static_cast<int>(entries[entry + 1]);
    assignments.push_back({static_cast<size_t>(entries[entry]), rank, room + takenBytes[rank]});
    takenBytes[rank] += bytesOf(gradientDtypeOf(info.dtype), info.elements());
  }
  return assignments;
}

std::vector<Piece> Optimizer::directionsToGather(std::span<const int64_t> entries, std::byte *room) const {
  std::vector<Piece> pieces;
  for (const auto &[parameter, rank, whole] : assign(entries, room))
    std::ranges::copy(state_.piecesOf(Store::Gradients, parameter, rank == state_.rank() ? whole : nullptr),
                      std::back_inserter(pieces));
  return pieces;
}

void Optimizer::orthogonalizeOwn(std::span<const int64_t> entries, std::byte *room) {
  for (const auto &[parameter, rank, whole] : assign(entries, room)) {
    const ParameterInfo &info = manifest_.parameters[parameter];
    const auto options = at::TensorOptions(gradientDtypeOf(info.dtype)).device(device_.torchDevice());
    if (rank == state_.rank())
      orthogonalize(at::from_blob(whole, info.shape, options), groupOf(parameter), device_);
  }
}

std::vector<Piece> Optimizer::directionsToTakeBack(std::span<const int64_t> entries, std::byte *room) const {
  std::vector<Piece> pieces;
  for (const auto &[parameter, rank, whole] : assign(entries, room))
    for (const Piece &sent : state_.piecesOf(Store::Gradients, parameter, whole))
      pieces.push_back(
          {rank, sent.target,
           sent.owner == state_.shardIndex() ? state_.owned(Store::Gradients, parameter).bytes.data() : nullptr,
           sent.bytes});
  return pieces;
}

void Optimizer::applyDirections(std::span<const int64_t> entries) {
  std::vector<UpdateRange> ranges;
  for (size_t entry = 0; entry < entries.size(); entry += 2) {
    const GroupSettings &group = groupOf(entries[entry]);
    ranges.emplace_back(storageOf(entries[entry])).coefficients = {
        .decay = 1 - (group.lr * group.weightDecay),
        .stepSize = group.lr * muonLrFactor(group, manifest_.parameters[entries[entry]].shape)};
  }
  GradientScale scale;
  if (wholeSquares_.defined())
    scale = {.squares = wholeSquares_.const_data_ptr<double>(), .skipsNonfinite = guard().skipNonfinite};
  if (!isSkipped_)
    device_.update(ranges, scale, nullptr);
}

void Optimizer::finish() {
  for (size_t number = 0; number < manifest_.parameters.size(); ++number) {
    if (!manifest_.parameters[number].trained)
      continue;
    OptimizerRecord record = state_.recordOf(number);
    ++record.steps;
    record.stores.merge(storesOf(number));
    state_.setRecord(number, std::move(record));
  }
}

} // namespace fsdpc
