#include "runtime/comm/cuda/NcclSession.h"

#include "runtime/comm/Agreement.h"
#include "runtime/device/cuda/CudaStream.h"
#include "runtime/support/Error.h"

#include <cstring>
#include <future>

using namespace std::chrono_literals;

namespace fsdpc::cuda {
namespace {

constexpr auto kWatchInterval = 100ms;
constexpr auto kPollInterval = 50us;
/// A rank that has finished may leave while its last bytes are on their way.
constexpr auto kLostRankGrace = 3s;
constexpr auto kEndTimeout = 10s;

} // namespace

bool isSwitchedOn(const char *variable) {
  const char *value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

NcclSession::NcclSession(const Rendezvous &rendezvous, Device &device)
    : host_(rendezvous.communicator), device_(device), timeout_(rendezvous.timeout),
      backlog_(device.torchDevice().index()) {
  // Registering only records a range. NCCL maps it inside a later collective, where a failure cannot be undone.
  const bool isAsked = isSwitchedOn("NCCL_LOCAL_REGISTER");
  agree(*host_, {.call = "starting NCCL", .facts = {{"NCCL_LOCAL_REGISTER", isAsked ? "1" : "0"}}});
  // Up to NCCL 2.32, a small collective that is followed by a large one on registered memory can hang the network.
  const char *hostId = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> hostIds = host_->exchange(hostId != nullptr ? hostId : "");
  registers_ =
      isAsked && rendezvous.ranksOnHost == host_->size() && std::ranges::count(hostIds, hostIds[0]) == host_->size();
  // By itself NCCL would register whatever a graph sends, though gradients lie in several allocations.
  ::setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  ncclUniqueId id = {};
  runTogether(*host_, "starting NCCL", [&] {
    if (const ncclResult_t result = host_->rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess; isError(result))
      throw Error(describe(result, "its start"));
  });
  std::memcpy(&id, fromRankZero(*host_, std::as_bytes(std::span(&id, 1))).data(), sizeof(id));

  // Only a communicator that never blocks can be aborted at any time.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Lock lock(mutex_);
  Comm &world = comms_[ProcessGroup{0, 1, host_->size()}.shape()];
  finish(lock, world, ncclCommInitRankConfig(&world.handle, host_->size(), id, host_->rank(), &config), "its start");
  world.isReady = true;
  watchdog_ = std::jthread([this](const std::stop_token &stop) { watch(stop); });
}

// Ending a communicator blocks until the host's other ranks end theirs, and they may be dead, or
// waiting for this one. So it has a thread, which is left behind if it takes too long.
NcclSession::~NcclSession() {
  watchdog_ = {};
  if (!failure_.empty())
    return;
  std::packaged_task<void()> endAll([gpu = device_.torchDevice().index(), comms = std::move(comms_)] {
    cudaSetDevice(gpu);
    for (const auto &[shape, comm] : comms)
      end(comm);
  });
  const std::future<void> ended = endAll.get_future();
  std::thread(std::move(endAll)).detach();
  ended.wait_for(std::min<std::chrono::duration<double>>(timeout_, kEndTimeout));
}

void NcclSession::end(const Comm &comm) {
  for (const auto &[start, registration] : comm.registrations)
    ncclCommDeregister(comm.handle, registration);
  ncclResult_t state = ncclCommFinalize(comm.handle);
  for (state = isError(state) ? state : ncclInProgress; state == ncclInProgress;
       std::this_thread::sleep_for(kPollInterval))
    if (const ncclResult_t asking = ncclCommGetAsyncError(comm.handle, &state); isError(asking))
      state = asking;
  (isError(state) ? ncclCommAbort : ncclCommDestroy)(comm.handle);
}

void NcclSession::prepare(ProcessGroup group) {
  if (comms_.contains(group.shape()))
    return;
  // A communicator may be split only while it has no work.
  for (const fsdpc_stream kind : {FSDPC_STREAM_GATHER, FSDPC_STREAM_REDUCE, FSDPC_STREAM_COMPUTE})
    device_.stream(kind).drain();
  Lock lock(mutex_);
  throwIfFailed(lock);
  const Comm &world = comms_.at(ProcessGroup{0, 1, host_->size()}.shape());
  Comm &comm = comms_[group.shape()];
  const char *const activity = "the split into process groups";
  // It reports success while it is still at work, and then tells the parent of a failure.
  const ncclResult_t result =
      ncclCommSplit(world.handle, group.first, group.indexOf(host_->rank()), &comm.handle, nullptr);
  finish(lock, world, isError(result) ? result : ncclInProgress, activity);
  finish(lock, comm, ncclInProgress, activity);
  comm.isReady = true;
}

void NcclSession::registerMemory(std::span<std::byte> memory) {
  if (!registers_)
    return;
  bool isRefused = false;
  {
    const Lock lock(mutex_);
    throwIfFailed(lock);
    for (auto &[shape, comm] : comms_) {
      void *registration = nullptr;
      isRefused |= isError(ncclCommRegister(comm.handle, memory.data(), memory.size(), &registration)) ||
                   registration == nullptr;
      if (registration != nullptr)
        comm.registrations[memory.data()] = registration;
    }
  }
  // NCCL declines some memory at once, and all ranks must pass registered buffers or none.
  if (agree(*host_, {.call = "registering memory", .count = isRefused ? 1 : 0}).count != 0)
    unregisterMemory(memory);
}

void NcclSession::unregisterMemory(std::span<std::byte> memory) {
  const Lock lock(mutex_);
  for (auto &[shape, comm] : comms_)
    if (const auto entry = comm.registrations.extract(memory.data()); entry && failure_.empty())
      ncclCommDeregister(comm.handle, entry.mapped());
}

void NcclSession::launch(Stream &stream, ProcessGroup group, Collective kind, const Calls &calls) {
  const auto comm = comms_.find(group.shape());
  if (comm == comms_.end())
    throw Error("a collective's process group was not prepared");
  CaptureState &capture = CudaStream::of(stream).capture();
  if (capture.isTrial)
    return;
  // One order for all ranks and all communicators, in which no two can wait for each other.
  stream.wait(lastGroup_);
  // NCCL would take a broken capture for none, and the failed launch would end the communicator.
  if (capture.isOpen && CudaStream::of(stream).captureStatus() != cudaStreamCaptureStatusActive)
    throw Error("the capture broke before ", fsdpc::describe(kind));
  Lock lock(mutex_);
  throwIfFailed(lock);
  ncclResult_t result = ncclGroupStart();
  if (!isError(result)) {
    const ncclResult_t inside = calls(comm->second.handle, static_cast<cudaStream_t>(stream.handle()));
    result = ncclGroupEnd();
    result = isError(inside) ? inside : result;
  }
  // Until then, its kernels may not be on the stream.
  finish(lock, comm->second, result, fsdpc::describe(kind));
  lock.unlock();
  lastGroup_ = stream.record();
  // The host cannot ask about an event in a graph, so a replay is watched as a whole.
  if (capture.isOpen)
    capture.afterReplay = [this](Stream &on) { backlog_.add("a collective in a CUDA graph", on.record()); };
  else
    backlog_.add(fsdpc::describe(kind), lastGroup_);
}

void NcclSession::finish(Lock &lock, const Comm &comm, ncclResult_t result, const char *activity) {
  const Clock::time_point start = Clock::now();
  while (result == ncclInProgress && failure_.empty()) {
    if (ncclComm_t handle = std::atomic_ref(const_cast<ncclComm_t &>(comm.handle)).load())
      if (const ncclResult_t asking = ncclCommGetAsyncError(handle, &result); isError(asking))
        result = asking;
    if (result != ncclInProgress)
      break;
    const Clock::duration waited = Clock::now() - start;
    if (const std::string stall = findStall(waited, activity); !stall.empty())
      abortAll(lock, stall);
    lock.unlock();
    // A launch takes microseconds, and a new connection seconds.
    waited < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(waited < 1s ? kPollInterval : 1ms);
    lock.lock();
  }
  if (isError(result))
    abortAll(lock, describe(result, activity));
  throwIfFailed(lock);
}

std::string NcclSession::findStall(Clock::duration waited, const char *activity) const {
  if (const std::optional<int> lost = waited > kLostRankGrace ? host_->findLostRank() : std::nullopt)
    return concat("rank ", *lost, " died or left the job, so ", activity, " cannot finish");
  const std::optional<int> silent = waited >= kWatchInterval ? host_->findSilentRank() : std::nullopt;
  if (waited <= timeout_)
    return "";
  return concat(silent ? concat("rank ", *silent) : "a rank", " did not answer within ", timeout_.count(), " s, so ",
                activity, " cannot finish");
}

std::string NcclSession::describe(ncclResult_t error, const char *activity) const {
  const std::string_view detail = ncclGetLastError(nullptr);
  return concat("NCCL failed in ", activity, ": ", ncclGetErrorString(error), detail.empty() ? "" : ": ",
                detail.substr(0, detail.find('\n')),
                registers_ ? " (registered memory may be the cause; try without NCCL_LOCAL_REGISTER)" : "");
}

void NcclSession::check() { throwIfFailed(Lock(mutex_)); }

void NcclSession::throwIfFailed(const Lock & /*lock*/) const {
  if (!failure_.empty())
    throw CommunicationError(failure_);
}

// An abort ends the communicator's kernels at once, but returns only when the graphs that use it are
// gone. So each has a thread. The streams then go on with garbage, which is why the failure is set first.
void NcclSession::abortAll(const Lock & /*lock*/, const std::string &reason) {
  if (!failure_.empty())
    return;
  failure_ = reason;
  for (const auto &[shape, comm] : comms_)
    if (comm.handle != nullptr)
      aborters_.emplace_back([this, handle = comm.handle] {
        // A new thread would otherwise start a context on the first GPU.
        cudaSetDevice(device_.torchDevice().index());
        ncclCommAbort(handle);
      });
}

void NcclSession::watch(const std::stop_token &stop) {
  std::condition_variable_any never;
  for (Lock lock(mutex_);
       !never.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested() || !failure_.empty(); });) {
    const auto [activity, waited] = backlog_.oldest().value_or(Backlog::Oldest{fsdpc::describe(Collective::None), {}});
    for (const auto &[shape, comm] : comms_)
      if (ncclResult_t state = ncclSuccess;
          comm.isReady && failure_.empty() && !isError(ncclCommGetAsyncError(comm.handle, &state)) && isError(state))
        abortAll(lock, describe(state, activity));
    if (const std::string stall = findStall(waited, activity); !stall.empty())
      abortAll(lock, stall);
  }
}

} // namespace fsdpc::cuda
