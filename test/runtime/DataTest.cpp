#include "runtime/checkpoint/Digest.h"
#include "runtime/data/Loader.h"
#include "runtime/device/cpu/CpuDevice.h"
#include "test/runtime/Helpers.h"

#include <fstream>
#include <numeric>
#include <random>
#include <set>

namespace fsdpc {
namespace {

using testing::ElementsAre;

/// A program that takes up to 2 samples of 3 tokens, and their shifted labels.
class DataTest : public FolderTest {
protected:
  DataTest() {
    manifest.dims = {{1, 2, ""}};
    const std::vector<Size> sizes = {Size::ofEntry(0), Size{3}};
    manifest.inputs = {{"ids", Dtype::Long, sizes, 100, std::nullopt, TokenRole::Tokens},
                       {"labels", Dtype::Long, sizes, 100, -100, TokenRole::NextTokens}};
  }

  template <typename Token> static std::string counting(int count) {
    std::vector<Token> tokens(count);
    std::iota(tokens.begin(), tokens.end(), 0);
    return asBytes(tokens);
  }

  static std::string llmcHeader(int32_t magic, int32_t version, int32_t count) {
    std::vector<int32_t> words = {magic, version, count};
    words.resize(256);
    return asBytes(words);
  }

  static std::string npyHeader(const std::string &type, const std::string &shape, const char *isFortran = "False") {
    const std::string text =
        concat("{'descr': '", type, "', 'fortran_order': ", isFortran, ", 'shape': (", shape, "), }\n");
    return concat("\x93NUMPY\x01", '\0', asBytes<uint16_t>({static_cast<uint16_t>(text.size())}), text);
  }

  Loader load(const std::string &bytes, Loader::Options options = {}) const {
    return {Dataset::open(write("data", bytes), manifest), manifest, options};
  }

  void setVocabulary(int64_t size) {
    for (InputInfo &input : manifest.inputs)
      input.indexLimit = size;
  }

