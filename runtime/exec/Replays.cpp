#include "runtime/exec/Replays.h"

#include "runtime/comm/Agreement.h"
#include "runtime/support/Error.h"

#include <iostream>

namespace fsdpc {

Replays::Replays(Device &device, Communicator &communicator, Counters &counters, bool isWanted)
    : device_(device), communicator_(communicator), counters_(counters),
      isPossible_(isWanted && device.canRecord() && communicator.isRecordable()) {}

void Replays::beginStep(uint64_t pattern, const std::string &program) {
  program_ = program;
  hasQueued_ = false;
  if (isPossible_ && pattern != 0 && pattern == pattern_ && !unrecordablePrograms_.contains(program)) {
    repeats_ = std::min(repeats_ + 1, kRepeatsBeforeRecording);
  } else if (pattern == 0 && !entries_.empty()) {
    // An odd step, such as the last of an epoch, leaves the recordings for the next.
    repeats_ = kRepeatsBeforeRecording - 1;
  } else {
    forget();
    pattern_ = pattern;
  }
}

void Replays::forget() {
  if (!entries_.empty())
    device_.computeStream().drain();
  entries_.clear();
  variants_.clear();
  repeats_ = 0;
}

void Replays::run(const std::string &name, uint64_t variant, const std::function<void()> &queue, int64_t seededCalls) {
  const bool isKnown = variants_.contains(variant);
  if (variants_.size() < kMaxVariants)
    variants_.insert(variant);
  const std::string key = concat(name, " ", variant);
  if (!isReplaying() || !isKnown || (!entries_.contains(key) && !record(key, queue, seededCalls))) {
    hasQueued_ = true;
    queue();
    return;
  }
  const auto &[trial, recording, issued] = entries_.at(key);
  counters_.allGathers += issued.allGathers;
  counters_.reduceScatters += issued.reduceScatters;
  counters_.allReduces += issued.allReduces;
  counters_.shuffles += issued.shuffles;
  recording->replay();
}

bool Replays::record(const std::string &name, const std::function<void()> &queue, int64_t seededCalls) {
  Entry &entry = entries_[name];
  const auto attempt = [&](const std::function<void()> &work) {
    const Counters before = std::exchange(counters_, {});
    const std::string error = errorOf(work);
    entry.issued = std::exchange(counters_, before);
    agree(communicator_, {.call = "recording a step", .error = error});
  };
  try {
    // A rank that failed half way would leave the others with collectives that it has not recorded.
    if (communicator_.size() > 1)
      attempt([&] { entry.trial = device_.tryRecording(queue, seededCalls); });
    attempt([&] { entry.recording = device_.record(queue, seededCalls); });
    return true;
  } catch (const AgreedError &reason) {
    // CUDA's errors go on with advice that does not apply.
    const std::string_view message = reason.what();
    if (communicator_.rank() == 0)
      std::cerr << concat("warning: the step cannot be a CUDA graph, and is launched operator by operator: ",
                          message.substr(0, message.find('\n')), "\n");
  }
  unrecordablePrograms_.insert(program_);
  forget();
  return false;
}

} // namespace fsdpc
