#include "test/runtime/MockNccl.h"

#include "runtime/comm/HostCollectives.h"
#include "runtime/cpu/HostMemory.h"
#include "runtime/support/Error.h"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <list>

namespace fs = std::filesystem;
using namespace fsdpc;

namespace {

void require(bool holds, const char *rule) {
  if (holds)
    return;
  std::cerr << "a rule of NCCL is broken: " << rule << '\n';
  std::abort();
}

struct Aborted {};
/// In all communicators of this process.
std::atomic<int> runningGroups = 0;
std::atomic<bool> isNetworkBroken = false;

} // namespace

struct ncclComm {
  /// What the messages' names start with.
  std::string prefix;
  int rank = 0;
  int size = 1;
  std::atomic<bool> isAborted = false;
  std::atomic<bool> isInCall = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  bool isFinalized = false;
  /// What the last call goes on to do in the background.
  std::function<void()> inProgress;
  int polls = 0;
  int splits = 0;
  std::list<std::span<const std::byte>> registered;
  std::map<std::pair<int, int>, int> sent;
  std::map<std::pair<int, int>, int> received;

  void put(int peer, const std::string &bytes) {
    const std::string name = concat(prefix, ".", rank, ".", peer, ".", sent[{rank, peer}]++);
    std::ofstream(name + ".partial", std::ios::binary) << bytes;
    fs::rename(name + ".partial", name);
  }