  template <typename Token> static std::vector<Token> randomTokens(int64_t vocabulary) {
    std::mt19937 generator(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
    std::vector<Token> tokens(3002);
    std::ranges::generate(tokens, [&] { return static_cast<Token>(generator() % vocabulary); });
    return tokens;
  }

  static std::vector<int64_t> valuesOf(const BatchTensor &tensor) {
    const auto *first = static_cast<const int64_t *>(tensor.data);
    return {first, first + elementsIn(tensor.shape)};
  }

  Manifest manifest;
};

TEST_F(DataTest, ReadsEveryKindOfTokenFileAlike) {
  for (const std::string &bytes :
       {counting<uint16_t>(12), llmcHeader(20240520, 1, 12) + counting<uint16_t>(12),
        llmcHeader(20240801, 7, 12) + counting<uint32_t>(12), npyHeader("<u2", "12,") + counting<uint16_t>(12),
        npyHeader("|u1", "12,") + counting<uint8_t>(12), npyHeader("<i4", "3, 4") + counting<int32_t>(12),
        npyHeader("<i8", "12,") + counting<int64_t>(12)}) {
    Loader loader = load(bytes);
    // The fourth sample would lack its last label.
    EXPECT_EQ(loader.samples(), 3);
    const Batch batch = loader.batchesAt(2).at(0);
    EXPECT_THAT(valuesOf(batch[0]), ElementsAre(6, 7, 8, 0, 1, 2));
    EXPECT_THAT(valuesOf(batch[1]), ElementsAre(7, 8, 9, 1, 2, 3));
  }
}

TEST_F(DataTest, AcceptsTheOnlyWidthThatFits) {
  const auto expectRead = [&](const auto &tokens) {
    Loader loader = load(asBytes(tokens));
    EXPECT_EQ(loader.samples(), 1000);
    EXPECT_THAT(valuesOf(loader.batchAt(5, 1)[0]), ElementsAre(tokens[15], tokens[16], tokens[17]));
  };
  for (const int64_t vocabulary : {2, 4, 256, 32'000, 50'257, 65'024, 65'536, 128'256}) {
    SCOPED_TRACE(vocabulary);
    setVocabulary(vocabulary);
    if (vocabulary < 65'536)
      expectRead(randomTokens<uint16_t>(vocabulary));
    expectRead(randomTokens<uint32_t>(vocabulary));
    expectRead(randomTokens<uint32_t>(std::min<int64_t>(vocabulary, 100)));
    expectRead(randomTokens<int64_t>(vocabulary));
  }
  // These begin as a safetensors file does.
  EXPECT_EQ(load(asBytes(std::vector<int64_t>(200, 0x100 + '{'))).samples(), 66);
}

TEST_F(DataTest, AsksForTheWidthOfAnythingElse) {
  std::vector<int32_t> padded = randomTokens<int32_t>(1000);
  padded[2000] = -100;
  const auto asText = [](auto characters) {
    for (auto &character : characters)
      character += 'a';
    return asBytes(characters);
  };
  for (const int64_t vocabulary : {50'257, 128'256}) {
    setVocabulary(vocabulary);
    for (const std::string &bytes :
         {asBytes(padded), asBytes(randomTokens<uint32_t>(2 * vocabulary)), asBytes(randomTokens<uint16_t>(65'536)),
          asBytes(randomTokens<float>(100)), asBytes(randomTokens<float>(512)), asBytes(randomTokens<float>(50'000)),
          asBytes(randomTokens<double>(50'000)), asBytes(randomTokens<c10::Half>(2000)),
          asBytes(randomTokens<c10::BFloat16>(200)), std::string(800, '\0'), asText(randomTokens<uint16_t>(26)),
          asText(randomTokens<uint32_t>(26)), asBytes(randomTokens<uint8_t>(65)).substr(0, 3000)})
      EXPECT_THAT([&] { load(bytes); }, failsWith("--token-bits"));
  }
  EXPECT_THAT([&] { load(asBytes(padded)); }, failsWith("position 2000 is -100"));
  // Any two bytes are a token of this vocabulary, so only the flag can tell these from a compressed file.
  const std::filesystem::path narrow = write("narrow", asBytes(randomTokens<uint16_t>(50'257)));
  EXPECT_THAT([&] { Dataset::open(narrow, manifest); }, failsWith("--token-bits"));
  EXPECT_EQ(Dataset::open(narrow, manifest, {16})->samples(), 1000);
  EXPECT_THAT([&] { Dataset::open(narrow, manifest, {64}); }, failsWith("not a whole file of 64-bit tokens"));
  EXPECT_THAT([&] { Dataset::open(write("xz", "\xFD\x37zXZ..."), manifest, {16}); }, failsWith("compressed with xz"));
  const std::string archive = std::string(257, '\0') + "ustar" + std::string(250, '\0');
  EXPECT_THAT([&] { Dataset::open(write("tar", archive), manifest, {16}); }, failsWith("a tar archive"));
}

TEST_F(DataTest, ADigestSeesAnyByteHoweverManyReadersShareIt) {
  constexpr int64_t kBytes = (300 << 20) + 5;
  const std::filesystem::path path = write("data", "");
  std::filesystem::resize_file(path, kBytes);
  const auto digest = [&](int readers) {
    const File file = File::openForReading(path);
    uint64_t sum = 0;
    for (int reader = 0; reader < readers; ++reader)
      sum += digestTermOf({{&file, 7, kBytes - 7, "rest"}, {&file, 0, 7, "start"}}, {reader, readers});
    return sum;
  };
  uint64_t before = digest(1);
  for (const int64_t offset : {int64_t{0}, int64_t{177'777'777}, kBytes - 1}) {
    std::fstream(path).seekp(offset) << 'x';
    EXPECT_NE(std::exchange(before, digest(3)), digest(2)) << offset;
  }
  EXPECT_EQ(before, digest(1));
}

TEST_F(DataTest, AFileThatShrinksIsAnError) {
  Loader loader = load(counting<uint16_t>(90));
  std::filesystem::resize_file(folder / "data", 10);
  EXPECT_THAT([&] { loader.batchesAt(20); }, failsWith("it ends too early"));
}

TEST_F(DataTest, DealsBatchesToTheRanksInTurn) {
  const auto firstTokens = [&](int rank, int ranks) {
    Loader loader = load(counting<uint16_t>(100), {.rank = rank, .ranks = ranks, .globalBatch = 5, .shuffleSeed = {}});
    std::vector<std::pair<int64_t, int64_t>> sizesAndStarts;
    for (const Batch &batch : loader.batchesAt(10))
      sizesAndStarts.emplace_back(batch[0].shape[0], valuesOf(batch[0])[0]);
    return sizesAndStarts;
  };
  EXPECT_THAT(firstTokens(0, 2), ElementsAre(std::pair(2, 30), std::pair(1, 42)));
  EXPECT_THAT(firstTokens(1, 2), ElementsAre(std::pair(2, 36)));
  EXPECT_THAT(firstTokens(3, 4), testing::IsEmpty());
}

TEST_F(DataTest, ShufflingPermutesEachPassAnew) {
  for (const int64_t count : {1, 2, 3, 16, 17, 1000}) {
    std::set<int64_t> seen;
    int64_t unmoved = 0;
    for (int64_t position = 0; position < count; ++position) {
      seen.insert(shuffledIndex(position, count, 7));
      unmoved += shuffledIndex(position, count, 7) == shuffledIndex(position, count, 8) ? 1 : 0;
    }
    EXPECT_EQ(seen.size(), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
    EXPECT_LT(unmoved, 8);
  }
}

TEST_F(DataTest, NamesWhatIsWrongWithAFile) {
  const auto expectRefused = [&](const std::string &bytes, const std::string &message) {
    EXPECT_THAT([&] { load(bytes).check(0, 1000); }, failsWith(message));
  };
  expectRefused("", "it has 0 tokens, and one sample needs 4");
  expectRefused(counting<uint16_t>(9) + "x", "an odd number of bytes");
  expectRefused(counting<uint16_t>(120), "the token at position 100 is 100, outside the model's vocabulary of 100");
  expectRefused(llmcHeader(20240520, 1, 50) + counting<uint16_t>(12), "announces 50 tokens, but it holds 12");
  expectRefused(llmcHeader(20240520, 3, 0), "of version 3");
  expectRefused(llmcHeader(20240520, 1, 0).substr(0, 40), "cut short");
  expectRefused(counting<int32_t>(90) + "xy", "not a whole file of 32-bit tokens");
  expectRefused(npyHeader("<f4", "4,") + counting<float>(4), "of the type '<f4'");
  expectRefused(npyHeader("|O", "4,"), "of the type '|O'");
  expectRefused(npyHeader(">u2", "4,") + counting<uint16_t>(4), "little-endian");
  expectRefused(npyHeader("<u2", "2, 2", "True") + counting<uint16_t>(4), "Fortran order");
  expectRefused(npyHeader("<u2", "2, 2, 2") + counting<uint16_t>(8), "1 or 2 dimensions");
  expectRefused(npyHeader("<u2", "9,") + counting<uint16_t>(8), "announces 9 tokens, but it holds 8");
  expectRefused(npyHeader("<i2", "4,") + asBytes<int16_t>({1, -2, 3, 4}), "position 1 is -2");
  expectRefused("PK\x03\x04....", "a .npz");
  expectRefused(std::string(150, 'a') + "\r\n" + std::string(150, 'b'), "is text");
  expectRefused("\xFF\xFE" + asBytes(std::vector<uint16_t>(200, 'a')), "is text");
  expectRefused("\x93NUMPY\x01\x01", ".npy");
}

TEST_F(DataTest, BindingNamesTheKey) {
  CpuDevice device;
  std::vector<int64_t> values = {0, 1, 2, 3, 4, -100};
  const BatchTensor ids = {"ids", "int64", {1, 3}, values.data()};
  const auto expectRefused = [&](const Batch &batch, const std::string &message) {
    EXPECT_THAT([&] { bindBatch(manifest, batch, device); }, failsWith(message));
  };
  EXPECT_THAT(bindBatch(manifest, {ids, {"labels", "int64", {1, 3}, &values[3]}}, device).dims, ElementsAre(1));
  expectRefused({ids}, "lacks the key 'labels'");
  expectRefused({ids, {"mask", "int64", {1, 3}, values.data()}}, "has the key 'mask'");
  expectRefused({ids, {"labels", "int32", {1, 3}, values.data()}}, "'labels' is int32");
  expectRefused({ids, {"labels", "int64", {3}, values.data()}}, "takes 2 dimensions");
  expectRefused({ids, {"labels", "int64", {1, 4}, values.data()}}, "dimension 1 must be 3");
  expectRefused({ids, {"labels", "int64", {2, 3}, values.data()}}, "must be 1, as in 'ids'");
  expectRefused({{"ids", "int64", {3, 3}, values.data()}}, "must be from 1 to 2");
  expectRefused({{"ids", "int64", {2, 3}, values.data()}}, "'ids' holds -100 at [1, 2]");
}

} // namespace
} // namespace fsdpc
