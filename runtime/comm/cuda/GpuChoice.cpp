#include "runtime/comm/cuda/GpuChoice.h"

#include "runtime/comm/Agreement.h"
#include "runtime/support/Error.h"

#include <set>

namespace fsdpc::cuda {

ChosenGpu chooseGpu(const Rendezvous &rendezvous, const DeviceRequest &request,
                    const std::function<std::vector<Gpu>()> &listGpus) {
  constexpr int64_t kOldestArch = 80;
  Communicator &communicator = *rendezvous.communicator;
  std::vector<Gpu> gpus;
  int index = 0;
  runTogether(communicator, "choosing a GPU", [&] {
    gpus = listGpus();
    if (gpus.empty())
      throw Error("no CUDA device is visible");
    // A scheduler may show each rank only its own GPU, so too few show only when the ranks compare.
    index = request.index.value_or(rendezvous.rankOnHost % std::ssize(gpus));
    if (index >= std::ssize(gpus))
      throw Error("there is no GPU ", index, ": this process sees ", gpus.size());
    if (const int64_t oldest = std::max(kOldestArch, request.cudaArch); gpus[index].arch < oldest)
      throw Error("the ", gpus[index].name, " is sm_", gpus[index].arch, ", but the program needs sm_", oldest,
                  " or newer");
  });
  const std::vector<std::string> uuids = communicator.exchange(gpus[index].uuid);
  const bool isShared = std::ranges::count(uuids, gpus[index].uuid) > 1;
  runTogether(communicator, "choosing a GPU", [&] {
    if (!isShared || request.sharesGpus)
      return;
    if (std::ssize(gpus) < rendezvous.ranksOnHost)
      throw Error("too few GPUs: this host has ", rendezvous.ranksOnHost, " ranks, and they see ", gpus.size(),
                  " (for tests, --share-gpus or share_gpus=True lets them share)");
    throw Error("several ranks ask for GPU ", index, "; give each its own");
  });
  return {index, std::set(uuids.begin(), uuids.end()).size() < uuids.size()};
}

} // namespace fsdpc::cuda
