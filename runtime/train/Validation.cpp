#include "runtime/train/Validation.h"

#include "runtime/support/Error.h"

namespace fsdpc {

Validation::Validation(Trainer &trainer, const Manifest &manifest, const std::filesystem::path &path,
                       int64_t maxSamples, TokenBits tokenBits)
    : trainer_(trainer), loader_(Dataset::open(path, manifest, tokenBits), manifest,
                                 {trainer.communicator().rank(), trainer.communicator().size(), 0, std::nullopt}),
      batchSizes_(manifest.rangeOf(manifest.inputs.front().sizes[0])),
      samples_(maxSamples > 0 ? std::min(maxSamples, loader_.samples()) : loader_.samples()),
      batches_((samples_ + batchSizes_.high - 1) / batchSizes_.high) {
  if (batches_ * batchSizes_.low > samples_)
    throw Error("the ", samples_, " samples to validate on in ", path.string(), " cannot be cut into batches of ",
                batchSizes_.low, " to ", batchSizes_.high, " (--validation-samples takes fewer): ", batchSizes_.reason);
  loader_.check(0, samples_);
}

int64_t Validation::startOf(int64_t batch) const {
  return std::min(batch * batchSizes_.high, samples_ - ((batches_ - batch) * batchSizes_.low));
}

Reports Validation::run() {
  const int rank = trainer_.communicator().rank();
  const int ranks = trainer_.communicator().size();
  trainer_.evaluate((batches_ - rank + ranks - 1) / ranks, [&](int64_t own) {
    const int64_t batch = (own * ranks) + rank;
    return loader_.batchAt(startOf(batch), startOf(batch + 1) - startOf(batch));
  });
  return trainer_.settle();
}

} // namespace fsdpc
