// What the CUDA back end does when something goes wrong, and what it leaves out for speed.

#include "runtime/comm/Agreement.h"
#include "runtime/comm/cuda/GpuChoice.h"
#include "runtime/exec/Replays.h"
#include "test/cuda/OnGpu.h"
#include "test/cuda/Scheduler.h"

#include <ATen/ops/native_dropout.h>

namespace fsdpc::standin {
namespace {

using cuda::Gpu;

TEST(CudaChoice, EachRankGetsItsOwnOrAllHearWhyNot) {
  onProcesses(2, [](const Job &job) {
    const Gpu first{"H100", "first", 90};
    const Gpu second{"A100", "second", 80};
    const Rendezvous rendezvous = meet(job);
    const auto choose = [&](const std::vector<Gpu> &gpus, const DeviceRequest &request = {}) {
      return cuda::chooseGpu(rendezvous, request, [&] { return gpus; });
    };
    EXPECT_EQ(choose({first, second}).index, job.rank);
    EXPECT_EQ(choose({first, second}, {.index = 1 - job.rank}).index, 1 - job.rank);
    EXPECT_EQ(choose({job.rank == 0 ? first : second}).index, 0);
    EXPECT_TRUE(choose({first}, {.sharesGpus = true}).isAnyShared);
    EXPECT_FALSE(choose({first, second}, {.sharesGpus = true}).isAnyShared);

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

TEST(CudaWatchdog, AbortsOnAnAsynchronousErrorAndNamesTheCollective) {
  onRanks(Link::Nccl, 2, [](Rank &self) {
    plant("network");
    const auto gather = [&](Stream &on) {
      self.communicator().allGather(on, self.all(), {{self.place(0), self.place(16), 8}});
    };
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_THAT([&] { self.run(FSDPC_STREAM_GATHER, gather); },
                  failsWith<CommunicationError>("NCCL failed in an all-gather: remote process exited"));
  });
}

TEST(CudaEnd, ARankThatLeavesAloneDoesNotWaitForTheOthers) {
  const auto test = [](Rank &self) {
    if (self.rank == 0)
      return;
    EXPECT_THAT([&] { self.communicator().exchange(""); }, failsWith<CommunicationError>("rank 0"));
  };
  onRanks(Link::Nccl, 2, test, /*timeoutSeconds=*/1);
}

TEST(CudaStart, SaysWhatIsMissing) {
  const std::pair<const char *, const char *> cases[] = {
      {"no-driver", "the NVIDIA driver is not installed"},
      {"old-driver", "the NVIDIA driver is for CUDA 11.8, but this PyTorch needs CUDA 13"},
      {"no-nccl", "NCCL failed in its start"}};
  for (const auto &each : cases)
    onProcesses(2, [&](const Job &job) {
      plant(each.first);
      EXPECT_THAT([&] { openBackend(meet(job), {.target = "cuda"}); }, failsWith<AgreedError>(each.second));
    });
}

TEST(CudaStart, RanksMustAgreeOnTheSwitches) {
  for (const char *variable : {"NCCL_LOCAL_REGISTER", "FSDPC_STAGE_COLLECTIVES"})
    onProcesses(2, [&](const Job &job) {
      ::setenv(variable, concat(job.rank).c_str(), 1);
      EXPECT_THAT([&] { openBackend(meet(job), {.target = "cuda", .sharesGpus = true}); },
                  failsWith<AgreedError>(concat("disagree on ", variable)));
    });
}

TEST(CudaStart, ALoneRankNeverStartsNccl) {
  onProcesses(1, [](const Job &job) {
    plant("no-nccl");
    const Backend backend = openBackend(meet(job), {.target = "cuda"});
    backend.communicator->prepare({});
    backend.communicator->check();
  });
}

TEST(CudaMemory, SaysHowMuchIsFreeAndDoesWithoutFabricHandles) {
  onGpus(1, [](OnGpu &self) {
    EXPECT_THAT([&] { self.device->allocate(self.device->capacityBytes()); },
                failsWith("the plan needs another 4096 MiB, but GPU 1 has 4094 of its 4096 MiB free"));
    plant("no-fabric");
    EXPECT_EQ(self.device->read(self.device->allocate(4)->bytes()), std::string(4, '\0'));
  });
}

TEST(CudaStreams, StampsAreInTheHostsTime) {
  onGpus(1, [](OnGpu &self) {
    const double before = Stream::secondsNow();
    const auto first = self.compute().stamp();
    self.floats().zero_();
    const auto second = self.compute().stamp();
    self.compute().drain();
    EXPECT_LE(before, first());
    EXPECT_LE(first(), second());
  });
}

TEST(CudaStreams, AGroupIsAllThatACollectiveQueues) {
  onGpus(2, [](OnGpu &self) {
    const auto queued = [] {
      const Lock lock = lockGpu();
      uint64_t count = 0;
      for (size_t queue = 0; queue < allSubmitted().size(); ++queue)
        count += allSubmitted()[queue];
      return count;
    };
    const uint64_t before = queued();
    self.allReduce(self.compute());
    EXPECT_EQ(queued(), before + 1);
    self.compute().drain();
  });
}

TEST(CudaWatchdog, EndsAReplayThatHangs) {
  const auto test = [](OnGpu &self) {
    const auto graph = self.recordAllReduce();
    graph->replay();
    self.compute().drain();
    // Idle time is no hang.
    std::this_thread::sleep_for(std::chrono::milliseconds(2200));
    self.nccl().check();
    plant("replay-hang");
    graph->replay();
    self.compute().drain();
    EXPECT_THAT([&] { self.nccl().check(); },
                failsWith<CommunicationError>("within 2 s, so a collective in a CUDA graph cannot finish"));
  };
  onGpus(1, test, /*timeoutSeconds=*/2);
}

TEST(CudaRegistration, FailsInACollectiveAndOnlyIfAskedFor) {
  for (const bool isAsked : {false, true})
    onGpus(2, [&](OnGpu &self) {
      plant("registration");
      if (isAsked)
        ::setenv("NCCL_LOCAL_REGISTER", "1", 1);
      self.nccl().registerMemory(self.memory->bytes());
      if (isAsked) {
        EXPECT_THAT([&] { self.allReduce(self.compute()); },
                    failsWith<CommunicationError>("try without NCCL_LOCAL_REGISTER"));
        return;
      }
      self.floats().fill_(1);
      self.allReduce(self.compute());
      EXPECT_EQ(self.floats()[0].item<float>(), 2);
    });
}

/// How an operator spoils a capture.
enum class Spoiler : uint8_t { SeenWait, UnseenWait, IgnoredError };

class CudaCapture : public testing::TestWithParam<Spoiler> {};
INSTANTIATE_TEST_SUITE_P(, CudaCapture, testing::Values(Spoiler::SeenWait, Spoiler::UnseenWait, Spoiler::IgnoredError));

TEST_P(CudaCapture, FallsBackOnAllRanksWhenOneFailsAndLeavesGraphsUsable) {
  onRanks(Link::Nccl, 2, [](Rank &self) {
    Device &device = self.device();
    Stream &compute = device.computeStream();
    Stream &side = device.stream(FSDPC_STREAM_REDUCE);
    const at::Tensor values = device.wrap(self.place(0), {1}, at::kFloat);
    const auto spoil = [&] {
      if (GetParam() == Spoiler::SeenWait)
        device.wrap(self.place(1), {1}, at::kFloat).item();
      else if (cudaStreamSynchronize(OnGpu::handleOf(compute)) != cudaSuccess && GetParam() == Spoiler::UnseenWait)
        throw Error("it waited");
    };
    bool spoils = self.rank == 1;
    const auto step = [&] {
      device.runSeeded(1, [&] { at::native_dropout(values, 0.5, true); });
      values.fill_(1);
      side.wait(compute.record());
      self.communicator().allReduceInPlace(side, self.all(), {{self.place(0), nullptr, 4}});
      if (spoils)
        compute.run(spoil);
      errorOf([&] { compute.wait(side.record()); });
    };
    Counters counters;
    Replays replays(device, self.communicator(), counters, true);
    for (const char *program : {"spoilt", "sound"}) {
      for (int number = 0; number < 4; ++number) {
        replays.beginStep(1, program);
        replays.run("step", 0, step, 1);
        EXPECT_EQ(values.item<float>(), 2);
      }
      EXPECT_EQ(replays.isReplaying(), std::string_view(program) == "sound");
      spoils = false;
    }
    // The default generator is not left in the capture.
    at::native_dropout(values, 0.5, true);
    replays.forget();
  });
}

} // namespace
} // namespace fsdpc::standin
