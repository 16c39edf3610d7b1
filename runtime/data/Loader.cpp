#include "runtime/data/Loader.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <bit>
#include <utility>

namespace fsdpc {

int64_t shuffledIndex(int64_t position, int64_t count, uint64_t key) {
  // A Feistel network permutes the numbers of twice `half` bits. Applying it until the result is
  // below `count` permutes those alone.
  constexpr uint64_t kRounds = 6;
  const auto half = static_cast<unsigned>((std::bit_width(static_cast<uint64_t>(count)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto index = static_cast<uint64_t>(position);
  do {
    for (uint64_t round = 0; round < kRounds; ++round)
      index = ((index & mask) << half) | ((index >> half) ^ (mix({key, round, index & mask}) & mask));
  } while (std::cmp_greater_equal(index, count));
  return static_cast<int64_t>(index);
}

Loader::Loader(std::unique_ptr<Dataset> dataset, const Manifest &manifest, Options options)
    : dataset_(std::move(dataset)), inputs_(manifest.inputs), options_(options),
      batchSize_(manifest.rangeOf(inputs_.front().sizes[0]).high), storage_(inputs_.size()) {
  if (batchSize_ == 0)
    throw Error("the program takes batches of no samples");
  if (options_.globalBatch == 0)
    options_.globalBatch = batchSize_ * options_.ranks;
  const DimInfo range = manifest.rangeOf(inputs_.front().sizes[0]);
  if (const int64_t rest = options_.globalBatch % batchSize_; rest != 0 && rest < range.low)
    throw Error("a global batch of ", options_.globalBatch, " leaves a batch of ", rest,
                ", but the program takes from ", range.low, " to ", range.high, " samples",
                range.reason.empty() ? "" : ": " + range.reason);
}

int64_t Loader::tokensPerSample() const {
  for (size_t input = 0; input < inputs_.size(); ++input)
    if (inputs_[input].indexLimit && inputs_[input].sizes.size() == 2)
      return dataset_->sampleShape(input)[0];
  return 1;
}

int64_t Loader::sampleAt(int64_t position) const {
  const int64_t inPass = position % samples();
  if (!options_.shuffleSeed)
    return inPass;
  return shuffledIndex(inPass, samples(), mix({*options_.shuffleSeed, static_cast<uint64_t>(position / samples())}));
}

int64_t Loader::sampleBytes(size_t input) const {
  return bytesOf(inputs_[input].dtype, elementsIn(dataset_->sampleShape(input)));
}

std::vector<Batch> Loader::read(const std::vector<std::pair<int64_t, int64_t>> &runs) {
  std::vector<Batch> batches(runs.size());
  for (size_t input = 0; input < inputs_.size(); ++input) {
    const int64_t bytes = sampleBytes(input);
    storage_[input].resize(runs.size() * batchSize_ * bytes);
    std::byte *next = storage_[input].data();
    for (size_t number = 0; number < runs.size(); ++number) {
      const auto [position, count] = runs[number];
      Shape shape = dataset_->sampleShape(input);
      shape.insert(shape.begin(), count);
      batches[number].push_back({inputs_[input].key, std::string(nameOf(inputs_[input].dtype)), shape, next});
      for (int64_t sample = 0; sample < count; ++sample, next += bytes)
        dataset_->read(input, sampleAt(position + sample), {next, static_cast<size_t>(bytes)});
    }
  }
  return batches;
}

std::vector<Batch> Loader::batchesAt(int64_t position) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (int64_t first = batchSize_ * options_.rank; first < globalBatch(); first += batchSize_ * options_.ranks)
    runs.emplace_back(position + first, std::min(batchSize_, globalBatch() - first));
  return read(runs);
}

Batch Loader::batchAt(int64_t position, int64_t count) { return read({{position, count}}).front(); }

void Loader::check(int64_t first, int64_t end) const {
  // A run of a whole pass or more may meet any sample.
  const bool readsAll = end - first >= samples();
  for (size_t input = 0; input < inputs_.size(); ++input) {
    if (!inputs_[input].indexLimit)
      continue;
    std::vector<std::byte> scratch(sampleBytes(input));
    for (int64_t index = options_.rank; index < std::min(end - first, samples()); index += options_.ranks)
      dataset_->read(input, readsAll ? index : sampleAt(first + index), scratch);
  }
}

} // namespace fsdpc
