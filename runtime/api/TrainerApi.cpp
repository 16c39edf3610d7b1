// fsdpc/trainer.h, on top of `Trainer`.

#include <fsdpc/trainer.h>

#include "runtime/checkpoint/Resume.h"
#include "runtime/checkpoint/Saver.h"
#include "runtime/checkpoint/Weights.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/exec/Trainer.h"
#include "runtime/support/Error.h"

using namespace fsdpc;

struct fsdpc_trainer : Trainer {
  using Trainer::Trainer;

  int ranksOnHost = 1;
  Saver saver;
  std::optional<FoundCheckpoint> found;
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

/// For what may run ahead of the device.
template <typename Work> fsdpc_status queued(fsdpc_trainer *trainer, Work work) noexcept {
  return guarded([&] { trainer->device().serve(work); });
}

/// For what reads or changes the state, which the last step must first have left.
template <typename Work> fsdpc_status settled(fsdpc_trainer *trainer, Work work) noexcept {
  return queued(trainer, [&] {
    trainer->settle();
    work();
  });
}

class CallersStore final : public MeetingPoint {
public:
  explicit CallersStore(const fsdpc_store &store) : store_(store) {}

  void set(const std::string &key, const std::string &value) override {
    if (store_.set(key.c_str(), value.data(), std::ssize(value)) < 0)
      throw Error("the store cannot be written");
  }

  std::string get(const std::string &key) override {
    constexpr size_t kUsualBytes = 4096;
    for (std::string value(kUsualBytes, '\0');;) {
      const int64_t room = std::ssize(value);
      const int64_t bytes = store_.get(key.c_str(), value.data(), room);
      if (bytes < 0)
        throw Error("the store did not answer");
      value.resize(bytes);
      if (bytes <= room)
        return value;
    }
  }

private:
  fsdpc_store store_;
};

Job jobOf(const fsdpc_job &given) {
  if (given.size < 0 || (given.size > 0 && (given.rank < 0 || given.rank >= given.size)))
    throw Error("there is no rank ", given.rank, " among ", given.size);
  if (given.size > 1 && given.store == nullptr)
    throw Error("the ranks have no store to meet at");
  Job job = given.size == 0 ? Job::fromEnvironment().value_or(Job{}) : Job{};
  if (given.size > 1)
    job = {.rank = static_cast<int>(given.rank),
           .size = static_cast<int>(given.size),
           .name = "",
           .mayBeSpread = true,
           .meetingPoint = std::make_shared<CallersStore>(*given.store),
           .masterAddress = variable("MASTER_ADDR")};
  job.timeout = std::chrono::duration<double>(given.timeout_seconds);
  return job;
}

Batch toBatch(const fsdpc_tensors &tensors) {
  Batch batch;
  for (const fsdpc_tensor &tensor : std::span(tensors.items, tensors.count))
    batch.push_back({tensor.name, tensor.dtype, Shape(tensor.shape, tensor.shape + tensor.rank), tensor.data});
  return batch;
}

/// The caller's memory for each parameter and buffer that it names, by the tensor's first name.
std::map<std::string, std::byte *> matchWeights(const State &state, const fsdpc_tensors &weights,
                                                Store store = Store::Weights) {
  std::map<std::string, const TensorInfo *> known;
  for (const ParameterInfo &parameter : state.parameters())
    known[parameter.name()] = &parameter;
  for (const State::Buffer &buffer : state.buffers())
    known[buffer.info.name()] = &buffer.info;
  std::map<std::string, std::byte *> matched;
  for (const BatchTensor &tensor : toBatch(weights)) {
    const auto found = known.find(tensor.key);
    if (found == known.end() || nameOf(dtypeIn(store, found->second->dtype)) != tensor.dtype ||
        found->second->shape != tensor.shape)
      throw Error("the model has no ", tensor.dtype, " tensor '", tensor.key, "' of shape ", formatShape(tensor.shape));
    matched[tensor.key] = static_cast<std::byte *>(tensor.data);
  }
  return matched;
}

size_t checkedParameter(const State &state, int64_t parameter) {
  if (parameter < 0 || parameter >= std::ssize(state.parameters()))
    throw Error("the model has no parameter number ", parameter);
  return parameter;
}

/// Where the caller wants a tensor, ready to be written; or null.
std::byte *placeIn(const std::map<std::string, std::byte *> &targets, const TensorInfo &info, Store store) {
  const auto target = targets.find(info.name());
  if (target == targets.end())
    return nullptr;
  prefault({target->second, static_cast<size_t>(bytesOf(dtypeIn(store, info.dtype), info.elements()))});
  return target->second;
}

Store checkedStore(int64_t state) {
  if (state < FSDPC_STATE_WEIGHTS || state > FSDPC_STATE_MASTER)
    throw Error("there is no state number ", state);
  return static_cast<Store>(state);
}

int64_t bitOf(Store store) { return int64_t{1} << static_cast<int>(store); }

void send(fsdpc_blob_fn *receive, const std::string &name, const std::string &bytes) {
  receive(name.c_str(), bytes.data(), std::ssize(bytes));
}

void sendAll(fsdpc_report_fn *report, Trainer &trainer) {
  for (const auto &[name, value] : report != nullptr ? trainer.settle() : Reports())
    report(name.c_str(), value);
}

} // namespace

