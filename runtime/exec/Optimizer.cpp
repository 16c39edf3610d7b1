#include "runtime/exec/Optimizer.h"

#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/support/Error.h"

#include <ATen/ops/zeros.h>

#include <set>

namespace fsdpc {

int64_t plannedBytes(const Manifest &manifest) {
  int64_t weights = 0;
  const auto placesOf = [&](size_t parameter) {
    return manifest.offloading.places[manifest.parameters[parameter].segment];
  };
  for (size_t number = 0; const SegmentInfo &segment : manifest.segments)
    if (manifest.offloading.places[number++].weights == Space::Device)
      weights += bytesOf(segment.dtype, segment.elements) +
                 (segment.isRounded ? bytesOf(Dtype::BFloat16, segment.elements) : 0);
  int64_t sharded = 0;
  for (const ParameterInfo &info : manifest.parameters)
    if (info.trained && !manifest.updatesEarly && manifest.offloading.places[info.segment].gradient == Space::Device)
      sharded += bytesOf(gradientDtypeOf(info.dtype), info.elements());
  std::set<std::pair<size_t, std::string_view>> touched;
  for (const RuleInfo &rule : manifest.rules)
    for (const Ref &ref : rule.condition ? std::span<const Ref>() : rule.touched)
      for (const std::vector<size_t> &members : rule.applications)
        touched.emplace(members[ref.member], ref.key);
  int64_t whole = 0;
  for (const StateInfo &info : manifest.states)
    if (touched.contains({info.parameter, info.key}) && placesOf(info.parameter).state == Space::Device)
      (info.split.isWhole() ? whole : sharded) += bytesOf(info.dtype, info.split.elements);
  return manifest.arenaBytes + whole + (weights / (manifest.mesh.resident ? 1 : manifest.mesh.shards)) +
         (sharded / manifest.mesh.shards);
}

Optimizer::Optimizer(const Program &program, State &state, const std::map<std::string, UpdateKernel> &kernels)
    : manifest_(program.manifest()), state_(state), device_(state.device()), kernels_(kernels), rules_(program, state),
      table_(at::zeros({std::ssize(rules_.numbers())}, at::TensorOptions(Dtype::Double).device(device_.torchDevice()))),
      ranges_(manifest_.segments.size()) {
  for (const auto &[name, function] : program.hostUpdates()) {
    checkProcessor(manifest_.cpuArch);
    hostKernels_[&kernels.at(name)] = {reinterpret_cast<fsdpc_update_kernel *>(function)};
  }
}

bool Optimizer::mayFail() const {
  return std::ranges::any_of(manifest_.rules, [](const RuleInfo &rule) {
    return rule.kernel.empty() && !rule.applications.empty() && !rule.applications.front().empty();
  });
}

void Optimizer::provideGradients() {
  for (const ParameterInfo &parameter : manifest_.parameters)
    if (parameter.trained)
      state_.provideGradients(parameter.segment);
}

void Optimizer::noteUses(std::span<const int64_t> sizes) {
  for (size_t number = 0; number < uses_.size(); ++number)
    if (const std::optional<Size> usedIf = manifest_.parameters[number].usedIf; !usedIf || usedIf->in(sizes) > 0)
      uses_[number] = '1';
}

std::set<size_t> Optimizer::findUnused(Communicator &communicator) const {
  std::set<size_t> unused;
  if (!manifest_.maySkipParameters())
    return unused;
  const std::vector<std::string> all = communicator.exchange(uses_);
  for (size_t number = 0; number < uses_.size(); ++number)
    if (std::ranges::all_of(all, [&](const std::string &uses) { return uses.at(number) == '0'; }))
      unused.insert(number);
  return unused;
}

void Optimizer::prepare(Communicator &communicator, const StepSettings &settings) {
  rules_.evaluate(settings, findUnused(communicator));
  state_.declared().provide(communicator, rules_.touched());
  if (listedFor_ != std::pair(rules_.applies(), state_.arrangement()))
    listRanges();
  state_.settings.setAll(settings.groups);
}

void Optimizer::uploadTable() {
  device_.upload(device_.computeStream(), bytesOf(table_).data(), std::as_bytes(rules_.numbers()));
}

UpdateRange Optimizer::rangeOf(size_t parameter, std::optional<size_t> application) const {
  const ParameterInfo &info = manifest_.parameters[parameter];
  UpdateRange range{.elements = state_.owned(Store::Gradients, parameter).elements};
  const auto addStored = [&](Store store) {
    range.addTensor(state_.owned(store, parameter).bytes.data(), bytesOf(dtypeIn(store, info.dtype)));
  };
  addStored(Store::Gradients);
  if (!application)
    return range;
  const Rules::Application &applied = rules_.applications()[*application];
  range.kernel = &kernels_.at(applied.rule->kernel);
  range.numbers = numbers(*application);
  for (const Ref &tensor : std::span(applied.rule->tensors).subspan(1)) {
    if (tensor.kind != Ref::Kind::State) {
      addStored(tensor.kind == Ref::Kind::Rounded ? Store::Rounded : Store::Weights);
      continue;
    }
    const size_t number = rules_.stateOf(applied, tensor);
    const StateInfo &declared = state_.declared()[number].info;
    // All ranks must come to the same verdict, so this does not look at this rank's part.
    if (declared.split.elements != info.elements() ||
        (state_.mesh().shards > 1 && declared.split != state_.splitOf(parameter)))
      throw AgreedError("a kernel takes ", state_.declared().describe(number),
                        ", which is not split like its parameter");
    range.addTensor(state_.declared().partOf(number).bytes.data(), bytesOf(declared.dtype));
  }
  return range;
}

void Optimizer::listRanges() {
  listedFor_.reset();
  std::vector<std::optional<size_t>> applicationOf(manifest_.parameters.size());
  for (size_t number = 0; number < rules_.applications().size(); ++number) {
    const Rules::Application &application = rules_.applications()[number];
    if (applies(number) && !application.rule->kernel.empty() &&
        std::exchange(applicationOf[application.members.front()], number))
      throw AgreedError("two of the optimizer's rules apply to '",
                        manifest_.parameters[application.members.front()].name(), "' in one step");
  }
  ranges_.assign(manifest_.segments.size(), {});
  for (size_t number = 0; number < manifest_.parameters.size(); ++number)
    if (const ParameterInfo &info = manifest_.parameters[number]; info.trained && info.elements() > 0)
      if (const UpdateRange range = rangeOf(number, applicationOf[number]); range.elements > 0)
        ranges_[info.segment].push_back(range);
  listedFor_ = {rules_.applies(), state_.arrangement()};
}

std::vector<UpdateRange> Optimizer::rangesIn(std::span<const int64_t> segments, bool applies) const {
  std::vector<UpdateRange> ranges;
  for (const int64_t segment : segments)
    ranges.insert(ranges.end(), ranges_[segment].begin(), ranges_[segment].end());
  for (UpdateRange &range : applies ? std::span<UpdateRange>() : ranges) {
    range.kernel = nullptr;
    range.tensorCount = 1;
  }
  return ranges;
}

void Optimizer::runOnHost(std::span<const int64_t> segments, bool applies, const double *scale, const double *skip,
                          double *squares) {
  // The host may have evaluated the next step's rules by the time that this one's kernels run.
  const auto numbers = std::make_shared<std::vector<double>>(rules_.numbers().begin(), rules_.numbers().end());
  std::vector<UpdateRange> ranges = rangesIn(segments, applies);
  for (UpdateRange &range : ranges) {
    if (range.kernel != nullptr) {
      range.kernel = &hostKernels_.at(range.kernel);
      range.numbers = numbers->data() + (range.numbers - guard());
    }
  }
  state_.offload().updateOnHost(device_.computeStream(), ranges, numbers, scale, skip, squares);
}

void Optimizer::run(std::span<const int64_t> segments, bool applies, const double *scale, const double *skip,
                    double *squares) {
  Stream &stream = device_.computeStream();
  if (!state_.isAnyOffloaded()) {
    stream.run([=, this, ranges = rangesIn(segments, applies)] {
      device_.update(ranges, scale, skip, squares, /*adds=*/false);
    });
    return;
  }
  std::array<std::vector<int64_t>, 2> byProcessor;
  for (const int64_t segment : segments)
    byProcessor[state_.places()[segment].updatesOnHost && manifest_.target != "cpu" ? 1 : 0].push_back(segment);
  stream.run([sum = device_.wrap(squares, {}, Dtype::Double)] { sum.zero_(); });
  state_.offload().update(stream, rangesIn(byProcessor[0], applies), scale, skip, squares);
  if (!byProcessor[1].empty())
    runOnHost(byProcessor[1], applies, scale, skip, squares);
}

void Optimizer::gradientSquares(std::span<const int64_t> segments, const double *scale, double *squares) {
  run(segments, /*applies=*/false, scale, nullptr, squares);
}

void Optimizer::step(std::span<const int64_t> segments, const double *scale, const double *skip, double *squares) {
  run(segments, /*applies=*/true, scale, skip, squares);
}

} // namespace fsdpc
