// LibTorch's C++ interface changes with each release, and PyTorch may be replaced after an executable was linked.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

#include <cstdio>
#include <cstdlib>
#include <tuple>

namespace fsdpc {
namespace {

/// Runs before the runtime's other initialisers, which would call into the wrong release.
[[gnu::constructor(101)]] void refuseAnotherRelease() {
  const uint64_t loaded = aoti_torch_abi_version();
  if (loaded == TORCH_ABI_VERSION)
    return;
  const auto part = [&](int shift) { return static_cast<unsigned>(loaded >> shift) & 0xFFU; };
  std::ignore = std::fprintf(stderr,
                             "error: this program was compiled for torch " TORCH_VERSION
                             ", but it found torch %u.%u.%u. Run fsdp-compile again\n",
                             part(56), part(48), part(40));
  std::_Exit(1);
}

} // namespace
} // namespace fsdpc
