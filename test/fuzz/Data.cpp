// Reads each input as training data: tokens of any format, or safetensors.

#include "runtime/data/Dataset.h"
#include "runtime/support/Error.h"
#include "test/fuzz/Scratch.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  using namespace fsdpc;
  const int64_t vocabulary = size % 3 == 0 ? 100'000 : 1000;
  Manifest manifest;
  manifest.dims = {{1, 2, ""}};
  const std::vector<Size> sizes = {Size::ofEntry(0), Size{3}};
  manifest.inputs = {{"ids", Dtype::Long, sizes, vocabulary, std::nullopt, TokenRole::Tokens},
                     {"labels", Dtype::Long, sizes, vocabulary, -100, TokenRole::NextTokens}};
  try {
    const std::unique_ptr<Dataset> dataset = Dataset::open(writeScratch("data", textOf(data, size)), manifest);
    std::array<int64_t, 3> tokens = {};
    for (const int64_t sample : {int64_t{0}, dataset->samples() - 1}) {
      for (const size_t input : {1, 0})
        dataset->read(input, sample, std::as_writable_bytes(std::span(tokens)));
      if (std::ranges::min(tokens) < 0 || std::ranges::max(tokens) >= vocabulary)
        std::abort();
    }
  } catch (const Error &error) {
    // The layout promised more than the file has.
    if (std::string_view(error.what()).ends_with("it ends too early"))
      std::abort();
  }
  return 0;
}
