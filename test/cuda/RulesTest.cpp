// Each case runs the real back end twice. As written it passes, and with its fault the stand-in names the rule.

#include "runtime/comm/Agreement.h"
#include "runtime/device/HostPages.h"
#include "runtime/train/Launcher.h"
#include "test/cuda/Memory.h"
#include "test/cuda/OnGpu.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>

namespace fsdpc::standin {
namespace {

struct Case {
  const char *rule;
  const char *fault;
  int ranks;
  void (*run)(OnGpu &self, bool isFaulty);
};

void PrintTo(const Case &each, std::ostream *out) { *out << each.rule; }

void plantIf(bool isFaulty, const char *fault) {
  if (isFaulty)
    plant(fault);
}

void finishCall(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
    ncclCommGetAsyncError(comm, &state);
}

/// A communicator of one rank that no session watches.
ncclComm_t makeCommunicator(bool blocks = false) {
  ncclUniqueId id = {};
  ncclComm_t comm = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocks ? 1 : 0;
  ncclGetUniqueId(&id);
  ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  finishCall(comm);
  return comm;
}

void startGroup(OnGpu &self, ncclComm_t comm) {
  ncclGroupStart();
  self.callAllReduce(comm, OnGpu::handleOf(self.compute()));
  ncclGroupEnd();
}

void registerDirectly(OnGpu &self, ncclComm_t comm) {
  void *handle = nullptr;
  ncclCommRegister(comm, self.part(0), OnGpu::kBytes, &handle);
}

void askForRegistration() { ::setenv("NCCL_LOCAL_REGISTER", "1", 1); }

constexpr Case kNcclCases[] = {
    {"non-blocking", "the communicator blocks", 1, [](OnGpu &, bool isFaulty) { makeCommunicator(isFaulty); }},
    {"non-blocking", "an event is recorded before the group is launched", 1,
     [](OnGpu &self, bool isFaulty) {
       ncclComm_t comm = makeCommunicator();
       startGroup(self, comm);
       if (!isFaulty)
         finishCall(comm);
       self.compute().record();
     }},
    {"non-blocking", "a split is taken at its word", 1,
     [](OnGpu &self, bool isFaulty) {
       ncclComm_t comm = makeCommunicator();
       ncclComm_t child = nullptr;
       if (ncclCommSplit(comm, 0, 0, &child, nullptr) != ncclSuccess || !isFaulty)
         finishCall(comm);
       startGroup(self, comm);
       finishCall(comm);
     }},
    {"one-thread", "a watchdog polls without the mutex", 1,
     [](OnGpu &, bool isFaulty) {
       ncclComm_t comm = makeCommunicator();
       std::mutex mutex;
       const auto poll = [&, end = Stream::secondsNow() + (isFaulty ? 30 : 0.05)] {
         while (Stream::secondsNow() < end) {
           const auto lock = isFaulty ? std::unique_lock<std::mutex>() : std::unique_lock(mutex);
           finishCall(comm);
         }
       };
       const std::jthread watchdog(poll);
       poll();
     }},
    {"group-order", "a group does not wait for the one before", 1,
     [](OnGpu &self, bool isFaulty) {
       plantIf(isFaulty, "skip:cudaStreamWaitEvent");
       self.allReduce(self.side(), 0);
       self.allReduce(self.compute(), 1);
     }},
    {"group-order", "the ranks reduce different sizes", 2,
     [](OnGpu &self, bool isFaulty) { self.allReduce(self.compute(), 0, isFaulty ? 1 + self.rank : 1); }},
    {"idle-split", "the streams are not drained", 1,
     [](OnGpu &self, bool isFaulty) {
       self.allReduce(self.side());
       plantIf(isFaulty, "skip:cudaEventSynchronize");
       self.nccl().prepare({0, 2, 1});
     }},
    {"in-place", "a shard lies at another rank's place", 2,
     [](OnGpu &self, bool isFaulty) {
       self.nccl().launch(self.compute(), self.all(), Collective::AllGather, [&](ncclComm_t comm, cudaStream_t on) {
         return ncclAllGather(self.part(isFaulty ? 1 - self.rank : self.rank), self.part(0), OnGpu::kBytes, ncclUint8,
                              comm, on);
       });
     }},
    {"capture-together", "one rank replays while the other does not", 2,
     [](OnGpu &self, bool isFaulty) {
       const auto graph = self.recordAllReduce();
       (isFaulty && self.rank == 1) ? self.allReduce(self.compute()) : graph->replay();
       self.compute().drain();
     }},
    {"capture-together", "one rank's failed capture held a collective", 2,
     [](OnGpu &self, bool isFaulty) {
       const auto queue = [&] {
         if (self.rank == 1)
           throw Error("an operator failed");
         self.allReduce(self.compute());
       };
       self.nccl();
       errorOf([&] { isFaulty ? self.device->record(queue, 0) : self.device->tryRecording(queue, 0); });
       self.allReduce(self.compute());
     }},
    {"broken-capture", "the capture's status is not checked", 1,
     [](OnGpu &self, bool isFaulty) {
       ncclComm_t comm = self.communicator();
       const auto queue = [&] {
         cudaStreamSynchronize(OnGpu::handleOf(self.compute()));
         isFaulty ? startGroup(self, comm) : self.allReduce(self.compute());
       };
       EXPECT_THAT([&] { self.device->record(queue, 0); }, failsWith("the capture broke before an all-reduce"));
     }},
    {"abort", "the graph's own thread aborts", 1,
     [](OnGpu &self, bool isFaulty) {
       self.nccl();
       ncclComm_t comm = makeCommunicator();
       std::jthread aborter;
       const auto queue = [&] {
         startGroup(self, comm);
         finishCall(comm);
       };
       const auto graph = self.device->record(queue, 0);
       const auto abort = [comm, gpu = self.device->torchDevice().index()] {
         cudaSetDevice(gpu);
         ncclCommAbort(comm);
       };
       if (isFaulty)
         abort();
       aborter = std::jthread(abort);
     }},
    {"destroy", "a graph outlives its communicator", 1,
     [](OnGpu &self, bool isFaulty) {
       auto graph = self.recordAllReduce();
       if (!isFaulty)
         graph.reset();
       self.session.reset();
     }},
    {"destroy", "registered memory is freed first", 1,
     [](OnGpu &self, bool isFaulty) {
       askForRegistration();
       self.nccl().registerMemory(self.memory->bytes());
       if (!isFaulty)
         self.session.reset();
       self.memory.reset();
     }},
    {"late-registration", "memory is registered by default", 1,
     [](OnGpu &self, bool isFaulty) {
       isFaulty ? registerDirectly(self, self.communicator()) : self.nccl().registerMemory(self.memory->bytes());
     }},
    {"registered-memory", "the memory comes from ATen", 1,
     [](OnGpu &self, bool isFaulty) {
       askForRegistration();
       const at::Tensor temporary = self.device->temporary(self.compute(), OnGpu::kBytes);
       self.nccl().registerMemory({isFaulty ? static_cast<std::byte *>(temporary.data_ptr()) : self.part(0), 8});
     }},
    {"registered-memory", "one rank deregisters", 2,
     [](OnGpu &self, bool isFaulty) {
       askForRegistration();
       self.nccl().registerMemory(self.memory->bytes());
       if (isFaulty && self.rank == 1)
         self.nccl().unregisterMemory(self.memory->bytes());
       self.allReduce(self.compute());
     }},
    {"registered-memory", "graphs register their buffers", 1,
     [](OnGpu &self, bool isFaulty) {
       if (isFaulty)
         ::setenv("NCCL_GRAPH_REGISTER", "1", 1);
       self.recordAllReduce();
     }},
    {"network-registration", "ranks that pose as hosts register", 2,
     [](OnGpu &self, bool isFaulty) {
       askForRegistration();
       ::setenv("NCCL_HOSTID", concat(self.rank).c_str(), 1);
       isFaulty ? registerDirectly(self, self.communicator()) : self.nccl().registerMemory(self.memory->bytes());
     }},
    {"thread-device", "our threads do not set their device", 1,
     [](OnGpu &self, bool isFaulty) {
       plantIf(isFaulty, "skip:cudaSetDevice");
       self.allReduce(self.compute());
     }},
};

constexpr Case kCudaCases[] = {
    {"stream-order", "a wait is left out", 1,
     [](OnGpu &self, bool isFaulty) {
       self.floats().fill_(1);
       plantIf(isFaulty, "skip:cudaStreamWaitEvent");
       self.side().wait(self.compute().record());
       self.device->addOn(self.side(), self.floats(1), self.floats());
     }},
    {"stream-order", "one of our kernels races", 1,
     [](OnGpu &self, bool isFaulty) {
       self.device->copyOn(self.side(), self.device->wrap(self.part(1), {OnGpu::kFloats}, at::kBFloat16),
                           self.floats());
       self.floats(isFaulty ? 1 : 2).zero_();
     }},
    {"stream-order", "a temporary is allocated on another stream than uses it", 1,
     [](OnGpu &self, bool isFaulty) {
       at::Tensor first = self.device->temporary(isFaulty ? self.compute() : self.side(), OnGpu::kBytes);
       self.side().run([&] { first.zero_(); });
       first.reset();
       self.device->temporary(self.compute(), OnGpu::kBytes).zero_();
     }},
    {"host-access", "the host writes a tensor", 1,
     [](OnGpu &self, bool isFaulty) {
       const auto fill = [](std::byte *bytes) { *static_cast<volatile std::byte *>(bytes) = {}; };
       isFaulty ? fill(self.part(0)) : self.device->write({self.part(0), 1}, fill);
     }},
    {"capture-border", "a stream is not joined", 1,
     [](OnGpu &self, bool isFaulty) {
       const auto queue = [&] {
         self.side().wait(self.compute().record());
         self.device->addOn(self.side(), self.floats(1), self.floats());
         if (!isFaulty)
           self.compute().wait(self.side().record());
       };
       self.device->record(queue, 0);
     }},
    {"capture-border", "an event from before the capture counts", 1,
     [](OnGpu &self, bool isFaulty) {
       Event before = self.side().record();
       before.mark += isFaulty ? 1 : 0;
       const auto queue = [&] {
         self.compute().wait(before);
         self.floats().zero_();
       };
       self.device->record(queue, 0);
     }},
    {"capture-border", "an event from the capture counts after it", 1,
     [](OnGpu &self, bool isFaulty) {
       Event inside;
       const auto queue = [&] {
         self.floats().zero_();
         inside = self.compute().record();
       };
       self.device->record(queue, 0);
       inside.mark += isFaulty ? 1 : 0;
       self.side().wait(inside);
     }},
    {"lazy-loading", "the kernels are not loaded at the start", 1,
     [](OnGpu &self, bool isFaulty) {
       plantIf(isFaulty, "skip:cuKernelGetFunction");
       const std::unique_ptr<Device> other = cuda::makeCudaDevice(self.device->torchDevice().index());
       other->copyOn(self.compute(), self.device->wrap(self.part(1), {OnGpu::kFloats}, at::kBFloat16), self.floats());
     }},
    {"stale-address", "a graph is replayed after its memory has moved", 1,
     [](OnGpu &self, bool isFaulty) {
       const auto graph = self.device->record([&] { self.floats().zero_(); }, 0);
       if (isFaulty)
         self.memory = self.device->allocate(OnGpu::kBytes);
       graph->replay();
       self.compute().drain();
     }},
    {"graph-pool", "a temporary outlives its function", 1,
     [](OnGpu &self, bool isFaulty) {
       at::Tensor kept;
       const auto graph = self.device->record([&] { kept = self.floats().neg(); }, 0);
       if (!isFaulty)
         kept.reset();
       graph->replay();
       self.compute().drain();
     }},
    {"graph-seed", "dropout draws from the default generator", 1,
     [](OnGpu &self, bool isFaulty) {
       const auto drop = [&] { at::native_dropout(self.floats(), 0.5, true); };
       const auto graph = self.device->record([&] { isFaulty ? drop() : self.device->runSeeded(1, drop); }, 1);
       graph->replay();
       graph->replay();
       self.compute().drain();
     }},
    {"pinned-copy", "pages are unpinned without a wait", 1,
     [](OnGpu &self, bool isFaulty) {
       const HostPages pages(*self.device, OnGpu::kBytes);
       self.device->download(self.compute(), pages.bytes().data(), {self.part(0), OnGpu::kBytes});
       plantIf(isFaulty, "skip:cudaStreamSynchronize");
     }},
    {"pinned-copy", "an input is copied from memory that the caller reuses", 1,
     [](OnGpu &self, bool isFaulty) {
       cudaDeviceSynchronize();
       plant("hold");
       const HostPages pages(*self.device, OnGpu::kBytes);
       if (isFaulty)
         cudaMemcpyAsync(self.part(0), pages.bytes().data(), 1, cudaMemcpyDefault, OnGpu::handleOf(self.compute()));
       else
         self.device->upload(self.compute(), self.part(0), pages.bytes().first(1));
       pages.bytes()[0] = std::byte{1};
     }},
    {"unmap", "the device is not synchronised", 1,
     [](OnGpu &self, bool isFaulty) {
       self.floats().zero_();
       plantIf(isFaulty, "skip:cudaDeviceSynchronize");
       self.memory.reset();
     }},
};

void expectBroken(const char *rule, const std::function<void(bool isFaulty)> &run) {
  run(false);
  const auto runFaulty = [&] {
    run(true);
    ::_exit(0);
  };
  EXPECT_EXIT(runFaulty(), testing::ExitedWithCode(0), concat("the rule `", rule, "` is broken"));
}

class CudaRules : public testing::TestWithParam<Case> {};

TEST_P(CudaRules, AFaultIsCaught) {
  const Case &each = GetParam();
  if (std::string_view(each.rule) == "host-access" && launchRanks(1, [](const Job &) { return !protectsGpuMemory(); }))
    GTEST_SKIP() << "this machine has no memory protection keys";
  expectBroken(each.rule, [&](bool isFaulty) {
    onGpus(each.ranks, [&](OnGpu &self) {
      each.run(self, isFaulty);
      cudaDeviceSynchronize();
    });
  });
}

/// test_cuda_standin.py holds these names against the tables of docs/gpu.md.
std::string nameOfRuleCase(const testing::TestParamInfo<Case> &info) {
  std::string name = concat(info.param.rule, "  ", info.param.fault);
  std::ranges::replace_if(name, [](char each) { return std::isalnum(each) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(OfNccl, CudaRules, testing::ValuesIn(kNcclCases), nameOfRuleCase);
INSTANTIATE_TEST_SUITE_P(OfCuda, CudaRules, testing::ValuesIn(kCudaCases), nameOfRuleCase);

TEST(CudaStartRules, shared_gpu__ranks_do_not_pose_as_hosts) {
  expectBroken("shared-gpu", [](bool isFaulty) {
    onProcesses(2, [&](const Job &job) {
      if (isFaulty)
        OnGpu(job, 0).nccl();
      else
        openBackend(meet(job), {.target = "cuda", .index = 0, .sharesGpus = true});
    });
  });
}

TEST(CudaStartRules, fork__the_launcher_counts_the_gpus) {
  expectBroken("fork", [](bool isFaulty) {
    if (int count = 0; isFaulty)
      cudaGetDeviceCount(&count);
    onGpus(1, [](OnGpu &) {});
  });
}

} // namespace
} // namespace fsdpc::standin
