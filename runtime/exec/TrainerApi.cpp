// fsdpc/trainer.h, on top of `Trainer`.

#include <fsdpc/trainer.h>

#include "runtime/comm/SharedMemoryCommunicator.h"
#include "runtime/cpu/CpuDevice.h"
#include "runtime/exec/Trainer.h"
#include "runtime/support/Error.h"

#include <ATen/ops/from_blob.h>

using namespace fsdpc;

struct fsdpc_trainer : Trainer {
  using Trainer::Trainer;
};

namespace {

thread_local std::string lastError;

template <typename Work> fsdpc_status guarded(Work work) noexcept {
  try {
    work();
    return FSDPC_OK;
  } catch (const std::exception &error) {
    lastError = messageOf(error);
    if (dynamic_cast<const CommunicationError *>(&error) != nullptr)
      return FSDPC_COMMUNICATION_ERROR;
    return dynamic_cast<const AgreedError *>(&error) != nullptr ? FSDPC_AGREED_ERROR : FSDPC_ERROR;
  }
}

Batch toBatch(const fsdpc_tensors &tensors) {
  Batch batch;
  for (const fsdpc_tensor &tensor : std::span(tensors.items, tensors.count))
    batch.push_back({tensor.name, tensor.dtype, Shape(tensor.shape, tensor.shape + tensor.rank), tensor.data});
  return batch;
}

/// The caller's memory for each parameter and buffer that it names, by the tensor's first name.
std::map<std::string, std::byte *> matchWeights(const State &state, const fsdpc_tensors &weights) {
  std::map<std::string, const TensorInfo *> known;
  for (const ParameterInfo &parameter : state.parameters())
    known[parameter.name()] = &parameter;
  for (const State::Buffer &buffer : state.buffers())
    known[buffer.info.name()] = &buffer.info;
  std::map<std::string, std::byte *> matched;
  for (const BatchTensor &tensor : toBatch(weights)) {
    const auto found = known.find(tensor.key);
    if (found == known.end() || nameOf(found->second->dtype) != tensor.dtype || found->second->shape != tensor.shape)
      throw Error("the model has no ", tensor.dtype, " tensor '", tensor.key, "' of shape ", formatShape(tensor.shape));
    matched[tensor.key] = static_cast<std::byte *>(tensor.data);
  }
  return matched;
}

} // namespace

const char *fsdpc_last_error() { return lastError.c_str(); }

fsdpc_status fsdpc_trainer_create(const fsdpc_job *job, uint64_t seed, const char *gemm, fsdpc_trainer **trainer) {
  return guarded([&] {
    if (job->size < 0 || (job->size > 0 && (job->rank < 0 || job->rank >= job->size)))
      throw Error("there is no rank ", job->rank, " among ", job->size);
    Job place = job->size > 0 ? Job{static_cast<int>(job->rank), static_cast<int>(job->size), job->name}
                              : Job::fromEnvironment().value_or(Job{});
    place.timeout = std::chrono::duration<double>(job->timeout_seconds);
    std::unique_ptr<Device> device = makeCpuDevice(gemmLibraryNamed(gemm));
    *trainer = new fsdpc_trainer(joinSharedMemory(place), std::move(device), seed);
  });
}

void fsdpc_trainer_destroy(fsdpc_trainer *trainer) { delete trainer; }

int64_t fsdpc_trainer_rank(fsdpc_trainer *trainer) { return trainer->communicator().rank(); }

int64_t fsdpc_trainer_size(fsdpc_trainer *trainer) { return trainer->communicator().size(); }

int64_t fsdpc_trainer_threads(fsdpc_trainer *trainer) { return threadsPerRank(trainer->communicator().size()); }

fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error) {
  return guarded([&] { agree(trainer->communicator(), {.call = call, .error = error}); });
}

fsdpc_status fsdpc_trainer_use(fsdpc_trainer *trainer, const char *path) {
  return guarded([&] { trainer->use(Program::load(path)); });
}

fsdpc_status fsdpc_trainer_set_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights) {
  return guarded([&] {
    const State &state = trainer->state();
    const auto sources = matchWeights(state, *weights);
    const auto fill = [&](const TensorInfo &info, int64_t firstElement, std::span<std::byte> target) {
      if (const auto source = sources.find(info.name()); source != sources.end())
        std::copy_n(source->second + bytesOf(info.dtype, firstElement), target.size(), target.begin());
    };
    for (size_t number = 0; number < state.parameters().size(); ++number)
      fill(state.parameters()[number], state.partOf(number).firstElement, state.bytesOf(Store::Weights, number));
    for (const State::Buffer &buffer : state.buffers())
      fill(buffer.info, 0, bytesOf(buffer.tensor));
  });
}

fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers) {
  return guarded([&] {
    const auto places = matchWeights(trainer->state(), *buffers);
    for (const State::Buffer &buffer : trainer->state().buffers())
      if (const auto place = places.find(buffer.info.name()); place != places.end())
        buffer.tensor.set_(at::from_blob(place->second, buffer.info.shape, buffer.tensor.options()));
  });
}

fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights) {
  return guarded([&] {
    std::map<std::string, std::byte *> targets;
    runTogether(trainer->communicator(), "state_dict", [&] { targets = matchWeights(trainer->state(), *weights); });
    trainer->gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
      if (const auto target = targets.find(info.name()); target != targets.end())
        std::ranges::copy(bytes, target->second);
    });
  });
}

fsdpc_status fsdpc_trainer_step(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                int64_t group_count, const fsdpc_group *groups, const char *refusal,
                                fsdpc_report_fn *report) {
  return guarded([&] {
    std::vector<Batch> microBatches;
    for (const fsdpc_tensors &batch : std::span(batches, batch_count))
      microBatches.push_back(toBatch(batch));
    std::vector<GroupSettings> settings;
    for (const fsdpc_group &group : std::span(groups, group_count))
      settings.push_back({group.lr, group.beta1, group.beta2, group.eps, group.weight_decay});
    for (const auto &[name, value] : trainer->step(microBatches, settings, refusal))
      report(name.c_str(), value);
  });
}
