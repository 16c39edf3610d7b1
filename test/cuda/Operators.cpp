#include "test/cuda/Operators.h"

#include "test/cuda/Devices.h"
#include "test/cuda/Random.h"
#include "test/cuda/Rules.h"
#include "test/cuda/Streams.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

namespace fsdpc::standin {
namespace {

using at::Tensor;
using Stack = std::vector<c10::IValue>;

/// Replaces the tensors of a value, which may be a list.
c10::IValue mapTensors(const c10::IValue &value, const std::function<Tensor(const Tensor &)> &replace) {
  if (value.isTensor())
    return value.toTensor().defined() ? replace(value.toTensor()) : value.toTensor();
  if (!value.isList())
    return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue &item : value.toListRef())
    list.push_back(mapTensors(item, replace));
  return list;
}

std::vector<Tensor> tensorsOf(const c10::IValue &value) {
  std::vector<Tensor> tensors;
  mapTensors(value, [&](const Tensor &tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool isWritten(const c10::Argument &argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// The same memory as a CPU tensor. Like a kernel's argument, it does not keep the memory from being freed.
Tensor aliasOf(const Tensor &tensor) {
  Tensor alias = at::for_blob(const_cast<void *>(tensor.const_data_ptr()), tensor.sizes())
                     .strides(tensor.strides())
                     .options(at::TensorOptions(tensor.scalar_type()))
                     .make_tensor();
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

/// Declares each dense run of elements, so that interleaved tensors do not seem to overlap.
void touchTensor(const Tensor &tensor, bool writes) {
  if (tensor.numel() == 0)
    return;
  std::vector<std::pair<int64_t, int64_t>> stridesAndSizes;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0)
      stridesAndSizes.emplace_back(tensor.stride(dim) * tensor.itemsize(), tensor.size(dim));
  std::ranges::sort(stridesAndSizes);
  auto runBytes = static_cast<int64_t>(tensor.itemsize());
  std::vector<int64_t> offsets = {0};
  for (const auto &[stride, size] : stridesAndSizes) {
    if (offsets.size() == 1 && stride <= runBytes) {
      runBytes += (size - 1) * stride;
      continue;
    }
    for (size_t inner = offsets.size(), index = inner; index < inner * size; ++index)
      offsets.push_back(offsets[index - inner] + stride);
  }
  for (const int64_t offset : offsets)
    touch(static_cast<const std::byte *>(tensor.const_data_ptr()) + offset, runBytes, writes);
}

/// CUDA's layer norm takes one dtype, and keeps its statistics in float32.
void callLayerNorm(const c10::OperatorHandle &op, Stack &stack) {
  const c10::ScalarType dtype = stack[0].toTensor().scalar_type();
  const c10::ScalarType wide = c10::promoteTypes(dtype, at::kFloat);
  const bool isBackward = op.schema().name().ends_with("backward");
  for (size_t index = 0; index < stack.size(); ++index)
    stack[index] = mapTensors(stack[index], [&](const Tensor &tensor) {
      const c10::ScalarType wanted = isBackward && (index == 3 || index == 4) ? wide : dtype;
      TORCH_CHECK(tensor.scalar_type() == wanted, "expected scalar type ", wanted, " but found ", tensor.scalar_type());
      return tensor.to(wide);
    });
  op.callBoxed(stack);
  for (size_t index = 0; index < (isBackward ? stack.size() : 1); ++index)
    stack[index] = mapTensors(stack[index], [&](const Tensor &tensor) { return tensor.to(dtype); });
}

void callOnCpu(const c10::OperatorHandle &op, Stack &stack, SeedAndOffset random) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  if (const std::optional<int> generator = op.schema().argumentIndexWithName("generator"))
    stack[*generator] = cpuGeneratorAt(random);
  op.schema().name().starts_with("aten::native_layer_norm") ? callLayerNorm(op, stack) : op.callBoxed(stack);
}

/// One call of an operator, with aliases in place of its CUDA tensors.
class Call {
public:
  Call(const c10::OperatorHandle &op, const Stack &arguments) : op_(op) {
    for (size_t index = 0; index < arguments.size(); ++index)
      stack_.push_back(arguments[index].isDevice() ? c10::Device(c10::kCPU) : convert(arguments[index], index));
    if (const std::optional<int> generator = op.schema().argumentIndexWithName("generator"))
      random_ = drawFrom(arguments[*generator].toOptional<at::Generator>());
  }

  Stack run() const {
    for (const auto &[tensor, writes] : accesses_)
      touchTensor(tensor, writes);
    Stack stack;
    // An out overload may change its tensor's strides, which the next replay must not see.
    for (const c10::IValue &argument : stack_)
      stack.push_back(mapTensors(argument, [](const Tensor &tensor) {
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.alias();
      }));
    callOnCpu(op_, stack, unpack(random_));
    return stack;
  }

private:
  c10::IValue convert(const c10::IValue &argument, size_t index) {
    const bool writes = isWritten(op_.schema().arguments()[index]);
    return mapTensors(argument, [&](const Tensor &tensor) {
      if (tensor.is_cuda())
        return accesses_.emplace_back(aliasOf(tensor), writes).first;
      TORCH_CHECK(tensor.dim() == 0 && !writes, "Expected all tensors to be on the same device, in ", op_.schema());
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    });
  }

  c10::OperatorHandle op_;
  Stack stack_;
  std::vector<std::pair<Tensor, bool>> accesses_;
  at::PhiloxCudaState random_;
};

/// Runs the operator on made-up data, for its results' shapes and its checks of the arguments.
/// Resizes the tensors that it writes, as the real call would.
Stack predictResults(const c10::OperatorHandle &op, const Stack &arguments, int filling) {
  Stack given;
  for (const c10::IValue &argument : arguments)
    given.push_back(argument.isDevice() ? c10::Device(c10::kCPU) : mapTensors(argument, [&](const Tensor &tensor) {
      if (!tensor.is_cuda())
        return tensor;
      const Tensor made(at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
      made.as_strided({static_cast<int64_t>(made.storage().nbytes() / made.itemsize())}, {1}).fill_(filling);
      return made;
    }));
  Stack results = given;
  callOnCpu(op, results, {});
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!isWritten(op.schema().arguments()[index]))
      continue;
    const std::vector<Tensor> made = tensorsOf(given[index]);
    for (size_t item = 0; const Tensor &real : tensorsOf(arguments[index]))
      if (const Tensor &model = made[item++]; model.sizes() != real.sizes())
        real.resize_(model.sizes());
  }
  return results;
}

bool dependsOnData(const c10::OperatorHandle &op, const Stack &arguments) {
  const auto isMask = [](const Tensor &index) { return index.scalar_type() == at::kBool; };
  if (const std::optional<int> indices = op.schema().argumentIndexWithName("indices");
      indices && arguments[*indices].isList())
    return std::ranges::any_of(tensorsOf(arguments[*indices]), isMask);
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

/// Waits for the GPU, as operators do whose results' shapes depend on the data.
Stack computeResults(const c10::OperatorHandle &op, const Stack &arguments, cudaStream_t stream) {
  c10::cuda::stream_synchronize(stream);
  Stack copies;
  for (const c10::IValue &argument : arguments)
    copies.push_back(mapTensors(argument, [](const Tensor &tensor) { return tensor.cpu(); }));
  callOnCpu(op, copies, {});
  return copies;
}

c10::Device deviceOf(const Stack &arguments) {
  for (const c10::IValue &argument : arguments)
    for (const Tensor &tensor : tensorsOf(argument))
      if (tensor.is_cuda())
        return tensor.device();
  return {c10::kCUDA, c10::cuda::current_device()};
}

void queueOperator(const c10::OperatorHandle &op, Stack *stack) {
  const c10::FunctionSchema &schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::cuda::CUDAGuard current(deviceOf(arguments));
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  useContext();
  if (isPlanted("wait:" + schema.name()))
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));

  Stack results;
  if (dependsOnData(op, arguments)) {
    results = computeResults(op, arguments, stream);
  } else {
    // Zero is a good index, and one a good divisor.
    try {
      results = predictResults(op, arguments, 0);
    } catch (const c10::Error &) {
      results = predictResults(op, arguments, 1);
    }
  }
  Stack targets(results.size());
  for (size_t index = 0; index < results.size(); ++index) {
    const c10::AliasInfo *alias = schema.returns()[index].alias_info();
    const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument &argument) {
      return alias != nullptr && argument.alias_info() != nullptr && *argument.alias_info() == *alias;
    });
    if (same != schema.arguments().end()) {
      stack->push_back(arguments[same - schema.arguments().begin()]);
      continue;
    }
    stack->push_back(mapTensors(results[index], [&](const Tensor &model) {
      return at::empty_strided(model.sizes(), model.strides(), model.options().device(current.current_device()));
    }));
    targets[index] = mapTensors(stack->back(), aliasOf);
  }
  const auto run = [call = Call(op, arguments), targets] {
    const Stack computed = call.run();
    for (size_t index = 0; index < targets.size(); ++index) {
      const std::vector<Tensor> values = tensorsOf(computed[index]);
      for (size_t item = 0; const Tensor &target : tensorsOf(targets[index])) {
        touchTensor(target, /*writes=*/true);
        target.copy_(values[item++]);
      }
    }
    return true;
  };
  C10_CUDA_CHECK(launch(stream, {schema.name(), run}));
}