const char *fsdpc_last_error() { return lastError.c_str(); }

fsdpc_status fsdpc_trainer_create(const fsdpc_job *job, const fsdpc_device *device, uint64_t seed,
                                  fsdpc_trainer **trainer) {
  return guarded([&] {
    const DeviceRequest request{.target = device->target,
                                .index = device->index >= 0 ? std::optional<int>(device->index) : std::nullopt,
                                .sharesGpus = device->share_gpus != 0,
                                .replays = device->no_cuda_graphs == 0,
                                .isStressed = device->stress != 0,
                                .gemm = device->gemm};
    const Meeting meeting = meet(jobOf(*job));
    *trainer = new fsdpc_trainer(openBackend(meeting, request), seed);
    (*trainer)->ranksOnHost = meeting.ranksOnHost;
  });
}

void fsdpc_trainer_destroy(fsdpc_trainer *trainer) { delete trainer; }

int64_t fsdpc_trainer_rank(fsdpc_trainer *trainer) { return trainer->communicator().rank(); }

int64_t fsdpc_trainer_size(fsdpc_trainer *trainer) { return trainer->communicator().size(); }

int64_t fsdpc_trainer_device_index(fsdpc_trainer *trainer) { return trainer->device().torchDevice().index(); }

int64_t fsdpc_trainer_threads(fsdpc_trainer *trainer) { return threadsPerRank(trainer->ranksOnHost); }

fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error, int64_t fact_count,
                                 const fsdpc_fact *facts) {
  return guarded([&] {
    Intent intent{.call = call, .error = error};
    for (const fsdpc_fact &fact : std::span(facts, fact_count))
      intent.facts.push_back({fact.description, fact.value});
    agree(trainer->communicator(), intent);
  });
}

fsdpc_status fsdpc_trainer_exchange(fsdpc_trainer *trainer, const void *data, int64_t bytes, fsdpc_blob_fn *receive) {
  return guarded([&] {
    agree(trainer->communicator(), {.call = "an exchange"});
    for (const std::string &message :
         trainer->communicator().exchange(std::string(static_cast<const char *>(data), bytes)))
      send(receive, "", message);
  });
}

fsdpc_status fsdpc_trainer_use(fsdpc_trainer *trainer, const char *path) {
  return queued(trainer, [&] { trainer->use(Program::load(path)); });
}

fsdpc_status fsdpc_trainer_follow_rank_zero(fsdpc_trainer *trainer, const fsdpc_tensors *tensors) {
  return guarded([&] {
    Communicator &communicator = trainer->communicator();
    std::map<std::string, std::byte *> places;
    trainer->agreeOn({.call = "following rank 0"}, [&] { places = matchWeights(trainer->state(), *tensors); });
    for (const BatchTensor &tensor : communicator.size() > 1 ? toBatch(*tensors) : Batch()) {
      const std::span bytes(places[tensor.key], bytesOf(dtypeNamed(tensor.dtype).value(), elementsIn(tensor.shape)));
      const std::vector<std::string> checksums = communicator.exchange(checksumOf(bytes));
      if (std::ranges::count(checksums, checksums.front()) != communicator.size())
        std::ranges::copy(std::as_bytes(std::span<const char>(fromRankZero(communicator, bytes))), bytes.begin());
    }
  });
}

