// What goes wrong with GPUs, on mocks.

#include "runtime/cuda/GpuChoice.h"
#include "test/runtime/MockNccl.h"
#include "test/runtime/Ranks.h"

namespace fsdpc::cuda {
namespace {

TEST(GpuChoice, EachRankGetsItsOwnOrAllHearWhyNot) {
  onProcesses(2, [](const Job &job) {
    const Gpu first{"H100", "first", 90};
    const Gpu second{"A100", "second", 80};
    const Meeting meeting = meet(job);
    const auto choose = [&](const std::vector<Gpu> &gpus, const DeviceRequest &request = {}) {
      return chooseGpu(meeting, request, [&] { return gpus; });
    };
    EXPECT_EQ(choose({first, second}), job.rank);
    EXPECT_EQ(choose({first, second}, {.index = 1 - job.rank}), 1 - job.rank);
    EXPECT_EQ(choose({job.rank == 0 ? first : second}), 0);
    EXPECT_EQ(choose({first}, {.sharesGpus = true}), 0);

    const auto refuses = [&](const std::vector<Gpu> &gpus, const DeviceRequest &request, const std::string &message) {
      EXPECT_THAT([&] { choose(gpus, request); }, failsWith<AgreedError>(message));
    };
    refuses({}, {}, "no CUDA device");
    refuses({first}, {}, "too few GPUs: this host has 2 ranks, and they see 1");
    refuses({first, second}, {.index = 0}, "several ranks ask for GPU 0");
    refuses({first, second}, {.index = 2}, "there is no GPU 2");
    refuses({first, second}, {.cudaArch = 90}, "rank 1: the A100 is sm_80, but the program needs sm_90 or newer");
    refuses({{"T4", "a", 75}, {"T4", "b", 75}}, {}, "the T4 is sm_75, but the program needs sm_80");
  });
}

TEST(NcclWatchdog, AbortsOnAnAsynchronousErrorAndNamesTheCollective) {
  onRanks(Link::MockNccl, 2, [](Rank &self) {
    breakMockNetwork();
    const auto gather = [&](Stream &on) {
      self.communicator().allGather(on, self.all(), {{self.place(0), self.place(16), 8}});
    };
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_THAT([&] { self.run(FSDPC_STREAM_GATHER, gather); },
                  failsWith<CommunicationError>("NCCL failed in an all-gather: the network broke"));
  });
}

TEST(NcclEnd, ARankThatLeavesAloneDoesNotWaitForTheOthers) {
  const auto test = [](Rank &self) {
    if (self.rank == 0)
      return;
    EXPECT_THAT([&] { self.communicator().exchange(""); }, failsWith<CommunicationError>("rank 0"));
  };
  onRanks(Link::MockNccl, 2, test, /*timeoutSeconds=*/1);
}

} // namespace
} // namespace fsdpc::cuda
