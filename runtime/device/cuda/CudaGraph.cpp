#include "runtime/device/cuda/CudaGraph.h"

#include "runtime/device/cuda/Check.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc::cuda {
namespace {

// Other threads, such as a data loader's and NCCL's, may go on using CUDA.
constexpr cudaStreamCaptureMode kCaptureMode = cudaStreamCaptureModeThreadLocal;

class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning & /*warning*/) override {}
};

/// Older PyTorch wants the generators before the capture; newer wants only their number.
template <typename Graph> std::unique_ptr<Graph> makeGraph(const std::vector<at::Generator> &generators, bool isTrial) {
  if constexpr (std::is_constructible_v<Graph, bool, int64_t>) {
    return std::make_unique<Graph>(/*keep_graph=*/isTrial, std::ssize(generators) + 1);
  } else {
    auto graph = std::make_unique<Graph>(/*keep_graph=*/isTrial);
    if constexpr (requires { graph->register_generator_state(generators.front()); })
      for (const at::Generator &generator : generators)
        graph->register_generator_state(generator);
    return graph;
  }
}

} // namespace

CudaGraph::CudaGraph(Device &device, int64_t seededCalls, bool isTrial) : device_(device) {
  for (int64_t number = 0; number < seededCalls; ++number)
    generators_.push_back(at::cuda::detail::createCUDAGenerator(device.torchDevice().index()));
  graph_ = makeGraph<at::cuda::CUDAGraph>(generators_, isTrial);
}

void CudaGraph::capture(const std::function<void()> &queue, at::cuda::MempoolId_t pool, CaptureState &state) {
  graph_->capture_begin(pool, kCaptureMode);
  try {
    // Most operators that would wait for the GPU then throw instead, and leave the capture valid. ATen has
    // this switch only for the whole process.
    c10::cuda::WarningState &warnings = c10::cuda::warning_state();
    const auto restore =
        c10::make_scope_exit([&, mode = warnings.get_sync_debug_mode()] { warnings.set_sync_debug_mode(mode); });
    warnings.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
    queue();
    if (CudaStream::of(device_.computeStream()).captureStatus() != cudaStreamCaptureStatusActive)
      throw Error("an operator made a CUDA call that a capture forbids");
  } catch (...) {
    abandon();
    std::rethrow_exception(state.firstFailure ? state.firstFailure : std::current_exception());
  }
  graph_->capture_end();
  afterReplay_ = state.afterReplay;
}

// If CUDA refuses to end a capture, older ATen leaves its allocators and generators in it for good. So the failed
// capture is ended here, and ATen gets an empty one to end.
void CudaGraph::abandon() {
  CudaStream &compute = CudaStream::of(device_.computeStream());
  for (const fsdpc_stream kind : {FSDPC_STREAM_GATHER, FSDPC_STREAM_REDUCE})
    if (const CudaStream &side = CudaStream::of(device_.stream(kind));
        side.captureStatus() == cudaStreamCaptureStatusActive)
      order(side.torchStream(), compute.torchStream());
  if (cudaGraph_t partial = nullptr; cudaStreamEndCapture(compute.torchStream(), &partial) == cudaSuccess)
    cudaGraphDestroy(partial);
  std::ignore = cudaGetLastError();
  check(cudaStreamBeginCapture(compute.torchStream(), kCaptureMode), "recover from a failed capture");
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  graph_->capture_end();
}

const at::Generator &CudaGraph::generatorFor(uint64_t randomKey) {
  keys_.push_back(randomKey);
  return generators_.at(keys_.size() - 1);
}

void CudaGraph::replay() {
  for (size_t number = 0; number < keys_.size(); ++number)
    generators_[number].set_current_seed(device_.seedOf(keys_[number]));
  graph_->replay();
  if (afterReplay_)
    afterReplay_(device_.computeStream());
}

} // namespace fsdpc::cuda