fsdpc_status fsdpc_trainer_part(fsdpc_trainer *trainer, int64_t parameter, int64_t state, fsdpc_part *part) {
  return settled(trainer, [&] {
    const Part held = trainer->state().held(checkedStore(state), checkedParameter(trainer->state(), parameter));
    if (state == FSDPC_STATE_WEIGHTS)
      trainer->state().setWeightsLent(true);
    const OptimizerRecord &record = trainer->state().recordOf(parameter);
    *part = {held.bytes.data(), held.firstElement, held.elements, record.steps, 0};
    for (const Store store : record.stores)
      part->states |= bitOf(store);
  });
}

fsdpc_status fsdpc_trainer_return_parts(fsdpc_trainer *trainer) {
  return guarded([&] { trainer->state().setWeightsLent(false); });
}

fsdpc_status fsdpc_trainer_set_record(fsdpc_trainer *trainer, int64_t parameter, int64_t steps, int64_t states) {
  return settled(trainer, [&] {
    OptimizerRecord record{std::max<int64_t>(steps, 0)};
    for (const Store store : kOptimizerStores)
      if ((states & bitOf(store)) != 0)
        record.stores.insert(store);
    trainer->state().setRecord(checkedParameter(trainer->state(), parameter), std::move(record));
  });
}

fsdpc_status fsdpc_trainer_load_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                        fsdpc_blob_fn *receive) {
  return fsdpc_trainer_load_fitting_weights(trainer, path, frozen_model, 0, nullptr, receive);
}

fsdpc_status fsdpc_trainer_load_fitting_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                                int64_t count, const char *const *reshaped, fsdpc_blob_fn *receive) {
  return settled(trainer, [&] {
    WeightsOutcome outcome;
    runTogether(trainer->communicator(), "loading weights", [&] {
      outcome = loadWeights(*trainer, {.paths = {path},
                                       .frozenModel = frozen_model,
                                       .allowsMissing = true,
                                       .allowsUnused = true,
                                       .reshaped = std::set<std::string>(reshaped, reshaped + count)});
    });
    agree(trainer->communicator(),
          {.call = "loading weights",
           .facts = {{"the weights to load", concat("digest ", std::hex, outcome.digest), concat(" in ", path)}}});
    for (const std::string &name : outcome.missing)
      send(receive, "missing", name);
    for (const std::string &name : outcome.unused)
      send(receive, "unused", name);
  });
}

fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers) {
  return queued(trainer, [&] {
    const auto places = matchWeights(trainer->state(), *buffers);
    for (const State::Buffer &buffer : trainer->state().buffers())
      if (const auto place = places.find(buffer.info.name());
          place != places.end() && place->second != buffer.tensor.data_ptr())
        buffer.tensor.set_(trainer->device().wrap(place->second, buffer.info.shape, buffer.info.dtype));
  });
}

fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights) {
  return settled(trainer, [&] {
    std::map<std::string, std::byte *> targets;
    runTogether(trainer->communicator(), "state_dict", [&] { targets = matchWeights(trainer->state(), *weights); });
    trainer->gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
      if (std::byte *place = placeIn(targets, info, Store::Weights))
        std::ranges::copy(bytes, place);
    });
  });
}

fsdpc_status fsdpc_trainer_get_optimizer_state(fsdpc_trainer *trainer, int64_t count, const fsdpc_tensors *states) {
  return settled(trainer, [&] {
    std::map<Store, std::map<std::string, std::byte *>> targets;
    runTogether(trainer->communicator(), "optimizer_state_dict", [&] {
      for (int64_t state = 0; state < count; ++state)
        targets[checkedStore(state)] = matchWeights(trainer->state(), states[state], checkedStore(state));
    });
    trainer->gatherOptimizerState(
        [&](const TensorInfo &info, Store store) { return placeIn(targets[store], info, store); });
  });
}

fsdpc_status fsdpc_trainer_step(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                const char *settings, const char *refusal, fsdpc_report_fn *report) {
  return queued(trainer, [&] {
    std::vector<Batch> microBatches;
    for (const fsdpc_tensors &batch : std::span(batches, batch_count))
      microBatches.push_back(toBatch(batch));
    StepSettings parsed;
    const std::string error = *refusal != '\0' ? refusal : errorOf([&] { parsed = StepSettings::parse(settings); });
    trainer->step(microBatches, parsed, error);
    sendAll(report, *trainer);
  });
}