  std::string take(int peer) {
    const std::string name = concat(prefix, ".", peer, ".", rank, ".", received[{peer, rank}]++);
    while (isNetworkBroken || !fs::exists(name)) {
      if (isNetworkBroken)
        error = ncclRemoteError;
      if (isAborted)
        throw Aborted();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    const std::string bytes = readWholeFile(name);
    fs::remove(name);
    return bytes;
  }
};

namespace {

/// Lasts for one call.
struct Using {
  explicit Using(ncclComm_t comm, bool isPoll = false) : comm(comm) {
    require(!comm->isAborted, "nothing follows an abort");
    require(!comm->isInCall.exchange(true), "one thread at a time");
    require(isPoll || !comm->inProgress, "a call waits until the last is no longer in progress");
  }
  Using(const Using &) = delete;
  Using &operator=(const Using &) = delete;
  ~Using() { comm->isInCall = false; }
  ncclComm_t comm;
};

ncclResult_t later(ncclComm_t comm, std::function<void()> work) {
  comm->inProgress = std::move(work);
  comm->polls = 0;
  return ncclInProgress;
}

/// Each operation of a group sends, and then each receives.
struct Operation {
  std::function<void()> send;
  std::function<void()> receive;
};
struct Group {
  ncclComm_t comm = nullptr;
  Stream *stream = nullptr;
  std::vector<Operation> operations;
};
thread_local std::optional<Group> group;

/// For each peer: what is sent to it, and where what it sends goes or is added.
using Plan = std::function<std::pair<const void *, void *>(int peer)>;

ncclResult_t enqueue(ncclComm_t comm, cudaStream_t stream, char kind, const void *input, const void *output,
                     size_t count, ncclDataType_t type, bool adds, const Plan &plan) {
  const Using use(comm);
  require(group.has_value(), "a bucket is one group");
  require(group->comm == nullptr || (group->comm == comm && group->stream == reinterpret_cast<Stream *>(stream)),
          "a group has one communicator and stream");
  group->comm = comm;
  group->stream = reinterpret_cast<Stream *>(stream);
  const auto markOf = [&](const void *address) {
    return std::ranges::any_of(
               comm->registered,
               [&](auto range) { return address >= range.data() && address < range.data() + range.size(); })
               ? 'R'
               : '-';
  };
  const std::string header = {kind, markOf(input), markOf(output)};
  const size_t bytes = count * (type == ncclFloat64 ? 8 : type == ncclFloat32 ? 4 : 1);
  const auto send = [=] {
    for (int peer = 0; peer < comm->size; ++peer)
      if (const void *source = plan(peer).first)
        comm->put(peer, header + std::string(static_cast<const char *>(source), bytes));
  };
  const auto receive = [=] {
    for (int peer = 0; peer < comm->size; ++peer) {
      auto *target = static_cast<std::byte *>(plan(peer).second);
      if (target == nullptr)
        continue;
      std::string message = comm->take(peer);
      require(message.size() == header.size() + bytes && message[0] == kind,
              "all ranks issue the same operations in one order");
      require(message.starts_with(header), "all ranks pass registered buffers, or none");
      message.erase(0, header.size());
      if (adds && peer > 0)
        add(type == ncclFloat64 ? c10::kDouble : c10::kFloat, target, target,
            reinterpret_cast<std::byte *>(message.data()), bytes);
      else
        std::memcpy(target, message.data(), bytes);
    }
  };
  group->operations.push_back({send, receive});
  return ncclSuccess;
}

const std::byte *after(const void *start, size_t bytes) { return static_cast<const std::byte *>(start) + bytes; }

void requireApartOrInPlace(const void *part, const void *whole, size_t partBytes, ncclComm_t comm) {
  require(part == after(whole, comm->rank * partBytes) || after(part, partBytes) <= whole ||
              after(whole, comm->size * partBytes) <= part,
          "buffers overlap only in place");
}

ncclResult_t endGroup() {
  const Group ended = *std::exchange(group, std::nullopt);
  if (ended.comm == nullptr)
    return ncclSuccess;
  const Using use(ended.comm);
  return later(ended.comm, [ended] {
    ended.stream->run([ended] {
      require(++runningGroups == 1, "no two groups run at once");
      try {
        for (const auto phase : {&Operation::send, &Operation::receive})
          for (const Operation &operation : ended.operations)
            (operation.*phase)();
      } catch (const Aborted &) { // NOLINT(bugprone-empty-catch): the stream goes on, as a GPU's does.
      }
      --runningGroups;
    });
  });
}

ncclResult_t split(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t * /*config*/) {
  const Using use(comm);
  require(runningGroups == 0, "a communicator is idle when it is split");
  later(comm, [=] {
    for (int peer = 0; peer < comm->size; ++peer)
      comm->put(peer, concat(color));
    auto *made = new ncclComm();
    made->prefix = concat(comm->prefix, "-", comm->splits++, "-", color);
    made->rank = key;
    made->size = 0;
    for (int peer = 0; peer < comm->size; ++peer)
      made->size += comm->take(peer) == concat(color) ? 1 : 0;
    *child = made;
  });
  // As NCCL itself does.
  return ncclSuccess;
}

ncclResult_t poll(ncclComm_t comm, ncclResult_t *state) {
  const Using use(comm, /*isPoll=*/true);
  if (comm->inProgress && ++comm->polls > 1)
    std::exchange(comm->inProgress, nullptr)();
  *state = comm->inProgress ? ncclInProgress : comm->error.load();
  return ncclSuccess;
}

class RegistrableMemory final : public Memory {
public:
  explicit RegistrableMemory(int64_t bytes) : memory_(bytes) {}
  std::span<std::byte> bytes() const override { return memory_.bytes(); }
  void commit(int64_t offset, int64_t size) override { memory_.commit(offset, size); }
  int descriptor() const override { return memory_.descriptor(); }
  bool isRegistrable() const override { return true; }

private:
  HostMemory memory_;
};

} // namespace

std::unique_ptr<Memory> fsdpc::allocateRegistrable(int64_t bytes) { return std::make_unique<RegistrableMemory>(bytes); }

void fsdpc::breakMockNetwork() { isNetworkBroken = true; }

const cuda::NcclApi &fsdpc::mockNccl() {
  using Ends = std::pair<const void *, void *>;
  static const cuda::NcclApi api = {
      .getUniqueId =
          [](ncclUniqueId *id) {
            const std::string prefix = fs::temp_directory_path() / concat("nccl-", ::getpid());
            require(prefix.copy(id->internal, sizeof(id->internal) - 1) == prefix.size(), "TMPDIR is short");
            return ncclSuccess;
          },
      .commInitRankConfig =
          [](ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
            require(config->blocking == 0, "only a communicator that does not block can be aborted");
            *comm = new ncclComm();
            (*comm)->prefix = id.internal;
            (*comm)->rank = rank;
            (*comm)->size = size;
            return later(*comm, [] {});
          },
      .commSplit = split,
      .commGetAsyncError = poll,
      .commAbort =
          [](ncclComm_t comm) {
            require(!comm->isInCall && !comm->isAborted.exchange(true), "an abort meets no other call");
            return ncclSuccess;
          },
      .commFinalize =
          [](ncclComm_t comm) {
            const Using use(comm);
            return later(comm, [comm] { comm->isFinalized = true; });
          },
      .commDestroy =
          [](ncclComm_t comm) {
            require(comm->isFinalized && comm->registered.empty(),
                    "a communicator is finalized before it is destroyed");
            for (int peer = 0; peer < comm->size; ++peer)
              comm->put(peer, "end");
            for (int peer = 0; peer < comm->size; ++peer)
              comm->take(peer);
            delete comm;
            return ncclSuccess;
          },
      .commRegister =
          [](ncclComm_t comm, void *start, size_t bytes, void **handle) {
            const Using use(comm);
            *handle = &comm->registered.emplace_back(after(start, 0), bytes);
            return ncclSuccess;
          },
      .commDeregister =
          [](ncclComm_t comm, void *handle) {
            const Using use(comm);
            require(comm->registered.remove_if([&](const auto &range) { return &range == handle; }) == 1,
                    "a handle is its communicator's");
            return ncclSuccess;
          },
      .groupStart =
          [] {
            group.emplace();
            return ncclSuccess;
          },
      .groupEnd = endGroup,
      .allGather =
          [](const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
            requireApartOrInPlace(in, out, count, comm);
            return enqueue(comm, stream, 'g', in, out, count, type, false,
                           [=](int peer) { return Ends(in, static_cast<char *>(out) + (peer * count)); });
          },
      .reduceScatter =
          [](const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
             cudaStream_t stream) {
            const size_t bytes = count * (type == ncclFloat64 ? 8 : 4);
            requireApartOrInPlace(out, in, bytes, comm);
            return enqueue(comm, stream, 's', in, out, count, type, true,
                           [=](int peer) { return Ends(after(in, peer * bytes), out); });
          },
      .allReduce =
          [](const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
             cudaStream_t stream) {
            return enqueue(comm, stream, 'r', in, out, count, type, true, [=](int) { return Ends(in, out); });
          },
      .broadcast =
          [](const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
             cudaStream_t stream) {
            return enqueue(comm, stream, 'b', in, out, count, type, false, [=](int peer) {
              return Ends(comm->rank == root ? in : nullptr, peer == root ? out : nullptr);
            });
          },
      .send =
          [](const void *in, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t stream) {
            return enqueue(comm, stream, 'p', in, in, count, type, false,
                           [=](int peer) { return Ends(peer == to ? in : nullptr, nullptr); });
          },
      .recv =
          [](void *out, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
            return enqueue(comm, stream, 'p', out, out, count, type, false,
                           [=](int peer) { return Ends(nullptr, peer == from ? out : nullptr); });
          },
      .getErrorString = [](ncclResult_t) { return "the network broke"; },
      .getLastError = [](ncclComm_t) { return ""; },
      .setDevice = [](int) { return cudaSuccess; }};
  return api;
}
