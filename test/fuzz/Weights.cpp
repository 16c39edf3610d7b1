// Reads each input as a safetensors file, as the header of one, and as an index.

#include "runtime/checkpoint/WeightNames.h"
#include "runtime/support/Error.h"
#include "test/fuzz/Scratch.h"

namespace fsdpc {
namespace {

void read(const std::filesystem::path &path) {
  std::optional<WeightFiles> files;
  try {
    files.emplace(path);
  } catch (const Error &) {
    return;
  }
  // What has been accepted must be readable.
  for (const auto &[key, tensor] : files->tensors()) {
    const int64_t elements = elementsIn(tensor.entry.shape);
    std::vector<std::byte> bytes(tensor.entry.dtype ? bytesOf(*tensor.entry.dtype, elements) : 0);
    tensor.file->readAt(tensor.entry.offsetBytes, bytes);
  }
  const std::vector<std::string> names = {"model.h.0.weight", "head.LayerNorm.bias"};
  std::ignore = WeightNames(*files, names, "", false).find(names[0]);
}

} // namespace
} // namespace fsdpc

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  using namespace fsdpc;
  const std::string text(textOf(data, size));
  const uint64_t length = size;
  read(writeScratch("raw", text));
  read(writeScratch("framed", std::string(reinterpret_cast<const char *>(&length), sizeof(length)) + text +
                                  std::string(256, '\0')));
  read(writeScratch("index.json", text));
  return 0;
}
