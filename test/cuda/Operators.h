#pragma once

// ATen's CUDA kernels are replaced by its CPU kernels, which run on the GPU's thread.

namespace torch {
class Library;
}

namespace fsdpc::standin {

/// Adds the operators whose CPU kernels are missing or will not do.
void addCudaOnlyOperators(torch::Library &library);
/// Whether any tensor lives in the private pool of a graph.
bool holdsGraphMemory();

} // namespace fsdpc::standin
