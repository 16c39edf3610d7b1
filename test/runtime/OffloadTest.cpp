#include "runtime/device/offload/Offload.h"
#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/device/cpu/CpuStreams.h"
#include "test/runtime/Helpers.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

namespace fsdpc {
namespace {

class OnADisk : public testing::Test {
protected:
  ~OnADisk() override { std::filesystem::remove(folder); }

  std::vector<std::byte> contentsOf(std::span<const std::byte> stored) {
    std::vector<std::byte> bytes(stored.size());
    offload.read(stored, bytes.data());
    return bytes;
  }

  // The folder for temporary files may lie in memory.
  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / concat("offload-", ::getpid());
  CpuDevice device{"aten"};
  Offload offload{device, folder};
};

TEST_F(OnADisk, CopiesOfAnyRangesLeaveTheirNeighboursAlone) {
  constexpr int64_t kBytes = 12 << 20;
  const Offload::Block block(offload, Space::Disk, kBytes);
  std::vector<std::byte> expected(kBytes);
  std::mt19937 random(0); // NOLINT(cert-msc32-c, cert-msc51-cpp, bugprone-random-generator-seed)
  ThreadStream stream("copies");
  for (const int64_t longest : {10, 300, 9000, 11 << 20, 5000, 3 << 20}) {
    std::vector<Move> moves;
    for (int64_t first = 0; moves.size() < 200 && first < kBytes;) {
      const auto bytes = std::min(static_cast<int64_t>(random() % longest) + 1, kBytes - first);
      const std::span source = std::span(expected).subspan(first, bytes);
      std::memset(source.data(), static_cast<int>(random() % 256), bytes);
      source.back() = static_cast<std::byte>(moves.size());
      moves.push_back({{source, Dtype::Byte}, {block.bytes().subspan(first, bytes), Dtype::Byte}});
      first += bytes + static_cast<int64_t>(random() % 2 * (random() % longest));
    }
    offload.copy(stream, moves, /*adds=*/false);
    stream.drain();
    ASSERT_TRUE(contentsOf(block.bytes()) == expected) << longest;
  }
}

TEST_F(OnADisk, NothingStaysInThePageCacheOrHasAName) {
  const Offload::Block block(offload, Space::Disk, 1 << 20);
  offload.write(block.bytes(), [](std::byte *host) { std::memset(host, 7, 1 << 20); });
  EXPECT_EQ(contentsOf(block.bytes()).back(), std::byte{7});
  std::vector<unsigned char> isResident(block.bytes().size() / schema::kPageBytes);
  ASSERT_EQ(::mincore(block.bytes().data(), block.bytes().size(), isResident.data()), 0);
  EXPECT_THAT(isResident, testing::Each(0));
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

TEST_F(OnADisk, ACopyFromItCastsOrAdds) {
  std::vector<float> values(1 << 20);
  std::iota(values.begin(), values.end(), 0.0F);
  const Offload::Block block(offload, Space::Disk, std::ssize(values) * 4);
  const FlatTensor own{std::as_writable_bytes(std::span(values)), Dtype::Float};
  const FlatTensor stored{block.bytes(), Dtype::Float};
  std::vector<double> wide(values.size());
  Stream &stream = device.computeStream();
  offload.copy(stream, std::array{Move{own, stored}}, /*adds=*/false);
  offload.copy(stream, std::array{Move{stored, own}}, /*adds=*/true);
  offload.copy(stream, std::array{Move{stored, {std::as_writable_bytes(std::span(wide)), Dtype::Double}}}, false);
  stream.drain();
  EXPECT_EQ(values.back(), 2 * ((1 << 20) - 1));
  EXPECT_EQ(wide.back(), (1 << 20) - 1);
}

TEST_F(OnADisk, TooLittleRoomIsRefusedAtOnce) {
  EXPECT_THAT([&] { offload.reserveDisk(int64_t{1} << 55); }, failsWith("MiB are free"));
}

TEST_F(OnADisk, AFailureIsNeverForgotten) {
  const Offload::Block block(offload, Space::Disk, 1 << 20);
  contentsOf(block.bytes());
  rlimit before = {};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small = {schema::kPageBytes, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THAT([&] { offload.write(block.bytes(), [](std::byte * /*host*/) {}); }, failsWith("the disk has failed"));
  ::setrlimit(RLIMIT_FSIZE, &before);
  std::ignore = std::signal(SIGXFSZ, handler);
  EXPECT_THAT([&] { contentsOf(block.bytes()); }, failsWith("the disk has failed"));
}

} // namespace
} // namespace fsdpc
