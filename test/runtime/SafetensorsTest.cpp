#include "runtime/checkpoint/Safetensors.h"
#include "runtime/checkpoint/WeightFiles.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {
namespace {

class SafetensorsTest : public FolderTest {
protected:
  void expectRefused(const std::string &header, size_t dataBytes, const std::string &message) const {
    const auto path =
        write("bad.safetensors", asBytes<uint64_t>({header.size()}) + header + std::string(dataBytes, '\0'));
    EXPECT_THAT([&] { SafetensorsReader{path}; }, failsWith(message)) << header.substr(0, 200);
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

TEST_F(SafetensorsTest, RefusesAFilePastALimit) {
  const auto repeated = [](const std::string &text, int times) {
    std::string all;
    for (int count = 0; count < times; ++count)
      all += text;
    return all;
  };
  expectRefused(R"({"x": )" + std::string(100'000, '['), 0, "deeper than the limit of 32 levels");
  expectRefused("{" + repeated(R"("x":0,)", 1'000'001), 0, "more than the limit of 1000000 tensors");
  expectRefused("{" + repeated(R"("x":[)" + repeated("0,", 999) + "0],", 10'001), 0, "limit of 10000000 values");
  expectRefused(R"({"x": {"dtype": "F32", "data_offsets": [0, 4], "shape": [)" + repeated("1,", 64) + "1]}}", 4,
                "limit of 64 dimensions");
  const auto path = write("long", asBytes<uint64_t>({100'000'001}) + "{}      ");
  std::filesystem::resize_file(path, 200'000'000);
  EXPECT_THAT([&] { SafetensorsReader{path}; }, failsWith("a header of 100000001 bytes, and the limit is 100000000"));
}

TEST_F(SafetensorsTest, AnIndexStaysInItsFolder) {
  SafetensorsWriter(folder / "outside", {}).commit();
  std::filesystem::create_directory(folder / "model");
  for (const std::string &file : {std::string("../outside"), (folder / "outside").string()}) {
    const auto index = write("model/index.json", concat(R"({"weight_map": {"x": ")", file, R"("}})"));
    EXPECT_THAT([&] { WeightFiles{index}; }, failsWith("does not put 'x' in a file of its own folder"));
  }
}

} // namespace
} // namespace fsdpc
