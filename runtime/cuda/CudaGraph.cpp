#include "runtime/cuda/CudaGraph.h"

#include "runtime/support/Error.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc::cuda {
namespace {

/// Older PyTorch wants the generators before the capture; newer wants only their number.
template <typename Graph> std::unique_ptr<Graph> makeGraph(const std::vector<at::Generator> &generators) {
  if constexpr (std::is_constructible_v<Graph, bool, int64_t>) {
    return std::make_unique<Graph>(/*keep_graph=*/false, std::ssize(generators) + 1);
  } else {
    auto graph = std::make_unique<Graph>();
    if constexpr (requires { graph->register_generator_state(generators.front()); })
      for (const at::Generator &generator : generators)
        graph->register_generator_state(generator);
    return graph;
  }
}

} // namespace

CudaGraph::CudaGraph(const Device &device, int64_t seededCalls) : device_(device) {
  for (int64_t number = 0; number < seededCalls; ++number)
    generators_.push_back(at::cuda::detail::createCUDAGenerator(device.torchDevice().index()));
  graph_ = makeGraph<at::cuda::CUDAGraph>(generators_);
}

void CudaGraph::capture(const std::function<void()> &queue, at::cuda::MempoolId_t pool) {
  // Other threads, such as a data loader's and NCCL's, may go on using CUDA.
  graph_->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  std::exception_ptr failure;
  try {
    // An operator that would wait for the GPU then throws instead, and leaves the capture valid. ATen has
    // this switch only for the whole process.
    c10::cuda::WarningState &state = c10::cuda::warning_state();
    const auto restore =
        c10::make_scope_exit([&, mode = state.get_sync_debug_mode()] { state.set_sync_debug_mode(mode); });
    state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
    queue();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    graph_->capture_end();
  } catch (const std::exception &error) {
    // Neither ATen's allocator nor NCCL recovers from a broken capture.
    throw CommunicationError(
        "the capture of a CUDA graph broke; train without (--no-cuda-graphs, or cuda_graphs=False): ",
        messageOf(error));
  }
  if (failure)
    std::rethrow_exception(failure);
}

const at::Generator &CudaGraph::generatorFor(uint64_t randomKey) {
  keys_.push_back(randomKey);
  return generators_.at(keys_.size() - 1);
}

void CudaGraph::replay() {
  for (size_t number = 0; number < keys_.size(); ++number)
    generators_[number].set_current_seed(device_.seedOf(keys_[number]));
  graph_->replay();
}

} // namespace fsdpc::cuda
