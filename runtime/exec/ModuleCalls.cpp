#include "runtime/exec/ModuleCalls.h"

#include "runtime/exec/Trainer.h"

#include <cstring>
#include <ranges>

namespace fsdpc {
namespace {

/// cuBLAS and cuDNN are fastest on tensors that start at multiples of this.
constexpr int64_t kSavedAlignmentBytes = 256;

/// The results of forward that have a name come first, and the others are saved.
std::span<const ValueInfo> savedOf(const Program &program) {
  const std::vector<ValueInfo> &results = program.signatureOf("call_forward").results;
  return {std::ranges::find(results, "", &ValueInfo::name), results.end()};
}

std::span<const ValueInfo> outputsOf(const Program &program) {
  const std::span results(program.signatureOf("call_forward").results);
  return results.first(results.size() - savedOf(program).size());
}

int64_t extentBytes(const TensorType &type, std::span<const int64_t> table) {
  const Shape sizes = evaluate(type.sizes, table);
  const Shape strides = evaluate(type.strides, table);
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    last += (sizes[axis] - 1) * strides[axis];
  return elementsIn(sizes) == 0 ? 0 : bytesOf(type.dtype, last + 1);
}

/// The batch's dimensions, and then each other one at its upper bound.
std::vector<int64_t> withComputedDims(const Manifest &manifest, std::vector<int64_t> dims) {
  for (const DimInfo &dim : manifest.dims)
    if (!dim.isOfBatch())
      dims.push_back(dim.high);
  return dims;
}

int64_t alignedForSaving(int64_t bytes) {
  return (bytes + kSavedAlignmentBytes - 1) / kSavedAlignmentBytes * kSavedAlignmentBytes;
}

/// A forward that computes dimensions saves all of them ahead of its tensors.
size_t bytesOfSavedDims(const Manifest &manifest) {
  return manifest.hasComputedDims() ? manifest.dims.size() * sizeof(int64_t) : 0;
}

/// The sizes of `ModuleCalls::keptForRepeats`. There are none without a pool, or if backward needs nothing of forward.
std::vector<int64_t> bytesForRepeats(const Program &program, std::span<const int64_t> sizes) {
  if (program.manifest().mesh.poolSize() == 1 || savedOf(program).empty())
    return {};
  std::vector<int64_t> bytes = {sizeof(int64_t)};
  for (const InputInfo &input : program.manifest().inputs)
    bytes.push_back(bytesOf(input.dtype, elementsIn(evaluate(input.sizes, sizes))));
  return bytes;
}

} // namespace

int64_t ModuleCalls::load(const std::shared_ptr<const Program> &program) {
  if (!program->manifest().isCall())
    throw Error("the program is a training step, and no module call");
  programs_.push_back(&trainer_.load(program));
  return std::ssize(programs_) - 1;
}

Executor *ModuleCalls::find(int64_t program) const {
  return program >= 0 && program < std::ssize(programs_) ? programs_[program] : nullptr;
}

std::vector<int64_t> ModuleCalls::sizesOf(const Call &call) const {
  const Executor *executor = find(call.program);
  if (executor == nullptr)
    throw Error("the trainer has no module call number ", call.program);
  const auto isWithin = [](int64_t size, const DimInfo &dim) { return dim.low <= size && size <= dim.high; };
  const std::vector<int64_t> dims = withComputedDims(executor->manifest(), call.dims);
  if (!std::ranges::equal(dims, executor->manifest().dims, isWithin))
    throw Error("the program does not take the dimensions ", formatShape(call.dims));
  return executor->program().evaluateSizes(dims, trainer_.state().rank());
}

std::vector<int64_t> ModuleCalls::savedOffsets(const Call &call) const {
  const std::vector<int64_t> sizes = sizesOf(call);
  const Program &program = find(call.program)->program();
  const Manifest &manifest = program.manifest();
  std::vector<int64_t> offsets = {alignedForSaving(static_cast<int64_t>(bytesOfSavedDims(manifest)))};
  for (const ValueInfo &saved : savedOf(program)) {
    // The rank does not know the other turns' sizes yet.
    const bool isUnknown = manifest.hasComputedDims() || manifest.mesh.poolSize() > 1;
    const int64_t bytes = isUnknown ? saved.bytes : extentBytes(manifest.types[saved.type], sizes);
    offsets.push_back(alignedForSaving(offsets.back() + bytes));
  }
  return offsets;
}

int64_t ModuleCalls::savedBytes(const Call &call) const {
  int64_t bytes = savedOffsets(call).back();
  for (const int64_t kept : bytesForRepeats(find(call.program)->program(), sizesOf(call)))
    bytes += alignedForSaving(kept);
  return bytes;
}

std::vector<std::span<std::byte>> ModuleCalls::keptForRepeats(const Call &call) const {
  std::vector<std::span<std::byte>> kept;
  int64_t end = savedOffsets(call).back();
  for (const int64_t bytes : bytesForRepeats(find(call.program)->program(), sizesOf(call)))
    kept.push_back(call.saved.subspan(std::exchange(end, end + alignedForSaving(bytes)), bytes));
  return kept;
}

void ModuleCalls::noteHeldTurn(const Call &call, int64_t turn) const {
  if (const auto kept = keptForRepeats(call); !kept.empty())
    trainer_.device().upload(trainer_.device().computeStream(), kept[0].data(), std::as_bytes(std::span(&turn, 1)));
}

void ModuleCalls::checkSaved(const Call &call) const {
  // A call without a backward has nothing to keep, not even the dimensions that it computes.
  if (const int64_t needed = savedBytes(call);
      (!call.saved.empty() || !savedOf(find(call.program)->program()).empty()) && std::ssize(call.saved) < needed)
    throw Error("the saved tensors take ", needed, " bytes, but there are only ", call.saved.size());
}

std::span<std::byte> ModuleCalls::appendSaved(const Call &call, std::vector<void *> &addresses) const {
  if (call.saved.empty())
    return {};
  const std::vector<int64_t> offsets = savedOffsets(call);
  for (const int64_t offset : std::span(offsets).first(offsets.size() - 1))
    addresses.push_back(call.saved.data() + offset);
  return call.saved.first(bytesOfSavedDims(find(call.program)->manifest()));
}

void ModuleCalls::addScratch(std::span<const ValueInfo> values, Results &results) const {
  Device &device = trainer_.device();
  for (const ValueInfo &value : values.first(trainer_.state().mesh().poolSize() > 1 ? values.size() : 0)) {
    device.runProgram([&] { results.scratch.push_back(device.temporary(device.computeStream(), value.bytes)); });
    results.discarded.push_back(results.scratch.back().data_ptr());
  }
}

RankPool::Turns ModuleCalls::takeTurns(const Call &call, const std::string &name,
                                       const std::function<void()> &prepare) {
  const RankPool::Turns turns = trainer_.pool().takeTurns(call.isIdle ? 0 : 1, 1, {});
  if (const Mesh &mesh = trainer_.state().mesh(); mesh.splitsWork())
    runTogether(trainer_.communicator(), name, [&] {
      if (call.isIdle && (turns.taken > 0 || mesh.expert > 1))
        throw Error("the ranks along the axes tensor, context and expert work together, so all of them must run ", name,
                    ", and this one does not; give them the same path through the model, or use no such axis");
      prepare();
    });
  return turns;
}

std::string ModuleCalls::runForward(const Call &call, std::optional<BoundBatch> own, std::vector<void *> addresses) {
  Executor &executor = *find(call.program);
  const std::optional<RankPool::Work> work = trainer_.pool().share(
      own ? std::optional(RankPool::Work{std::move(*own), call.seed}) : std::nullopt, trainer_.pooled_.get());
  return errorOf([&] {
    const std::span savedDims = work ? appendSaved(call, addresses) : std::span<std::byte>();
    addresses.resize(executor.program().signatureOf("call_forward").results.size());
    executor.runForward(*trainer_.arena_, work ? &work->batch : nullptr, work ? work->seed : 0, addresses);
    if (Device &device = trainer_.device(); !savedDims.empty())
      device.upload(device.computeStream(), savedDims.data(), std::as_bytes(std::span(executor.dims())));
  });
}

std::string ModuleCalls::runBackward(const Call &call, bool adds, std::optional<BoundBatch> own,
                                     std::span<void *const> results) {
  Executor &executor = *find(call.program);
  std::optional<RankPool::Work> work = trainer_.pool().share(
      own ? std::optional(RankPool::Work{std::move(*own), call.seed}) : std::nullopt, trainer_.pooled_.get());
  return errorOf([&] {
    const FunctionInfo &function = executor.program().signatureOf("call_backward");
    std::vector<void *> addresses;
    if (work) {
      std::ranges::transform(work->batch.inputs, std::back_inserter(addresses), &std::span<std::byte>::data);
      if (const std::span savedDims = appendSaved(call, addresses); !savedDims.empty())
        std::memcpy(work->batch.dims.data(), trainer_.device().read(savedDims).data(), savedDims.size());
      addresses.resize(function.arguments.size());
      addresses.insert(addresses.end(), results.begin(), results.end());
    }
    addresses.resize(function.arguments.size() + function.results.size());
    executor.runBackward(*trainer_.arena_, work ? &work->batch.dims : nullptr, adds, work ? work->seed : 0, addresses);
  });
}

void ModuleCalls::append(const Call &call, std::span<const ValueInfo> expected, const Batch &tensors,
                         std::vector<void *> &addresses) const {
  if (tensors.size() != expected.size())
    throw Error("the program takes ", expected.size(), " tensors here, not ", tensors.size());
  const std::vector<int64_t> sizes = sizesOf(call);
  for (size_t number = 0; number < tensors.size(); ++number) {
    const BatchTensor &tensor = tensors[number];
    const TensorType &type = find(call.program)->manifest().types[expected[number].type];
    const int64_t elements = elementsIn(evaluate(type.sizes, sizes));
    if (tensor.dtype != nameOf(type.dtype) || elementsIn(tensor.shape) != elements)
      throw Error("'", tensor.key, "' is ", tensor.dtype, formatShape(tensor.shape), ", but must have ", elements,
                  " elements of ", nameOf(type.dtype));
    addresses.push_back(tensor.data);
  }
}

void ModuleCalls::forward(const Call &call, const Batch &inputs, const Batch &outputs) {
  Executor *executor = find(call.program);
  std::optional<BoundBatch> bound;
  Results results;
  trainer_.agreeOn(executor, {.call = "a module's forward"}, [&](Intent & /*own*/) {
    const std::span expected = outputsOf(executor->program());
    if (call.isIdle)
      return;
    bound = bindBatch(executor->manifest(), inputs, trainer_.device());
    if (bound->dims != withComputedDims(executor->manifest(), call.dims))
      throw Error("the inputs have the dimensions ", formatShape(bound->dims), ", not ", formatShape(call.dims));
    append(call, expected, outputs, results.own);
    checkSaved(call);
  });
  trainer_.prepareMemory(*executor);
  trainer_.prepareForward(*executor, 0, nullptr);
  const RankPool::Turns turns =
      takeTurns(call, "a module's forward", [&] { addScratch(outputsOf(executor->program()), results); });
  if (bound) {
    const std::vector<std::span<std::byte>> kept = keptForRepeats(call);
    for (size_t input = 1; input < kept.size(); ++input)
      trainer_.device().upload(trainer_.device().computeStream(), kept[input].data(), bound->inputs[input - 1]);
    noteHeldTurn(call, turns.taken - 1);
  }
  std::string error;
  for (const std::optional<int64_t> number : turns.own) {
    const std::string latest =
        runForward(call, number ? bound : std::nullopt, number ? results.own : results.discarded);
    error = error.empty() ? latest : error;
  }
  agree(trainer_.communicator(),
        {.call = "the end of a module's forward", .error = error, .isJointWork = trainer_.state().mesh().splitsWork()});
}

void ModuleCalls::backward(const Call &call, bool adds, const Batch &ofOutputs, const Batch &ofInputs) {
  Executor *executor = find(call.program);
  const FunctionInfo *function = nullptr;
  BoundBatch gradients;
  Results results;
  std::vector<std::span<std::byte>> kept;
  int64_t held = -1;
  const Agreed agreed = trainer_.agreeOn(executor, {.call = "a module's backward"}, [&](Intent &own) {
    function = &executor->program().signatureOf("call_backward");
    if (call.isIdle)
      return;
    const auto expected =
        std::span(function->arguments).first(function->arguments.size() - savedOf(executor->program()).size());
    std::vector<void *> addresses;
    append(call, expected, ofOutputs, addresses);
    gradients.dims = withComputedDims(executor->manifest(), call.dims);
    for (size_t number = 0; number < expected.size(); ++number)
      gradients.inputs.emplace_back(
          static_cast<std::byte *>(addresses[number]),
          bytesOf(executor->manifest().types[expected[number].type].dtype, elementsIn(ofOutputs[number].shape)));
    checkSaved(call);
    append(call, function->results, ofInputs, results.own);
    if (kept = keptForRepeats(call); !kept.empty())
      std::memcpy(&held, trainer_.device().read(kept[0]).data(), sizeof(held));
    // After an earlier backward, the last turn must be repeated too, and then by all ranks.
    own.count = !kept.empty() && held != trainer_.state().mesh().poolSize() - 1 ? 1 : 0;
  });
  trainer_.prepareMemory(*executor);
  executor->provideGradients();
  Results outputs;
  const RankPool::Turns turns = takeTurns(call, "a module's backward", [&] {
    addScratch(function->results, results);
    addScratch(outputsOf(executor->program()), outputs);
  });
  const bool repeats = trainer_.state().mesh().poolSize() > 1 && !savedOf(executor->program()).empty();
  if (!kept.empty())
    noteHeldTurn(call, -1);

  std::string error;
  for (bool isFirst = true; const std::optional<int64_t> number : std::views::reverse(turns.own)) {
    if (repeats && (!isFirst || agreed.count != 0)) {
      const auto inputs =
          number ? std::optional(BoundBatch{{kept.begin() + 1, kept.end()}, gradients.dims}) : std::nullopt;
      const std::string latest = runForward(call, inputs, outputs.discarded);
      error = error.empty() ? latest : error;
    }
    const std::string latest = runBackward(call, adds || !isFirst, number ? std::optional(gradients) : std::nullopt,
                                           number ? results.own : results.discarded);
    isFirst = false;
    error = error.empty() ? latest : error;
  }
  agree(
      trainer_.communicator(),
      {.call = "the end of a module's backward", .error = error, .isJointWork = trainer_.state().mesh().splitsWork()});
}

} // namespace fsdpc