/// Between the host and the GPU, ATen's own code runs, with its pinned allocator.
void queueCopy(const c10::OperatorHandle &op, Stack *stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, 3);
  Tensor target = arguments[0].toTensor();
  if (target.is_cuda() && arguments[1].toTensor().is_cuda()) {
    queueOperator(op, stack);
    return;
  }
  at::native::copy_(target, arguments[1].toTensor(), arguments[2].toBool());
  torch::jit::drop(*stack, 2);
}

/// Whether the operator's real CUDA implementation launches no kernel, and so can stay.
bool needsNoKernel(const c10::FunctionSchema &schema) {
  static const std::set<std::string> kNames = {
      "aten::empty",     "aten::empty_strided",        "aten::resize_",
      "aten::set_",      "aten::_local_scalar_dense",  "aten::record_stream",
      "aten::is_set_to", "aten::_efficientzerotensor", "aten::_fused_sdp_choice"};
  const auto isView = [](const c10::Argument &result) { return result.alias_info() != nullptr && !isWritten(result); };
  return kNames.contains(schema.name()) || std::ranges::any_of(schema.returns(), isView);
}

bool wantsCpuKernel(const c10::OperatorHandle &op) {
  // On a GPU, a convolution would choose cuDNN.
  if (op.operator_name() == c10::OperatorName("aten::convolution", "") ||
      op.operator_name() == c10::OperatorName("aten::convolution_backward", ""))
    return true;
  return op.schema().name().starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && !needsNoKernel(op.schema());
}

class Silence final : public c10::WarningHandler {
  void process(const c10::Warning & /*warning*/) override {}
};

__attribute__((constructor)) void replaceCudaKernels() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  static auto *const kLibrary = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, 0);
  for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames())
    if (const auto op = c10::Dispatcher::singleton().findSchema(name); op && wantsCpuKernel(*op))
      kLibrary->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<queueOperator>());
  kLibrary->impl("copy_", torch::CppFunction::makeFromBoxedFunction<queueCopy>());
  addCudaOnlyOperators(*kLibrary);
}

} // namespace

bool holdsGraphMemory() {
  return std::ranges::any_of(c10::cuda::CUDACachingAllocator::snapshot().segments, [](const auto &segment) {
    return segment.owner_private_pool_id != c10::MempoolId_t(0, 0) && segment.allocated_size > 0;
  });
}

} // namespace fsdpc::standin
