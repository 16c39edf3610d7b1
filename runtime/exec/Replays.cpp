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
  repeats_ = 0;
}

void Replays::run(const std::string &name, const std::function<void()> &queue, int64_t seededCalls) {
  if (!isReplaying() || (!entries_.contains(name) && !record(name, queue, seededCalls))) {
    queue();
    return;
  }
  const auto &[recording, issued] = entries_.at(name);
  counters_.allGathers += issued.allGathers;
  counters_.reduceScatters += issued.reduceScatters;
  counters_.allReduces += issued.allReduces;
  recording->replay();
}

bool Replays::record(const std::string &name, const std::function<void()> &queue, int64_t seededCalls) {
  Entry &entry = entries_[name];
  const Counters before = std::exchange(counters_, {});
  const std::string error = errorOf([&] { entry.recording = device_.record(queue, seededCalls); });
  entry.issued = std::exchange(counters_, before);
  try {
    agree(communicator_, {.call = "recording a step", .error = error});
    return true;
  } catch (const AgreedError &reason) {
    if (communicator_.rank() == 0)
      std::cerr << concat(
          "warning: the step cannot be a CUDA graph, and is launched operator by operator: ", reason.what(), "\n");
  }
  unrecordablePrograms_.insert(program_);
  forget();
  return false;
}

} // namespace fsdpc
