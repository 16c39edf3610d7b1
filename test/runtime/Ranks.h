#pragma once

// Runs a test on real processes that are joined by any of the communicators.

#include "runtime/comm/Backend.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {

enum class Link : uint8_t {
  SharedMemory,
  /// Every rank is a host of its own.
  Tcp,
  /// Two ranks to a host.
  TwoLevel,
  /// The staged communicator on the stress device.
  Staged,
  /// From here on they need GPUs, or the stand-in. The first two have all ranks on GPU 0.
  SharedGpuStaged,
  SharedGpu,
  Nccl,
  NcclRegistered,
};

const char *nameOf(Link link);
inline bool usesNccl(Link link) { return link >= Link::SharedGpu; }
/// Why a job of this size cannot be tested here; or "".
std::string findLack(Link link, int size);

/// One rank, with registered memory. Places in that are counted in floats.
class Rank {
public:
  static constexpr int64_t kFloats = 12 << 20;

  Rank(Link link, const Job &job, const std::filesystem::path &folder);
  Rank(const Rank &) = delete;
  Rank &operator=(const Rank &) = delete;
  ~Rank();

  ProcessGroup all() const { return {0, 1, size}; }
  std::byte *place(int64_t first) const { return memory_->bytes().data() + (first * sizeof(float)); }
  template <typename Number> void write(int64_t first, const std::vector<Number> &values) {
    device().upload(device().computeStream(), place(first), std::as_bytes(std::span(values)));
  }
  template <typename Number = float> std::vector<Number> read(int64_t first, size_t count) {
    const std::string bytes = device().read({place(first), count * sizeof(Number)});
    const auto *numbers = reinterpret_cast<const Number *>(bytes.data());
    return {numbers, numbers + count};
  }
  /// Issues a collective as a program does, and waits for it.
  void run(fsdpc_stream kind, const std::function<void(Stream &)> &issue);

  Device &device() const { return *backend_.device; }
  Communicator &communicator() const { return *backend_.communicator; }
  const int rank;
  const int size;

private:
  Backend backend_;
  std::unique_ptr<Memory> memory_;
};

/// Ends this rank's process at once, for a test of what the others do when a rank dies.
[[noreturn]] void dieOnPurpose();

/// Fails the test if any rank fails, or ends before `test` has returned other than through `dieOnPurpose`.
void onProcesses(int size, const std::function<void(const Job &)> &test, double timeoutSeconds = 60);
void onRanks(Link link, int size, const std::function<void(Rank &)> &test, double timeoutSeconds = 60);

} // namespace fsdpc
