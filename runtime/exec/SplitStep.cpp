#include "runtime/exec/SplitStep.h"

#include "runtime/exec/BufferBackup.h"
#include "runtime/exec/Facts.h"
#include "runtime/exec/Trainer.h"

#include <c10/util/ScopeExit.h>

namespace fsdpc {
namespace {

/// Has the executor time its work while the result lives, unless `profile` is null.
auto profileIn(Executor &executor, Profile *profile) {
  executor.setProfile(profile);
  return c10::make_scope_exit([&executor] { executor.setProfile(nullptr); });
}

} // namespace

void SplitStep::allocate(Forward &forward) const {
  const Program &program = forward.executor->program();
  const Manifest &manifest = program.manifest();
  Device &device = trainer_.device();
  // The block has the size of the largest batch, so that the device's pool can hand it to any later forward.
  int64_t bytes = 0;
  for (const ValueInfo &argument : program.signatureOf("backward").arguments)
    bytes += argument.bytes;
  device.runProgram([&] { forward.storage = device.temporary(device.computeStream(), bytes); });
  device.poison(bytesOf(forward.storage));
  for (std::byte *next = bytesOf(forward.storage).data();
       const ValueInfo &argument : program.signatureOf("backward").arguments)
    forward.tensors.push_back(std::exchange(next, next + argument.bytes));

  std::vector<int64_t> largest(manifest.dims.size());
  std::ranges::transform(manifest.dims, largest.begin(), &DimInfo::high);
  const std::vector<int64_t> sizes = program.evaluateSizes(forward.dims.value_or(largest), trainer_.state().rank());
  for (size_t number = 1; const ValueInfo &result : program.signatureOf("forward").results) {
    void *data = forward.tensors[number++];
    if (result.name.empty())
      continue;
    const TensorType &type = manifest.types[result.type];
    forward.results.push_back({result.name, std::string(nameOf(type.dtype)), evaluate(type.sizes, sizes), data});
    if (!forward.dims)
      std::ignore = device.wrap(data, forward.results.back().shape, type.dtype).zero_();
  }
}

std::unique_ptr<Forward> SplitStep::forward(const Batch *batch) {
  Executor *executor = trainer_.executor_;
  auto forward = std::make_unique<Forward>();
  std::optional<BoundBatch> bound;
  std::optional<BufferBackup> backup;
  const Agreed agreed =
      trainer_.agreeOn(executor, {.call = "forward", .count = batch != nullptr ? 1 : 0}, [&](Intent &own) {
        if (!executor->manifest().isSplit())
          throw Error("the program has a fused step, and no separate forward; compile it with --split-backward");
        const State &state = trainer_.state();
        forwards_ = std::exchange(step_, state.step) == state.step ? forwards_ : 0;
        own.facts.push_back({"the number of forwards in this step", concat(forwards_)});
        if (batch != nullptr)
          bound = bindBatch(executor->manifest(), *batch, trainer_.device());
        // The masks are those of the fused step's micro-batch of the same number.
        *forward = {.owner = this,
                    .executor = executor,
                    .step = step_,
                    .number = forwards_,
                    .seed = trainer_.seedOf(forwards_),
                    .dims = bound ? std::optional(bound->dims) : std::nullopt};
        allocate(*forward);
        trainer_.device().runProgram([&] { backup.emplace(state); });
      });
  if (agreed.count == 0)
    throw AgreedError("no rank has a batch for this forward");
  trainer_.prepareMemory(*executor);
  const auto profiling = profileIn(*executor, trainer_.profile_.get());
  trainer_.prepareForward(*executor, bound ? 1 : 0, [&](int64_t /*number*/) { return *bound; });
  const std::string error = errorOf([&] {
    executor->runForward(*trainer_.arena_, bound ? &*bound : nullptr, forward->seed,
                         std::span(forward->tensors).subspan(1));
  });
  try {
    agree(trainer_.communicator(), {.call = "the end of forward", .error = error});
  } catch (const AgreedError &) {
    backup->restore();
    throw;
  }
  if (forward->dims)
    forward->dims = executor->dims();
  ++forwards_;
  return forward;
}

Fact SplitStep::backwardsSoFar() const { return {"the number of backwards in the gradients", concat(backwards_)}; }

void SplitStep::checkBackward(const Forward *forward) const {
  if (forward == nullptr || forward->owner != this)
    throw Error("backward needs a forward of the same trainer");
  if (forward->step != trainer_.state().step)
    throw Error("the forward ran after ", forward->step, " steps, but the weights are now those after ",
                trainer_.state().step, "; run each backward before the update");
  const auto &parameters = forward->executor->manifest().parameters;
  for (size_t number = 0; backwards_ > 0 && number < parameters.size(); ++number)
    if (parameters[number].trained != source_->manifest().parameters[number].trained)
      throw Error("'", parameters[number].name(),
                  "' has a gradient in only some of this step's backwards; update or clear the gradients first");
}

void SplitStep::backward(const Forward *forward, const double *gradient) {
  Device &device = trainer_.device();
  const bool isOwn = forward != nullptr && forward->owner == this;
  Executor *executor = isOwn ? forward->executor : trainer_.executor_;
  trainer_.agreeOn(executor, {.call = "backward", .facts = {backwardsSoFar()}}, [&](Intent &own) {
    checkBackward(forward);
    own.facts.push_back({"the forward whose backward runs", concat("number ", forward->number + 1, " of the step")});
    const double one = 1;
    device.upload(device.computeStream(), static_cast<std::byte *>(forward->tensors[0]),
                  std::as_bytes(std::span(gradient != nullptr ? gradient : &one, 1)));
  });
  trainer_.prepareMemory(*executor);
  executor->provideGradients();
  const auto profiling = profileIn(*executor, trainer_.profile_.get());
  const int64_t earlier = std::exchange(backwards_, 0);
  const std::string error = errorOf([&] {
    executor->runBackward(*trainer_.arena_, forward->dims ? &*forward->dims : nullptr, earlier > 0, forward->seed,
                          forward->tensors);
  });
  agree(trainer_.communicator(),
        {.call = "the end of backward", .error = error.empty() ? "" : error + "; the gradients have been cleared"});
  backwards_ = earlier + 1;
  source_ = earlier == 0 ? executor : source_;
  hasSeveralSources_ = earlier > 0 && (hasSeveralSources_ || executor != source_);
}

Part SplitStep::gradientOf(size_t parameter) const {
  if (backwards_ == 0)
    throw Error("there are no gradients: no backward has run since they were last applied or cleared");
  if (const ParameterInfo &info = source_->manifest().parameters[parameter]; !info.trained)
    throw Error("'", info.name(), "' has no gradient, because it is frozen or the loss does not depend on it");
  return trainer_.state().owned(Store::Gradients, parameter);
}

void SplitStep::checkUpdate() const {
  if (backwards_ == 0)
    throw Error("there are no gradients to apply: no backward has run since they were last applied or cleared");
  if (hasSeveralSources_)
    throw Error("the gradients come from several programs, and an update knows the counts of only one");
  if (backwards_ > 1 && !source_->manifest().indivisible.empty())
    throw Error("the batch cannot be divided among ", backwards_, " backwards: ", source_->manifest().indivisible);
  if (backwards_ > 1 && source_->manifest().counts > 0)
    throw Error("the loss needs counts of the global batch, but each of the ", backwards_,
                " forwards has counted only its own batches; update after each backward, or return the loss as "
                "(sum, count)");
}

void SplitStep::update(const StepSettings &settings) {
  Executor *executor = backwards_ > 0 ? source_ : trainer_.executor_;
  Intent intent{.call = "update", .facts = factsOf(settings)};
  intent.facts.push_back(backwardsSoFar());
  trainer_.agreeOn(executor, intent, [&](Intent & /*own*/) {
    checkUpdate();
    checkSettings(settings.groups, executor->manifest().settings.groups);
  });
  trainer_.prepareMemory(*executor);
  trainer_.settle();
  executor->optimizer().prepare(trainer_.communicator(), settings);
  const auto profiling = profileIn(*executor, trainer_.profile_.get());
  const StepPlan plan{.microBatches = std::exchange(backwards_, 0), .isGuarded = settings.guard.isOn()};
  trainer_.endStep(*executor, plan, settings.guard.skipNonfinite, nullptr);
}

} // namespace fsdpc
