// fsdpc/trainer.h: creating a trainer, agreements, steps and what they report.

#include "runtime/api/Handle.h"

using namespace fsdpc;

namespace {

class CallersStore final : public RendezvousStore {
public:
  explicit CallersStore(const fsdpc_store &store) : store_(store) {}

  void set(const std::string &key, const std::string &value) override {
    if (store_.set(key.c_str(), value.data(), std::ssize(value)) < 0)
      throw Error("the store cannot be written");
  }

  std::string get(const std::string &key) override {
    constexpr size_t kInitialBytes = 4096;
    for (std::string value(kInitialBytes, '\0');;) {
      const int64_t capacity = std::ssize(value);
      const int64_t bytes = store_.get(key.c_str(), value.data(), capacity);
      if (bytes < 0)
        throw Error("the store did not answer");
      value.resize(bytes);
      if (bytes <= capacity)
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
           .rendezvousStore = std::make_shared<CallersStore>(*given.store),
           .masterAddress = variable("MASTER_ADDR")};
  job.timeout = std::chrono::duration<double>(given.timeout_seconds);
  return job;
}

} // namespace

fsdpc_status fsdpc_trainer_create(const fsdpc_job *job, const fsdpc_device *device, uint64_t seed,
                                  fsdpc_trainer **trainer) {
  return guarded([&] {
    const DeviceRequest request{.target = device->target,
                                .index = device->index >= 0 ? std::optional<int>(device->index) : std::nullopt,
                                .sharesGpus = device->share_gpus != 0,
                                .replays = device->no_cuda_graphs == 0,
                                .isStressed = device->stress != 0,
                                .gemm = device->gemm};
    const Rendezvous rendezvous = meet(jobOf(*job));
    *trainer = new fsdpc_trainer(openBackend(rendezvous, request), seed);
    (*trainer)->ranksOnHost = rendezvous.ranksOnHost;
  });
}

void fsdpc_trainer_destroy(fsdpc_trainer *trainer) { delete trainer; }

int64_t fsdpc_trainer_rank(fsdpc_trainer *trainer) { return trainer->communicator().rank(); }

int64_t fsdpc_trainer_size(fsdpc_trainer *trainer) { return trainer->communicator().size(); }

int64_t fsdpc_trainer_device_index(fsdpc_trainer *trainer) { return trainer->device().torchDevice().index(); }

int64_t fsdpc_trainer_ranks_on_host(fsdpc_trainer *trainer) { return trainer->ranksOnHost; }
int64_t fsdpc_trainer_threads(fsdpc_trainer *trainer) { return threadsPerRank(trainer->ranksOnHost); }

fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error, int64_t fact_count,
                                 const fsdpc_fact *facts) {
  return guarded([&] {
    Intent intent{.call = call, .error = error};
    for (const fsdpc_fact &fact : std::span(facts, fact_count))
      intent.facts.push_back(
          {fact.description, fact.value, "", fact.code != FSDPC_CODE_NONE ? fact.code : FSDPC_CODE_DISAGREEMENT});
    agree(trainer->communicator(), intent);
  });
}

fsdpc_status fsdpc_trainer_refuse(fsdpc_trainer *trainer, const char *call, const char *message,
                                  fsdpc_error_code code) {
  return guarded([&] {
    trainer->agreeOn({.call = call, .error = *message != '\0' ? message : "the caller refuses", .code = code}, [] {});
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

fsdpc_status fsdpc_trainer_step(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                const char *settings, const char *refusal, fsdpc_report_fn *report) {
  return queued(trainer, [&] {
    std::vector<Batch> microBatches;
    for (const fsdpc_tensors &batch : std::span(batches, batch_count))
      microBatches.push_back(toBatch(batch));
    StepSettings parsed;
    const std::string error = *refusal != '\0' ? refusal : errorOf([&] { parsed = parseSettings(settings); });
    trainer->step(microBatches, parsed, error);
    sendReports(report, *trainer);
  });
}

fsdpc_status fsdpc_trainer_evaluate(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                    const char *refusal, fsdpc_report_fn *report) {
  return queued(trainer, [&] {
    trainer->evaluate(batch_count, [&](int64_t number) { return toBatch(batches[number]); }, refusal);
    sendReports(report, *trainer);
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
    if (trainer->state().mesh().splitsWork())
      report("shuffle", static_cast<double>(trainer->counters().shuffles));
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
