#include "runtime/exec/Optimizer.h"

#include "runtime/exec/Orthogonalize.h"
#include "runtime/support/Error.h"

#include <ATen/ops/zeros.h>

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

std::set<Store> storesFor(const ParameterInfo &info, const StepSettings &settings) {
  if (!info.trained)
    return {};
  const GroupSettings &group = settings.groups.at(info.group.value_or(-1));
  std::set<Store> stores;
  if (isAdam(group))
    stores = {Store::Averages, Store::AverageSquares};
  else if (group.algorithm == Algorithm::Muon || group.momentum != 0)
    stores = {Store::Momentum};
  if (isNarrow(info.dtype))
    stores.insert(Store::Master);
  return stores;
}

} // namespace

int64_t plannedBytes(const Manifest &manifest) {
  int64_t weights = 0;
  for (const SegmentInfo &segment : manifest.segments)
    weights +=
        bytesOf(segment.dtype, segment.elements) + (segment.isRounded ? bytesOf(Dtype::BFloat16, segment.elements) : 0);
  int64_t sharded = 0;
  for (const ParameterInfo &info : manifest.parameters)
    if (info.trained)
      sharded += bytesOf(gradientDtypeOf(info.dtype), info.elements()) *
                 ((manifest.updatesEarly ? 0 : 1) + std::ssize(storesFor(info, manifest.settings)));
  return manifest.arenaBytes + (weights / (manifest.mesh.resident ? 1 : manifest.mesh.shards)) +
         (sharded / manifest.mesh.shards);
}

Optimizer::Optimizer(const Manifest &manifest, State &state)
    : manifest_(manifest), state_(state), device_(state.device()),
      table_(at::zeros({std::ssize(manifest.parameters), 2, sizeof(UpdateStep)},
                       at::TensorOptions(Dtype::Byte).device(device_.torchDevice()))),
      wholeSquares_(at::zeros({}, table_.options().dtype(Dtype::Double))) {}

const GroupSettings &Optimizer::groupOf(size_t parameter) const {
  return settings_.groups.at(manifest_.parameters[parameter].group.value_or(-1));
}

std::set<Store> Optimizer::storesOf(size_t parameter) const {
  return storesFor(manifest_.parameters[parameter], settings_);
}

void Optimizer::prepare(const StepSettings &settings) {
  const std::vector<GroupSettings> &compiled = manifest_.settings.groups;
  if (settings.groups.size() != compiled.size())
    throw Error("the program has ", compiled.size(), " optimizer groups, but the step has settings for ",
                settings.groups.size());
  for (size_t number = 0; number < compiled.size(); ++number)
    if (settings.groups[number].algorithm != compiled[number].algorithm)
      throw Error("the program's optimizer group ", number, " is of ", nameOf(compiled[number].algorithm),
                  ", but the step has settings for ", nameOf(settings.groups[number].algorithm));
  settings_ = settings;
  state_.provideOptimizerState([&](size_t parameter) { return storesOf(parameter); });
}

void Optimizer::provideGradients() {
  for (const ParameterInfo &parameter : manifest_.parameters)
    if (parameter.trained)
      state_.provideGradients(parameter.segment);
}

uint64_t Optimizer::fingerprint() const {
  const auto bits = [](double value) { return std::bit_cast<uint64_t>(value); };
  uint64_t digest = mix({bits(guard().maxGradNorm.value_or(0)), guard().skipNonfinite ? 1U : 0U});
  for (const GroupSettings &group : settings_.groups)
    if (group.algorithm == Algorithm::Muon)
      digest = mix({digest, static_cast<uint64_t>(group.nsSteps), bits(group.nsA), bits(group.nsB), bits(group.nsC),
                    bits(group.eps)});
  return digest;
}

UpdateStep Optimizer::stepOf(size_t parameter) const {
  const GroupSettings &group = groupOf(parameter);
  const OptimizerRecord &record = state_.recordOf(parameter);
  if (isAdam(group))
    return {UpdateRule::Adam, adamAt(record.steps + 1, group)};
  if (group.algorithm == Algorithm::Muon)
    return {UpdateRule::Direction, muonDirection(group)};
  return {group.momentum != 0 ? UpdateRule::Momentum : UpdateRule::Plain,
          sgdWith(group, record.stores.contains(Store::Momentum))};
}

void Optimizer::uploadTable() {
  std::vector<UpdateStep> steps(2 * manifest_.parameters.size());
  for (size_t number = 0; number < manifest_.parameters.size(); ++number) {
    if (!manifest_.parameters[number].trained)
      continue;
    steps[2 * number] = stepOf(number);
    if (const GroupSettings &group = groupOf(number); group.algorithm == Algorithm::Muon)
      steps[(2 * number) + 1].coefficients = {.decay = 1 - (group.lr * group.weightDecay),
                                              .stepSize =
                                                  group.lr * muonLrFactor(group, manifest_.parameters[number].shape)};
  }
  device_.upload(device_.computeStream(), bytesOf(table_).data(), std::as_bytes(std::span(steps)));
}

