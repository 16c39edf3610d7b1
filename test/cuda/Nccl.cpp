// NCCL on the stand-in's streams. Ranks pass messages as files in the temporary folder.

#include "runtime/support/Error.h"
#include "test/cuda/Devices.h"
#include "test/cuda/Memory.h"
#include "test/cuda/Rules.h"
#include "test/cuda/Streams.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <map>
#include <optional>
#include <thread>

namespace fs = std::filesystem;
using namespace fsdpc::standin;
using fsdpc::concat;

/// It is never deleted, so that a late call can be reported.
struct ncclComm {
  /// What the messages' names start with.
  std::string prefix;
  int rank = 0;
  /// Of each rank.
  std::vector<std::string> hosts;
  const std::thread::id creator = std::this_thread::get_id();
  std::atomic<bool> isAborted = false;
  std::atomic<bool> isInCall = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  bool isFinalized = false;
  /// What the last call goes on to do in the background. It returns whether it is done.
  std::function<bool()> inProgress;
  int polls = 0;
  int splits = 0;
  int collectiveCalls = 0;
  struct Registration {
    std::span<const std::byte> bytes;
    std::shared_ptr<void> mapping;
  };
  std::list<Registration> registrations;
  /// Each captured group has a copy.
  const std::shared_ptr<void> graphToken = std::make_shared<char>();
  std::map<int, int> sent;
  std::map<int, int> received;

  int size() const { return static_cast<int>(hosts.size()); }
  bool isInGraph() const { return graphToken.use_count() > 1; }

  void put(int peer, const std::string &bytes) {
    const std::string name = concat(prefix, ".", rank, ".", peer, ".", sent[peer]++);
    std::ofstream(name + ".partial", std::ios::binary) << bytes;
    fs::rename(name + ".partial", name);
  }

  std::string nextFrom(int peer) { return concat(prefix, ".", peer, ".", rank, ".", received[peer]); }
  bool hasMessageFrom(int peer) { return fs::exists(nextFrom(peer)); }

  std::string take(int peer) {
    const std::string name = nextFrom(peer);
    std::string bytes(fs::file_size(name), '\0');
    std::ifstream(name, std::ios::binary).read(bytes.data(), std::ssize(bytes));
    fs::remove(name);
    ++received[peer];
    return bytes;
  }
};

