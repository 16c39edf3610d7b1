#include "runtime/exec/ModuleCalls.h"

#include "runtime/exec/Trainer.h"

#include <cstring>

namespace fsdpc {
namespace {

/// cuBLAS and cuDNN are fastest on tensors that start at multiples of this.
constexpr int64_t kSavedAlignmentBytes = 256;

/// The results of forward that have a name come first, and the others are saved.
std::span<const ValueInfo> savedOf(const Program &program) {
  const std::vector<ValueInfo> &results = program.signatureOf("call_forward").results;
  return {std::ranges::find(results, "", &ValueInfo::name), results.end()};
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
  return savedOffsets(call).back() * trainer_.state().mesh().poolSize();
}

void ModuleCalls::checkSaved(const Call &call) const {
  // A call without a backward has nothing to keep, not even the dimensions that it computes.
  if (const int64_t needed = savedBytes(call);
      (!call.saved.empty() || !savedOf(find(call.program)->program()).empty()) && std::ssize(call.saved) < needed)
    throw Error("the saved tensors take ", needed, " bytes, but there are only ", call.saved.size());
}

std::span<std::byte> ModuleCalls::appendSaved(const Call &call, int64_t turn, std::vector<void *> &addresses) const {
  if (call.saved.empty())
    return {};
  const std::vector<int64_t> offsets = savedOffsets(call);
  const std::span ofTurn = call.saved.subspan(turn * offsets.back());
  for (const int64_t offset : std::span(offsets).first(offsets.size() - 1))
    addresses.push_back(ofTurn.data() + offset);
  return ofTurn.first(bytesOfSavedDims(find(call.program)->manifest()));
}

void ModuleCalls::runTurns(const Call &call, const std::string &name, const std::optional<BoundBatch> &own,
                           std::span<const ValueInfo> results, const std::vector<void *> &ownResults,
                           const std::function<void(const Turn &)> &run) {
  const RankPool pool = trainer_.pool();
  const RankPool::Turns turns = pool.takeTurns(own ? 1 : 0, 1, {});
  std::vector<at::Tensor> scratch;
  std::vector<void *> discarded;
  if (const Mesh &mesh = trainer_.state().mesh(); mesh.poolSize() * mesh.expert > 1)
    runTogether(trainer_.communicator(), name, [&] {
      if (!own && (turns.taken > 0 || mesh.expert > 1))
        throw Error("the ranks along the axes tensor, context and expert work together, so all of them must run ", name,
                    ", and this one does not; give them the same path through the model, or use no such axis");
      Device &device = trainer_.device();
      for (const ValueInfo &result : results.first(mesh.poolSize() > 1 ? results.size() : 0)) {
        device.runProgram([&] { scratch.push_back(device.temporary(device.computeStream(), result.bytes)); });
        discarded.push_back(scratch.back().data_ptr());
      }
    });
  std::string error;
  for (int64_t turn = 0; const std::optional<int64_t> number : turns.own) {
    const std::optional<RankPool::Work> work =
        pool.share(number ? std::optional(RankPool::Work{*own, call.seed}) : std::nullopt, trainer_.pooled_.get());
    const std::string latest = errorOf([&] { run({turn, work ? &*work : nullptr, number ? ownResults : discarded}); });
    error = error.empty() ? latest : error;
    ++turn;
  }
  agree(trainer_.communicator(), {.call = "the end of " + name, .error = error});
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
  std::span<const ValueInfo> results;
  std::vector<void *> ownResults;
  trainer_.agreeOn(executor, {.call = "a module's forward"}, [&](Intent & /*own*/) {
    results = executor->program().signatureOf("call_forward").results;
    results = results.first(results.size() - savedOf(executor->program()).size());
    if (call.isIdle)
      return;
    bound = bindBatch(executor->manifest(), inputs, trainer_.device());
    if (bound->dims != withComputedDims(executor->manifest(), call.dims))
      throw Error("the inputs have the dimensions ", formatShape(bound->dims), ", not ", formatShape(call.dims));
    append(call, results, outputs, ownResults);
    checkSaved(call);
  });
  trainer_.prepareMemory(*executor);
  trainer_.prepareForward(*executor, 0, nullptr);
  runTurns(call, "a module's forward", bound, results, ownResults, [&](const Turn &turn) {
    std::vector<void *> addresses = turn.results;
    const std::span savedDims =
        turn.work != nullptr ? appendSaved(call, turn.number, addresses) : std::span<std::byte>();
    addresses.resize(results.size() + savedOf(executor->program()).size());
    executor->runForward(*trainer_.arena_, turn.work != nullptr ? &turn.work->batch : nullptr,
                         turn.work != nullptr ? turn.work->seed : 0, addresses);
    if (Device &device = trainer_.device(); !savedDims.empty())
      device.upload(device.computeStream(), savedDims.data(), std::as_bytes(std::span(executor->dims())));
  });
}

void ModuleCalls::backward(const Call &call, bool adds, const Batch &ofOutputs, const Batch &ofInputs) {
  Executor *executor = find(call.program);
  const FunctionInfo *function = nullptr;
  std::optional<BoundBatch> gradients;
  std::vector<void *> ownResults;
  trainer_.agreeOn(executor, {.call = "a module's backward"}, [&](Intent & /*own*/) {
    function = &executor->program().signatureOf("call_backward");
    if (call.isIdle)
      return;
    const auto expected =
        std::span(function->arguments).first(function->arguments.size() - savedOf(executor->program()).size());
    std::vector<void *> addresses;
    append(call, expected, ofOutputs, addresses);
    gradients = {{}, withComputedDims(executor->manifest(), call.dims)};
    for (size_t number = 0; number < expected.size(); ++number)
      gradients->inputs.emplace_back(
          static_cast<std::byte *>(addresses[number]),
          bytesOf(executor->manifest().types[expected[number].type].dtype, elementsIn(ofOutputs[number].shape)));
    checkSaved(call);
    append(call, function->results, ofInputs, ownResults);
  });
  trainer_.prepareMemory(*executor);
  executor->provideGradients();
  runTurns(call, "a module's backward", gradients, function->results, ownResults, [&](const Turn &turn) {
    std::vector<void *> addresses;
    std::vector<int64_t> dims;
    if (turn.work != nullptr) {
      dims = turn.work->batch.dims;
      std::ranges::transform(turn.work->batch.inputs, std::back_inserter(addresses), &std::span<std::byte>::data);
      if (const std::span savedDims = appendSaved(call, turn.number, addresses); !savedDims.empty())
        std::memcpy(dims.data(), trainer_.device().read(savedDims).data(), savedDims.size());
      addresses.resize(function->arguments.size());
      addresses.insert(addresses.end(), turn.results.begin(), turn.results.end());
    }
    addresses.resize(function->arguments.size() + function->results.size());
    executor->runBackward(*trainer_.arena_, turn.work != nullptr ? &dims : nullptr, adds || turn.number > 0,
                          turn.work != nullptr ? turn.work->seed : 0, addresses);
  });
}

} // namespace fsdpc