UpdateRange Optimizer::rangeOf(size_t parameter, size_t half) const {
  const auto dataIn = [&](Store store) { return state_.owned(store, parameter).bytes.data(); };
  const bool isRounded = manifest_.segments[manifest_.parameters[parameter].segment].isRounded;
  return {.step = static_cast<const UpdateStep *>(table_.const_data_ptr()) + (2 * parameter) + half,
          .dtype = manifest_.parameters[parameter].dtype,
          .elements = state_.owned(Store::Weights, parameter).elements,
          .weights = dataIn(Store::Weights),
          .gradients = dataIn(Store::Gradients),
          .first = dataIn(isAdam(groupOf(parameter)) ? Store::Averages : Store::Momentum),
          .second = dataIn(Store::AverageSquares),
          .master = reinterpret_cast<float *>(dataIn(Store::Master)),
          .rounded = isRounded ? reinterpret_cast<c10::BFloat16 *>(dataIn(Store::Rounded)) : nullptr};
}

std::vector<UpdateRange> Optimizer::rangesIn(std::span<const int64_t> segments) const {
  const std::set<size_t> listed(segments.begin(), segments.end());
  std::vector<UpdateRange> ranges;
  for (size_t number = 0; number < manifest_.parameters.size(); ++number)
    if (manifest_.parameters[number].trained && listed.contains(manifest_.parameters[number].segment))
      ranges.push_back(rangeOf(number));
  return ranges;
}

void Optimizer::gradientSquares(std::span<const int64_t> segments, const double *count, double *squares) {
  device_.computeStream().run(
      [=, this, ranges = rangesIn(segments)] { device_.sumSquares(ranges, {.count = count}, squares); });
}

void Optimizer::step(std::span<const int64_t> segments, const double *count, const double *wholeSquares,
                     const double *loss, double *squares) {
  GradientScale scale{.count = count};
  if (wholeSquares != nullptr) {
    device_.computeStream().run([=, this] { wholeSquares_.copy_(device_.wrap(wholeSquares, {}, Dtype::Double)); });
    scale = {count, wholeSquares, guard().maxGradNorm.value_or(0), guard().skipNonfinite ? loss : nullptr};
  }
  device_.computeStream().run([=, this, ranges = rangesIn(segments)] { device_.update(ranges, scale, squares); });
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
    for (const Piece &piece : state_.piecesOf(Store::Gradients, parameter, rank == state_.rank() ? whole : nullptr))
      pieces.emplace_back(piece).audience = Team{rank, 1, 1};
  return pieces;
}

void Optimizer::orthogonalizeOwn(std::span<const int64_t> entries, std::byte *room) {
  for (const auto &[parameter, rank, whole] : assign(entries, room)) {
    const ParameterInfo &info = manifest_.parameters[parameter];
    if (rank == state_.rank())
      device_.computeStream().run([this, matrix = device_.wrap(whole, info.shape, gradientDtypeOf(info.dtype)),
                                   group = groupOf(parameter)] { orthogonalize(matrix, group, device_); });
  }
}

std::vector<Piece> Optimizer::directionsToTakeBack(std::span<const int64_t> entries, std::byte *room) const {
  std::vector<Piece> pieces;
  for (const auto &[parameter, rank, whole] : assign(entries, room))
    for (const Piece &sent : state_.piecesOf(Store::Gradients, parameter, whole))
      pieces.push_back(
          {rank, sent.target,
           sent.owner == state_.shardIndex() ? state_.owned(Store::Gradients, parameter).bytes.data() : nullptr,
           sent.bytes, state_.holdersOf(sent.owner)});
  return pieces;
}

void Optimizer::applyDirections(std::span<const int64_t> entries, const double *loss) {
  std::vector<UpdateRange> ranges;
  for (size_t entry = 0; entry < entries.size(); entry += 2)
    ranges.push_back(rangeOf(entries[entry], 1));
  const GradientScale scale{.squares = wholeSquares_.const_data_ptr<double>(),
                            .loss = guard().skipNonfinite ? loss : nullptr};
  device_.computeStream().run([=, this] { device_.update(ranges, scale, nullptr); });
}

std::map<size_t, OptimizerRecord> Optimizer::nextRecords() const {
  std::map<size_t, OptimizerRecord> records;
  for (size_t number = 0; number < manifest_.parameters.size(); ++number) {
    if (!manifest_.parameters[number].trained)
      continue;
    OptimizerRecord &record = records[number] = state_.recordOf(number);
    ++record.steps;
    record.stores.merge(storesOf(number));
  }
  return records;
}

} // namespace fsdpc
