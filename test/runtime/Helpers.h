#pragma once

#include "runtime/support/Error.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace fsdpc {

/// Matches a call that throws `ErrorT` with this in its message.
template <typename ErrorT = Error> auto failsWith(const std::string &part) {
  return testing::ThrowsMessage<ErrorT>(testing::HasSubstr(part));
}

/// A test with an empty folder of its own.
class FolderTest : public testing::Test {
protected:
  void SetUp() override { std::filesystem::create_directories(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::filesystem::path write(const std::string &name, std::string_view bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  const std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / concat("fsdpc-test-", ::getpid());
};

template <typename Number> std::string asBytes(const std::vector<Number> &numbers) {
  return {reinterpret_cast<const char *>(numbers.data()), numbers.size() * sizeof(Number)};
}

} // namespace fsdpc
