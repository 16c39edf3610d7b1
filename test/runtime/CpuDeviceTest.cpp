#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/device/cpu/CpuStreams.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/device/cpu/Pool.h"
#include "runtime/device/cpu/StressDevice.h"
#include "test/runtime/Helpers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>
#include <c10/core/CPUAllocator.h>
#include <sys/stat.h>

#include <future>

namespace fsdpc {
namespace {

TEST(Streams, AnEventHoldsAnotherStreamBack) {
  ThreadStream first("first");
  ThreadStream second("second");
  std::promise<void> go;
  std::vector<int> order;
  first.run([&] {
    go.get_future().wait();
    order.push_back(1);
  });
  second.wait(first.record());
  second.run([&] { order.push_back(2); });
  go.set_value();
  InlineStream().wait(second.record());
  EXPECT_THAT(order, testing::ElementsAre(1, 2));
}

TEST(Streams, AFailureSurfacesAtTheWaitAndDropsLaterWork) {
  ThreadStream stream("failing");
  bool ran = false;
  stream.run([] { throw Error("broken"); });
  stream.run([&] { ran = true; });
  EXPECT_THAT([&] { InlineStream().wait(stream.record()); }, failsWith("broken"));
  EXPECT_FALSE(ran);
}

TEST(HostMemory, TakesOnlyWhatIsCommittedAndKeepsItsContents) {
  constexpr int64_t kMiB = 1 << 20;
  HostMemory memory(1024 * kMiB);
  memory.commit(kMiB, 4 * kMiB);
  memory.bytes()[2 * kMiB] = std::byte{7};
  memory.commit(0, 8 * kMiB);
  EXPECT_EQ(memory.bytes()[2 * kMiB], std::byte{7});
  EXPECT_EQ(memory.bytes()[7 * kMiB], std::byte{0});
  struct stat status = {};
  ASSERT_EQ(::fstat(memory.descriptor(), &status), 0);
  EXPECT_EQ(status.st_blocks * 512, 8 * kMiB);
}

TEST(HostMemory, RefusesMoreThanTheMachineHas) {
  const int64_t bytes = 2 * machineBytes();
  HostMemory memory(bytes);
  EXPECT_THAT([&] { memory.commit(0, bytes); }, failsWith("but this machine has"));
}

TEST(Pool, RecyclesInsideItsScopeOnly) {
  Pool pool;
  for (int step = 0; step < 5; ++step) {
    const Pool::Scope scope(pool);
    const at::Tensor a = at::empty({1024 - step}, at::kFloat);
    const at::Tensor b = at::empty({1024}, at::kFloat);
  }
  const at::Tensor outside = at::empty({1 << 20}, at::kFloat);
  EXPECT_EQ(pool.heldBytes(), 2 * 4096);
}

TEST(Pool, GivesIdleBlocksBackAtItsLimitAndThenRefuses) {
  Pool pool;
  pool.setLimit(3 << 20);
  const Pool::Scope scope(pool);
  for (const int64_t bytes : {1 << 20, 2 << 20, 3 << 20, 1 << 10}) {
    EXPECT_EQ(at::empty({bytes}, at::kByte).fill_(1)[-1].item<int>(), 1);
    EXPECT_LE(pool.heldBytes(), 3 << 20);
  }
  const at::Tensor held = at::empty({2 << 20}, at::kByte);
  EXPECT_THAT([] { at::empty({2 << 20}, at::kByte); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("--workspace")));
}

TEST(Pool, ABlockMayOutliveItAndRawMemoryMayCrossItsScope) {
  at::Tensor survivor;
  {
    Pool pool;
    void *before = c10::GetCPUAllocator()->raw_allocate(100);
    const Pool::Scope scope(pool);
    c10::GetCPUAllocator()->raw_deallocate(before);
    survivor = at::empty({4}, at::kFloat);
  }
  EXPECT_EQ(survivor.fill_(2).sum().item<float>(), 8);
}

TEST(CpuDevice, SeededCallsRepeatAndLeaveTheUsersGeneratorAlone) {
  const auto device = std::make_unique<CpuDevice>();
  const auto draw = [&](uint64_t seed) {
    at::Tensor numbers;
    device->runSeeded(seed, [&] { numbers = at::rand({8}); });
    return numbers;
  };
  at::Tensor interrupted;
  device->runSeeded(1, [&] {
    EXPECT_FALSE(draw(2).equal(draw(3)));
    interrupted = at::rand({8});
  });
  EXPECT_TRUE(interrupted.equal(draw(1)));
}

TEST(StressDevice, ADownloadArrivesOnlyWhenItIsWaitedFor) {
  const auto device = makeStressDevice();
  const float source = 3;
  float target = 0;
  device->download(device->computeStream(), reinterpret_cast<std::byte *>(&target),
                   std::as_bytes(std::span(&source, 1)));
  EXPECT_TRUE(std::isnan(target));
  device->computeStream().drain();
  EXPECT_EQ(target, 3);
}

TEST(StressDevice, ARecordingRunsOnlyWhenReplayedAndWithThePresentSeed) {
  const auto device = makeStressDevice();
  Stream &gathers = device->stream(FSDPC_STREAM_GATHER);
  std::vector<uint64_t> seen;
  const auto recording = device->record(
      [&] {
        gathers.run([&] { seen.push_back(0); });
        device->computeStream().wait(gathers.record());
        device->computeStream().run([&] { seen.push_back(device->seedOf(7)); });
      },
      0);
  for (const uint64_t seed : {1, 2}) {
    device->setSeed(seed);
    recording->replay();
  }
  EXPECT_THAT(seen, testing::ElementsAre(0, mix({1, 7}), 0, mix({2, 7})));
}

TEST(StressDevice, RefusesToRecordWhatCudaWould) {
  const auto device = makeStressDevice();
  EXPECT_THAT([&] { device->record([&] { device->computeStream().drain(); }, 0); }, failsWith("the host waits"));
  EXPECT_THAT([&] { device->record([&] { device->stream(FSDPC_STREAM_REDUCE).run([] {}); }, 0); },
              failsWith("does not wait for all the work"));
}

} // namespace
} // namespace fsdpc