namespace {

/// Lasts for one call.
struct Using {
  explicit Using(ncclComm_t comm, bool isPoll = false) : comm(comm) {
    require(!comm->isAborted, "abort", "a call follows the communicator's abort");
    require(!comm->isInCall.exchange(true), "one-thread", "two threads call one communicator at once");
    require(isPoll || !comm->inProgress, "non-blocking", "a call comes while the last is still in progress");
  }
  Using(const Using &) = delete;
  Using &operator=(const Using &) = delete;
  ~Using() { comm->isInCall = false; }
  ncclComm_t comm;
};

ncclResult_t later(ncclComm_t comm, std::function<bool()> work) {
  comm->inProgress = std::move(work);
  comm->polls = 0;
  return ncclInProgress;
}

/// Sends a message to every rank, and in the background gives `finish` those of all.
ncclResult_t exchangeLater(ncclComm_t comm, const std::string &message,
                           const std::function<void(const std::vector<std::string> &)> &finish) {
  for (int peer = 0; peer < comm->size(); ++peer)
    comm->put(peer, message);
  return later(comm, [=, messages = std::vector<std::string>()]() mutable {
    for (int peer = static_cast<int>(messages.size()); peer < comm->size(); ++peer) {
      if (!comm->hasMessageFrom(peer))
        return false;
      messages.push_back(comm->take(peer));
    }
    finish(messages);
    return true;
  });
}

void sleepUntil(const std::function<bool()> &isOver) {
  while (!isOver())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

std::string_view variable(const char *name) {
  const char *value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Like NCCL, this reads the variable only once in a process.
const std::string &hostId() {
  static const auto *const kId = new std::string(variable("NCCL_HOSTID"));
  return *kId;
}

size_t bytesOf(ncclDataType_t type) {
  return type == ncclFloat64 ? 8 : type == ncclFloat32 ? 4 : type == ncclBfloat16 || type == ncclFloat16 ? 2 : 1;
}

/// Each partial sum is rounded, as in a ring.
template <typename Number> void add(void *sums, const char *values, size_t bytes) {
  for (auto *sum = static_cast<Number *>(sums); bytes > 0; bytes -= sizeof(Number), values += sizeof(Number), ++sum) {
    Number value;
    std::memcpy(&value, values, sizeof(value));
    *sum = *sum + value;
  }
}

/// NCCL does not promise that a maximum keeps NaN, so this one drops it.
void takeMaxima(double *maxima, std::string_view values) {
  for (size_t index = 0; index < values.size() / sizeof(double); ++index) {
    double value = 0;
    std::memcpy(&value, &values[index * sizeof(value)], sizeof(value));
    maxima[index] = std::fmax(maxima[index], value);
  }
}

struct Operation {
  /// All ranks must agree on these three.
  std::string signature;
  char registered;
  std::string capture;
  ncclDataType_t type;
  size_t bytes;
  bool adds;
  bool takesMaximum;
  /// For each peer: what is sent to it, and where what it sends goes. Either may be null.
  std::vector<std::pair<const void *, void *>> ends;

  void send(ncclComm &comm) const {
    for (int peer = 0; peer < comm.size(); ++peer)
      if (const auto *source = static_cast<const char *>(ends[peer].first)) {
        touch(source, bytes, /*writes=*/false);
        comm.put(peer, concat(signature, "\n", registered, capture, "\n", std::string_view(source, bytes)));
      }
  }

  /// Returns false if a message has yet to arrive.
  bool receive(ncclComm &comm) const {
    for (int peer = 0; peer < comm.size(); ++peer)
      if (ends[peer].second != nullptr && !comm.hasMessageFrom(peer))
        return false;
    for (int peer = 0; peer < comm.size(); ++peer)
      if (void *target = ends[peer].second)
        store(target, comm.take(peer), adds && peer > 0);
    return true;
  }

  void store(void *target, std::string_view message, bool isAdded) const {
    const auto expect = [&](const std::string &part, const char *rule, const char *detail) {
      require(message.starts_with(part), rule, detail);
      message.remove_prefix(part.size());
    };
    expect(signature + "\n", "group-order", "the ranks issue different collectives");
    expect({registered}, "registered-memory", "only some ranks pass registered buffers");
    expect(capture + "\n", "capture-together", "the ranks have not captured and replayed the same collectives");
    touch(target, bytes, /*writes=*/true);
    if (!isAdded)
      std::memcpy(target, message.data(), bytes);
    else if (takesMaximum)
      takeMaxima(static_cast<double *>(target), message.substr(0, bytes));
    else if (bytesOf(type) == 2)
      (type == ncclFloat16 ? add<c10::Half> : add<c10::BFloat16>)(target, message.data(), bytes);
    else
      (type == ncclFloat64 ? add<double> : add<float>)(target, message.data(), bytes);
  }
};

/// All operations of a group send, and then all receive.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
  std::shared_ptr<void> graphToken;
  bool hasSent = false;
  size_t received = 0;

  // After an abort, the stream goes on with garbage.
  bool operator()() {
    static auto *const kLastGroup = new VectorClock();
    if (comm->isAborted)
      return true;
    if (isPlanted("network"))
      comm->error = ncclRemoteError;
    if (comm->error != ncclSuccess || (graphToken && isPlanted("replay-hang")))
      return false;
    if (!std::exchange(hasSent, true)) {
      require(runningClock().covers(*kLastGroup), "group-order", "no event orders two groups");
      *kLastGroup = runningClock();
      for (const Operation &operation : operations)
        operation.send(*comm);
    }
    while (received < operations.size() && operations[received].receive(*comm))
      ++received;
    return received == operations.size();
  }
};
thread_local Group *openGroup = nullptr;

const std::byte *after(const void *start, size_t bytes) { return static_cast<const std::byte *>(start) + bytes; }

ncclResult_t addToGroup(ncclComm_t comm, cudaStream_t stream, std::string_view kind, const void *input,
                        const void *output, size_t count, ncclDataType_t type,
                        const std::function<std::pair<const void *, void *>(int peer)> &endsFor) {
  const Using use(comm);
  if (openGroup == nullptr || (openGroup->comm != nullptr && (openGroup->comm != comm || openGroup->stream != stream)))
    return ncclInvalidUsage;
  const cudaStreamCaptureStatus status = captureStatusOf(stream);
  require(status != cudaStreamCaptureStatusInvalidated, "broken-capture",
          "NCCL is called in a capture that has broken");
  const bool isCaptured = status == cudaStreamCaptureStatusActive;
  require(!isCaptured || variable("NCCL_GRAPH_REGISTER") == "0", "registered-memory",
          "NCCL may register a graph's buffers, wherever they come from");
  const auto isRegistered = [&](const void *address) {
    return std::ranges::any_of(comm->registrations, [&](const ncclComm::Registration &each) {
      return address >= each.bytes.data() && address < each.bytes.data() + each.bytes.size();
    });
  };
  const int registered = (isRegistered(input) ? 1 : 0) + (isRegistered(output) ? 2 : 0);
  if (registered != 0 && isPlanted("registration"))
    return ncclUnhandledCudaError;
  const int call = kind == "send" ? 0 : ++comm->collectiveCalls;
  Operation operation{concat(kind, " ", count, " ", type),
                      static_cast<char>('0' + registered),
                      concat(isCaptured, " ", call),
                      type,
                      count * bytesOf(type),
                      kind.find("reduce") != std::string_view::npos,
                      kind.ends_with("maximum"),
                      {}};
  for (int peer = 0; peer < comm->size(); ++peer)
    operation.ends.push_back(endsFor(peer));
  openGroup->comm = comm;
  openGroup->stream = stream;
  openGroup->graphToken = isCaptured ? comm->graphToken : nullptr;
  openGroup->operations.push_back(std::move(operation));
  return ncclSuccess;
}

void requireApartOrInPlace(const void *part, const void *whole, size_t partBytes, ncclComm_t comm) {
  require(part == after(whole, comm->rank * partBytes) || after(part, partBytes) <= whole ||
              after(whole, comm->size() * partBytes) <= part,
          "in-place", "a collective's buffers overlap, but not at the rank's own part");
}

} // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static std::atomic<int> count = 0;
  hostId();
  if (isPlanted("no-nccl"))
    return ncclSystemError;
  const std::string prefix = fs::temp_directory_path() / concat("nccl-", ::getpid(), "-", count++);
  *id = {};
  return prefix.copy(id->internal, sizeof(id->internal) - 1) == prefix.size() ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  useContext();
  require(config->blocking == 0, "non-blocking", "a communicator that blocks cannot be aborted");
  ncclComm_t comm = *made = new ncclComm();
  comm->prefix = id.internal;
  comm->rank = rank;
  comm->hosts.resize(size);
  return exchangeLater(comm, concat(gpuInUse(), " ", hostId()), [=](const std::vector<std::string> &places) {
    require(std::ranges::count(places, places[rank]) == 1, "shared-gpu", "two ranks of one host have the same GPU");
    for (int peer = 0; peer < size; ++peer)
      comm->hosts[peer] = places[peer].substr(places[peer].find(' '));
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t * /*config*/) {
  const Using use(comm);
  {
    const Lock lock = lockGpu();
    require(knownToHost().covers(collectivesSubmitted()), "idle-split", "a communicator is split while it has work");
  }
  auto *made = new ncclComm();
  made->prefix = concat(comm->prefix, "-", comm->splits++, "-", color);
  made->rank = key;
  exchangeLater(comm, concat(color), [=](const std::vector<std::string> &colors) {
    for (int peer = 0; peer < comm->size(); ++peer)
      if (colors[peer] == concat(color))
        made->hosts.push_back(comm->hosts[peer]);
    *child = made;
  });
  // NCCL too reports success while it is still at work.
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  const Using use(comm, /*isPoll=*/true);
  if (comm->inProgress && ++comm->polls > 1 && comm->inProgress())
    comm->inProgress = nullptr;
  *state = comm->inProgress ? ncclInProgress : comm->error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  useContext();
  require(!comm->isInCall && !comm->isAborted.exchange(true), "abort", "an abort meets another call");
  require(!comm->isInGraph() || std::this_thread::get_id() != comm->creator, "abort",
          "the thread that owns a graph waits in an abort until the graph is gone");
  comm->registrations.clear();
  sleepUntil([&] { return !comm->isInGraph(); });
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  useContext();
  const Using use(comm);
  require(!comm->isInGraph(), "destroy", "a communicator ends before a graph that uses it");
  return later(comm, [comm] { return comm->isFinalized = true; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Using use(comm);
  require(comm->isFinalized && comm->registrations.empty(), "destroy", "a communicator is destroyed unfinalized");
  require(std::this_thread::get_id() != comm->creator, "destroy", "the rank's own thread waits for the other ranks");
  exchangeLater(comm, "end", [](const std::vector<std::string> &) {});
  sleepUntil(comm->inProgress);
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *start, size_t bytes, void **handle) {
  const Using use(comm);
  require(variable("NCCL_LOCAL_REGISTER") == "1", "late-registration", "memory is registered though nobody asked");
  require(std::ranges::count(comm->hosts, comm->hosts[0]) == comm->size(), "network-registration",
          "memory is registered with a communicator that spans hosts");
  std::shared_ptr<void> mapping = holdShareable(start, bytes);
  require(mapping != nullptr, "registered-memory", "the memory is not one shareable allocation of cuMemCreate");
  *handle = &comm->registrations.emplace_back(ncclComm::Registration{{after(start, 0), bytes}, std::move(mapping)});
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
  const Using use(comm);
  const auto isMeant = [&](const ncclComm::Registration &each) { return &each == handle; };
  return comm->registrations.remove_if(isMeant) == 1 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupStart() {
  return std::exchange(openGroup, new Group()) == nullptr ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupEnd() {
  const std::unique_ptr<Group> group(std::exchange(openGroup, nullptr));
  if (group->comm == nullptr)
    return ncclSuccess;
  const Using use(group->comm);
  setAwaitsGroup(group->stream, true);
  return later(group->comm, [ended = *group] {
    setAwaitsGroup(ended.stream, false);
    launch(ended.stream, {"NCCL's " + ended.operations[0].signature, ended, /*isCollective=*/true});
    return true;
  });
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = count * bytesOf(type);
  requireApartOrInPlace(in, out, bytes, comm);
  return addToGroup(comm, stream, "all-gather", in, out, count, type,
                    [&](int peer) { return std::pair(in, static_cast<char *>(out) + (peer * bytes)); });
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                               ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * bytesOf(type);
  requireApartOrInPlace(out, in, bytes, comm);
  return addToGroup(comm, stream, "reduce-scatter", in, out, count, type,
                    [&](int peer) { return std::pair(after(in, peer * bytes), out); });
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum && (op != ncclMax || type != ncclFloat64))
    return ncclInvalidArgument;
  return addToGroup(comm, stream, op == ncclMax ? "all-reduce of a maximum" : "all-reduce", in, out, count, type,
                    [&](int) { return std::pair(in, out); });
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return addToGroup(comm, stream, "broadcast", in, out, count, type, [&](int peer) {
    return std::pair(comm->rank == root ? in : nullptr, peer == root ? out : nullptr);
  });
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(comm, stream, "send", in, in, count, type,
                    [&](int peer) { return std::pair(peer == to ? in : nullptr, nullptr); });
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(comm, stream, "send", out, out, count, type,
                    [&](int peer) { return std::pair(nullptr, peer == from ? out : nullptr); });
}

const char *ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

} // extern "C"
