#include "runtime/io/Safetensors.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {
namespace {

class SafetensorsTest : public FolderTest {
protected:
  void expectRefused(const std::string &header, size_t dataBytes, const std::string &message) const {
    const auto path =
        write("bad.safetensors", asBytes<uint64_t>({header.size()}) + header + std::string(dataBytes, '\0'));
    EXPECT_THAT([&] { SafetensorsReader{path}; }, failsWith(message)) << header;
    EXPECT_THAT([&] { SafetensorsReader{path}; }, failsWith("bad.safetensors"));
  }
};

TEST_F(SafetensorsTest, ReadsWhatItWroteWithEveryTensorAligned) {
  const std::vector<float> floats = {1, 2, 3};
  SafetensorsWriter writer(
      folder / "w", {{{"flag \"é\""}, Dtype::Bool, {1}}, {{"x"}, Dtype::Float, {3}}, {{"none"}, Dtype::Long, {0, 2}}});
  writer.write("x", std::as_bytes(std::span(floats)));
  writer.write("none", {});
  writer.write("flag \"é\"", std::array{std::byte{1}});
  writer.commit();

  const SafetensorsReader reader(folder / "w");
  EXPECT_EQ(reader.entries().size(), 3);
  const SafetensorsReader::Entry &entry = reader.entries().at("x");
  EXPECT_EQ(entry.offsetBytes % 4, 0);
  std::vector<float> read(3);
  reader.file().readAt(entry.offsetBytes, std::as_writable_bytes(std::span(read)));
  EXPECT_EQ(read, floats);
}

TEST_F(SafetensorsTest, AnUnfinishedFileLeavesTheOldOneAndNothingElse) {
  const auto path = write("w", "old");
  {
    SafetensorsWriter writer(path, {{{"x"}, Dtype::Float, {3}}});
    EXPECT_THAT([&] { writer.commit(); }, failsWith("would lack 'x'"));
  }
  EXPECT_EQ(std::filesystem::file_size(path), 3);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
}

TEST_F(SafetensorsTest, NamesWhatIsWrong) {
  expectRefused(R"({"x": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}})", 10,
                "'x' ends 6 bytes after the file does");
  expectRefused(R"({"x": {"dtype": "F32", "shape": [3], "data_offsets": [0, 16]}})", 16, "not the size of F32 [3]");
  expectRefused(R"({"x": {"dtype": "F32", "shape": [4611686018427387904, 4], "data_offsets": [0, 0]}})", 0,
                "not the size of");
  expectRefused(R"({"x": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", 4, "'x' has no valid");
  expectRefused(R"({"x": {"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}})", 4, "'x' has no valid");
  expectRefused(R"({"x": {"dtype": 7}})", 0, "'x' has no valid");
  expectRefused(R"({"x": )", 0, "not valid JSON");
  expectRefused("[]", 0, "is not a safetensors file");
  EXPECT_THAT([&] { SafetensorsReader{write("short", asBytes<uint64_t>({500}) + "{}")}; }, failsWith("is cut short"));
  EXPECT_THAT([&] { SafetensorsReader{folder}; }, failsWith("not a regular file"));
}

} // namespace
} // namespace fsdpc
