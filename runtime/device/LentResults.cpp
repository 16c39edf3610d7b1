#include "runtime/device/LentResults.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/library.h>

namespace fsdpc {
namespace {

/// PyTorch keeps this key for an outside library that intercepts allocations, and registers nothing for it. Only a
/// thread that is inside `computeInto` has it switched on.
constexpr c10::DispatchKey kLendingKey = c10::DispatchKey::DeferredInit;

/// The results that no allocation has taken yet.
thread_local std::vector<at::Tensor> *available = nullptr;

/// The sizes other than 1, from the innermost dimension outwards. Empty unless the elements fill their memory.
std::optional<c10::DimVector> sizesInMemory(at::IntArrayRef sizes, at::IntArrayRef strides) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] != 1)
      dims.emplace_back(strides[dim], sizes[dim]);
  std::ranges::sort(dims);
  c10::DimVector ordered;
  for (int64_t elements = 1; const auto &[stride, size] : dims) {
    if (stride != std::exchange(elements, elements * size))
      return std::nullopt;
    ordered.push_back(size);
  }
  return ordered;
}

/// Returns an undefined tensor if no result suits.
at::Tensor lend(at::IntArrayRef sizes, at::IntArrayRef strides, const at::TensorOptions &options) {
  // Kernels expect of an allocation that their widest accesses are aligned in it.
  constexpr uintptr_t kAllocationAlignment = 16;
  const std::optional<c10::DimVector> wanted = sizesInMemory(sizes, strides);
  if (available == nullptr || !wanted || options.layout() != at::kStrided || options.pinned_memory())
    return {};
  const auto found = std::ranges::find_if(*available, [&](const at::Tensor &result) {
    const c10::Device device = options.device();
    return result.dtype() == options.dtype() &&
           (device.has_index() ? device == result.device() : device.type() == result.device().type()) &&
           reinterpret_cast<uintptr_t>(result.const_data_ptr()) % kAllocationAlignment == 0 &&
           sizesInMemory(result.sizes(), result.strides()) == wanted;
  });
  if (found == available->end())
    return {};
  // A view would not do, since operators take a new tensor to start at its storage's first byte.
  at::Tensor lent = at::for_blob(found->data_ptr(), sizes)
                        .strides(strides)
                        .options(found->options())
                        .target_device(found->device())
                        .make_tensor();
  available->erase(found);
  return lent;
}

at::Tensor lendingEmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                               std::optional<at::Layout> layout, std::optional<at::Device> device,
                               std::optional<bool> pinned) {
  const c10::impl::ExcludeDispatchKeyGuard below(kLendingKey);
  const auto options = at::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pinned);
  const at::Tensor lent = sizes.size() == strides.size() ? lend(sizes, strides, options) : at::Tensor();
  return lent.defined() ? lent : at::empty_strided(sizes, strides, dtype, layout, device, pinned);
}

at::Tensor lendingEmpty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                        std::optional<at::Device> device, std::optional<bool> pinned,
                        std::optional<at::MemoryFormat> format) {
  const c10::impl::ExcludeDispatchKeyGuard below(kLendingKey);
  const auto options = at::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pinned);
  const bool isRowMajor = format.value_or(at::MemoryFormat::Contiguous) == at::MemoryFormat::Contiguous;
  const at::Tensor lent = isRowMajor ? lend(sizes, c10::contiguous_strides(sizes), options) : at::Tensor();
  return lent.defined() ? lent : at::empty(sizes, dtype, layout, device, pinned, format);
}

/// Returns false if another library has the key. The registrations last as long as the process.
bool registerLending() {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kLendingKey))
    return false;
  static auto *others = new torch::Library(torch::Library::IMPL, "_", kLendingKey, __FILE__, __LINE__);
  static auto *allocations = new torch::Library(torch::Library::IMPL, "aten", kLendingKey, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFallthrough());
  allocations->impl("empty.memory_format", lendingEmpty);
  allocations->impl("empty_strided", lendingEmptyStrided);
  return true;
}

std::vector<at::Tensor> callLending(std::span<const at::Tensor> results,
                                    const std::function<std::vector<at::Tensor>()> &call) {
  static const bool kCanLend = registerLending();
  if (!kCanLend)
    return call();
  std::vector<at::Tensor> untaken(results.begin(), results.end());
  const auto restore = c10::make_scope_exit([outer = std::exchange(available, &untaken)] { available = outer; });
  const c10::impl::IncludeDispatchKeyGuard lending(kLendingKey);
  return call();
}

bool isSameMemory(const at::Tensor &a, const at::Tensor &b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim)
    if (a.size(dim) != 1 && a.stride(dim) != b.stride(dim))
      return false;
  return a.const_data_ptr() == b.const_data_ptr() && a.dtype() == b.dtype();
}

} // namespace

void computeInto(std::span<const at::Tensor> results, const std::function<std::vector<at::Tensor>()> &call) {
  std::vector<at::Tensor> computed = callLending(results, call);
  TORCH_INTERNAL_ASSERT(computed.size() == results.size());
  // A value may lie in another result's memory, or in its own in another order. It moves out before any copy.
  for (size_t number = 0; number < results.size(); ++number) {
    at::Tensor &value = computed[number];
    TORCH_CHECK(value.sizes() == results[number].sizes(), "it yields the shape ", value.sizes(), " where ",
                results[number].sizes(), " was planned");
    const auto holdsValue = [&](const at::Tensor &result) { return result.const_data_ptr() == value.storage().data(); };
    if (isSameMemory(value, results[number]))
      value.reset();
    else if (std::ranges::any_of(results, holdsValue))
      value = value.clone();
  }
  for (size_t number = 0; number < results.size(); ++number)
    if (computed[number].defined())
      results[number].copy_(computed[number]);
}

} // namespace fsdpc