fsdpc_status fsdpc_trainer_evaluate(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                    const char *refusal, fsdpc_report_fn *report) {
  return queued(trainer, [&] {
    trainer->evaluate(batch_count, [&](int64_t number) { return toBatch(batches[number]); }, refusal);
    sendAll(report, *trainer);
  });
}

fsdpc_status fsdpc_trainer_numbers(fsdpc_trainer *trainer, fsdpc_blob_fn *receive) {
  return guarded([&] {
    for (const auto &[name, number] : trainer->numbers())
      receive(name.c_str(), number.const_data_ptr(), sizeof(double));
  });
}

fsdpc_status fsdpc_trainer_warnings(fsdpc_trainer *trainer, fsdpc_blob_fn *receive) {
  return guarded([&] {
    for (const std::string &warning : trainer->takeWarnings())
      send(receive, "warning", warning);
  });
}

fsdpc_status fsdpc_trainer_counters(fsdpc_trainer *trainer, fsdpc_report_fn *report) {
  return guarded([&] {
    report("step", static_cast<double>(trainer->state().step));
    report("replayed_steps", static_cast<double>(trainer->counters().replayedSteps));
    report("all_gather", static_cast<double>(trainer->counters().allGathers));
    report("reduce_scatter", static_cast<double>(trainer->counters().reduceScatters));
    report("all_reduce", static_cast<double>(trainer->counters().allReduces));
  });
}

fsdpc_status fsdpc_trainer_save(fsdpc_trainer *trainer, const char *run_folder, const char *groups,
                                const fsdpc_tensors *blobs, int64_t keep, int64_t wait) {
  return settled(trainer, [&] {
    SaveRequest request{
        .runFolder = run_folder, .groups = parseGroups(groups), .keep = keep, .inBackground = wait == 0};
    for (const BatchTensor &blob : toBatch(*blobs))
      request.blobs[blob.key].assign(static_cast<const char *>(blob.data), elementsIn(blob.shape));
    trainer->saver.save(*trainer, std::move(request));
  });
}

fsdpc_status fsdpc_trainer_finish_save(fsdpc_trainer *trainer) {
  return guarded([&] { trainer->saver.finish(trainer->communicator()); });
}

fsdpc_status fsdpc_trainer_find_checkpoint(fsdpc_trainer *trainer, const char *run_folder, int64_t step,
                                           const char *groups, fsdpc_blob_fn *receive) {
  return settled(trainer, [&] {
    trainer->found.reset();
    trainer->saver.finish(trainer->communicator());
    trainer->found =
        findCheckpoint(*trainer, run_folder, step >= 0 ? std::optional(step) : std::nullopt, parseGroups(groups),
                       [&](const std::string &warning) { send(receive, "warning", warning); });
    runTogether(trainer->communicator(), "load", [&] {
      if (!trainer->found)
        return;
      send(receive, "step", concat(trainer->found->reader.index().step));
      send(receive, "groups", formatGroups(trainer->found->reader.index().groups));
      for (const auto &[key, bytes] : readBlobs(trainer->found->reader, trainer->communicator()))
        send(receive, key, bytes);
    });
  });
}

fsdpc_status fsdpc_trainer_restore(fsdpc_trainer *trainer) {
  return settled(trainer, [&] {
    const std::optional<FoundCheckpoint> found = std::exchange(trainer->found, std::nullopt);
    if (!found)
      throw Error("no checkpoint has been found to restore");
    restore(*trainer, found->reader);
    trainer->saver.continueFrom(*found);
  });
}

fsdpc_status fsdpc_trainer_start_profile(fsdpc_trainer *trainer) {
  return settled(trainer, [&] { trainer->startProfile(); });
}

fsdpc_status fsdpc_trainer_end_profile(fsdpc_trainer *trainer, fsdpc_blob_fn *receive) {
  return queued(trainer, [&] {
    const std::unique_ptr<Profile> profile = trainer->endProfile();
    if (receive == nullptr)
      return;
    agree(trainer->communicator(), {.call = "the end of a profile", .error = profile ? "" : "no profile was started"});
    for (const auto &[name, text] :
         {std::pair("table", profile->table()), {"trace", profile->trace(trainer->communicator())}})
      receive(name, text.data(), std::ssize(text));
  });
}
