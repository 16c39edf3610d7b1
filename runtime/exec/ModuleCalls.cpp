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

/// The batch's dimensions, and then each computed one at its upper bound.
std::vector<int64_t> withComputedDims(const Manifest &manifest, std::vector<int64_t> dims) {
  for (const DimInfo &dim : manifest.dims)
    if (dim.isComputed)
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
  return executor->program().evaluateSizes(dims);
}

std::vector<int64_t> ModuleCalls::savedOffsets(const Call &call) const {
  const std::vector<int64_t> sizes = sizesOf(call);
  const Program &program = find(call.program)->program();
  const Manifest &manifest = program.manifest();
  std::vector<int64_t> offsets = {alignedForSaving(static_cast<int64_t>(bytesOfSavedDims(manifest)))};
  for (const ValueInfo &saved : savedOf(program)) {
    const int64_t bytes = manifest.hasComputedDims() ? saved.bytes : extentBytes(manifest.types[saved.type], sizes);
    offsets.push_back(alignedForSaving(offsets.back() + bytes));
  }
  return offsets;
}

int64_t ModuleCalls::savedBytes(const Call &call) const { return savedOffsets(call).back(); }

void ModuleCalls::appendSaved(const Call &call, std::vector<void *> &addresses) const {
  const std::vector<int64_t> offsets = savedOffsets(call);
  if (std::ssize(call.saved) < offsets.back())
    throw Error("the saved tensors take ", offsets.back(), " bytes, but there are only ", call.saved.size());
  for (const int64_t offset : std::span(offsets).first(offsets.size() - 1))
    addresses.push_back(call.saved.data() + offset);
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
  std::vector<void *> addresses;
  trainer_.agreeOn(executor, {.call = "a module's forward"}, [&](Intent & /*own*/) {
    const std::span results(executor->program().signatureOf("call_forward").results);
    if (call.isIdle) {
      addresses.resize(results.size());
      return;
    }
    bound = bindBatch(executor->manifest(), inputs, trainer_.device());
    if (bound->dims != withComputedDims(executor->manifest(), call.dims))
      throw Error("the inputs have the dimensions ", formatShape(bound->dims), ", not ", formatShape(call.dims));
    append(call, results.first(results.size() - savedOf(executor->program()).size()), outputs, addresses);
    appendSaved(call, addresses);
  });
  trainer_.prepareMemory(*executor);
  trainer_.prepareForward(*executor, 0, nullptr);
  runTogether(trainer_.communicator(), "the end of a module's forward", [&] {
    executor->runForward(*trainer_.arena_, bound ? &*bound : nullptr, call.seed, addresses);
    if (Device &device = trainer_.device(); bound && executor->manifest().hasComputedDims())
      device.upload(device.computeStream(), call.saved.data(), std::as_bytes(std::span(executor->dims())));
  });
}

void ModuleCalls::backward(const Call &call, bool adds, const Batch &ofOutputs, const Batch &ofInputs) {
  Executor *executor = find(call.program);
  std::vector<void *> addresses;
  trainer_.agreeOn(executor, {.call = "a module's backward"}, [&](Intent & /*own*/) {
    const FunctionInfo &function = executor->program().signatureOf("call_backward");
    if (call.isIdle) {
      addresses.resize(function.arguments.size() + function.results.size());
      return;
    }
    const size_t gradients = function.arguments.size() - savedOf(executor->program()).size();
    append(call, std::span(function.arguments).first(gradients), ofOutputs, addresses);
    appendSaved(call, addresses);
    append(call, function.results, ofInputs, addresses);
  });
  trainer_.prepareMemory(*executor);
  executor->provideGradients();
  runTogether(trainer_.communicator(), "the end of a module's backward", [&] {
    std::vector<int64_t> dims = withComputedDims(executor->manifest(), call.dims);
    if (const size_t bytes = bytesOfSavedDims(executor->manifest()); bytes > 0 && !call.isIdle)
      std::memcpy(dims.data(), trainer_.device().read(call.saved.first(bytes)).data(), bytes);
    executor->runBackward(*trainer_.arena_, call.isIdle ? nullptr : &dims, adds, call.seed, addresses);
  });
}

} // namespace fsdpc
