// Streams, events, captures and graphs.

#include "test/cuda/Streams.h"

#include "test/cuda/Devices.h"
#include "test/cuda/Operators.h"
#include "test/cuda/Rules.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

using namespace fsdpc::standin;

/// The clocks of a graph count its own nodes, on a queue for each stream that was captured.
struct CUgraph_st {
  struct Node {
    size_t queue;
    VectorClock clock;
    Work work;
  };
  std::vector<Node> nodes;
  VectorClock end;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  std::vector<size_t> queues;
  VectorClock lastLaunch;
};

namespace fsdpc::standin {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  /// The first began the capture.
  std::vector<CUstream_st *> streams = {};
  CUgraph_st graph = {};
  bool isBroken = false;
};

} // namespace fsdpc::standin

struct CUstream_st {
  int priority = 0;
  std::optional<size_t> queue;
  VectorClock clock;
  std::shared_ptr<Capture> capture;
  VectorClock clockInCapture;
  bool awaitsGroup = false;
};

struct CUevent_st {
  unsigned flags = 0;
  VectorClock clock;
  /// Set if the event was last recorded in a capture, whose clock it then holds.
  std::shared_ptr<Capture> capture;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

namespace {

thread_local cudaStreamCaptureMode threadMode = cudaStreamCaptureModeGlobal;

std::list<std::shared_ptr<Capture>> &openCaptures() {
  static auto *const kCaptures = new std::list<std::shared_ptr<Capture>>();
  return *kCaptures;
}

/// ATen's streams do not synchronise with the default stream, so that is one like any other.
CUstream_st &streamOf(cudaStream_t handle) {
  static auto *const kDefault = new CUstream_st();
  return handle == nullptr || handle == cudaStreamLegacy ? *kDefault : *handle;
}

CUstream_st &useStream(cudaStream_t handle) {
  CUstream_st &stream = streamOf(handle);
  require(!stream.awaitsGroup, "non-blocking", "a stream is used while NCCL is still launching a group on it");
  stream.clock.merge(knownToHost());
  return stream;
}

Lock enter() {
  useContext();
  return lockGpu();
}

cudaError_t breakCapture(Capture &capture, cudaError_t status = cudaErrorStreamCaptureUnsupported) {
  return report(std::exchange(capture.isBroken, true) ? cudaErrorStreamCaptureInvalidated : status);
}

cudaError_t refuseIfUnsafe() {
  for (const std::shared_ptr<Capture> &capture : openCaptures())
    if (capture->thread == std::this_thread::get_id()
            ? threadMode != cudaStreamCaptureModeRelaxed && capture->mode != cudaStreamCaptureModeRelaxed
            : threadMode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal)
      return breakCapture(*capture);
  return cudaSuccess;
}

cudaError_t enqueue(CUstream_st &stream, Work work) {
  if (!stream.capture) {
    if (!stream.queue)
      stream.queue = addQueue();
    submit(*stream.queue, stream.clock, std::move(work));
    return cudaSuccess;
  }
  Capture &capture = *stream.capture;
  if (capture.isBroken)
    return report(cudaErrorStreamCaptureInvalidated);
  const size_t queue = std::ranges::find(capture.streams, &stream) - capture.streams.begin();
  stream.clockInCapture.raise(queue, capture.graph.end[queue] + 1);
  capture.graph.end.merge(stream.clockInCapture);
  capture.graph.nodes.push_back({queue, stream.clockInCapture, std::move(work)});
  return cudaSuccess;
}

void join(CUstream_st &stream, const std::shared_ptr<Capture> &capture) {
  capture->streams.push_back(&stream);
  stream.capture = capture;
  stream.clockInCapture = {};
}

cudaStreamCaptureStatus statusOf(const CUstream_st &stream) {
  if (!stream.capture)
    return cudaStreamCaptureStatusNone;
  return stream.capture->isBroken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t finishOrAsk(Lock &lock, const std::shared_ptr<Capture> &capture, const VectorClock &clock, bool waits) {
  if (capture)
    return breakCapture(*capture);
  if (const cudaError_t status = refuseIfUnsafe(); status != cudaSuccess)
    return status;
  if (waits)
    await(lock, clock);
  return query(clock) ? contextStatus() : cudaErrorNotReady;
}

cudaError_t finishOrAsk(cudaStream_t handle, bool waits) {
  Lock lock = enter();
  const CUstream_st &stream = useStream(handle);
  return finishOrAsk(lock, stream.capture, VectorClock(stream.clock), waits);
}

cudaError_t finishOrAsk(cudaEvent_t event, bool waits) {
  Lock lock = enter();
  require(!event->capture, "capture-border", "the host waits for an event that was recorded in a capture");
  return finishOrAsk(lock, nullptr, VectorClock(event->clock), waits);
}

} // namespace

cudaError_t fsdpc::standin::launch(cudaStream_t stream, Work work) {
  const Lock lock = lockGpu();
  return enqueue(useStream(stream), std::move(work));
}

VectorClock fsdpc::standin::clockOf(cudaStream_t stream) {
  const Lock lock = lockGpu();
  return streamOf(stream).clock;
}

cudaStreamCaptureStatus fsdpc::standin::captureStatusOf(cudaStream_t stream) {
  const Lock lock = lockGpu();
  return statusOf(streamOf(stream));
}

void fsdpc::standin::setAwaitsGroup(cudaStream_t stream, bool awaits) {
  const Lock lock = lockGpu();
  (awaits ? useStream(stream) : streamOf(stream)).awaitsGroup = awaits;
}

cudaError_t fsdpc::standin::checkUnsafeCall() {
  const Lock lock = enter();
  return refuseIfUnsafe();
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned /*flags*/, int priority) {
  useContext();
  *stream = new CUstream_st();
  (*stream)->priority = priority;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = streamOf(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  return launch(stream, {"a function of the host", [=] {
                           function(argument);
                           return true;
                         }});
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return finishOrAsk(stream, /*waits=*/false); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return isPlanted("skip:cudaStreamSynchronize") ? cudaSuccess : finishOrAsk(stream, /*waits=*/true);
}

cudaError_t cudaDeviceSynchronize() {
  if (isPlanted("skip:cudaDeviceSynchronize"))
    return cudaSuccess;
  Lock lock = enter();
  return finishOrAsk(lock, openCaptures().empty() ? nullptr : openCaptures().front(), VectorClock(allSubmitted()),
                     /*waits=*/true);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  useContext();
  *event = new CUevent_st();
  (*event)->flags = flags;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock = enter();
  CUstream_st &stream = useStream(handle);
  if (statusOf(stream) == cudaStreamCaptureStatusInvalidated)
    return report(cudaErrorStreamCaptureInvalidated);
  if ((event->flags & cudaEventDisableTiming) == 0 && !stream.capture) {
    event->time = std::make_shared<std::chrono::steady_clock::time_point>();
    enqueue(stream, {"an event", [time = event->time] {
                       *time = std::chrono::steady_clock::now();
                       return true;
                     }});
  }
  event->capture = stream.capture;
  event->clock = stream.capture ? stream.clockInCapture : stream.clock;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags == cudaEventRecordDefault ? cudaEventRecord(event, stream) : report(cudaErrorNotSupported);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return finishOrAsk(event, /*waits=*/false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return isPlanted("skip:cudaEventSynchronize") ? cudaSuccess : finishOrAsk(event, /*waits=*/true);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock = enter();
  if (!start->time || !end->time)
    return report(cudaErrorInvalidResourceHandle);
  if (!query(start->clock) || !query(end->clock))
    return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  if (isPlanted("skip:cudaStreamWaitEvent"))
    return cudaSuccess;
  const Lock lock = enter();
  CUstream_st &stream = useStream(handle);
  if (!event->capture) {
    require(!stream.capture, "capture-border", "a captured stream waits for an event from before the capture");
    stream.clock.merge(event->clock);
    return cudaSuccess;
  }
  require(!event->capture->streams.empty() && (!stream.capture || stream.capture == event->capture), "capture-border",
          "a stream waits for an event of a capture that is over, or is not its own");
  if (event->capture->isBroken)
    return report(cudaErrorStreamCaptureInvalidated);
  if (!stream.capture)
    join(stream, event->capture);
  stream.clockInCapture.merge(event->clock);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, threadMode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long lastId = 0;
  const Lock lock = enter();
  if (handle == nullptr || handle->capture)
    return report(cudaErrorIllegalState);
  join(useStream(handle), openCaptures().emplace_back(std::make_shared<Capture>(Capture{++lastId, mode})));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  const Lock lock = enter();
  *graph = nullptr;
  const std::shared_ptr<Capture> capture = useStream(handle).capture;
  if (!capture || capture->streams.front() != handle)
    return report(capture ? cudaErrorStreamCaptureUnmatched : cudaErrorIllegalState);
  require(capture->isBroken || handle->clockInCapture.covers(capture->graph.end), "capture-border",
          "a capture ends before its streams are joined");
  for (CUstream_st *stream : std::exchange(capture->streams, {}))
    stream->capture = nullptr;
  openCaptures().remove(capture);
  CUgraph_st captured = std::exchange(capture->graph, {});
  if (capture->isBroken)
    return report(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st(std::move(captured));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t ** /*dependencies*/,
                                     const cudaGraphEdgeData ** /*edges*/, size_t *dependencyCount) {
  const Lock lock = enter();
  const CUstream_st &stream = streamOf(handle);
  *status = statusOf(stream);
  if (id != nullptr && stream.capture)
    *id = stream.capture->id;
  if (graph != nullptr && stream.capture)
    *graph = &stream.capture->graph;
  return dependencyCount == nullptr ? cudaSuccess : report(cudaErrorNotSupported);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = graph->nodes.size();
  return nodes == nullptr ? cudaSuccess : report(cudaErrorNotSupported);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long /*flags*/) {
  const Lock lock = enter();
  *made = new CUgraphExec_st{*graph, {}, {}};
  for (size_t queue = 0; queue < graph->end.size(); ++queue)
    (*made)->queues.push_back(addQueue());
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  require(!holdsGraphMemory(), "graph-pool", "a graph is replayed while a tensor from a capture is still alive");
  const Lock lock = enter();
  CUstream_st &stream = useStream(handle);
  if (stream.capture)
    return breakCapture(*stream.capture);
  stream.clock.merge(executable->lastLaunch);
  const VectorClock start = stream.clock;
  for (const auto &[queue, clockInGraph, work] : executable->graph.nodes) {
    VectorClock clock = start;
    for (size_t other = 0; other < clockInGraph.size(); ++other)
      if (const size_t real = executable->queues[other]; other != queue)
        clock.raise(real, start[real] + clockInGraph[other]);
    submit(executable->queues[queue], clock, work);
    stream.clock.merge(clock);
  }
  executable->lastLaunch = stream.clock;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

} // extern "C"
