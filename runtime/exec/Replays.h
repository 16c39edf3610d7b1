#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/device/Device.h"

#include <map>
#include <set>

namespace fsdpc {

/// What has been issued so far. A bucket counts once.
struct Counters {
  /// Of weights and of optimizer state.
  int64_t allGathers = 0;
  int64_t reduceScatters = 0;
  int64_t allReduces = 0;
  int64_t shuffles = 0;
  int64_t replayedSteps = 0;
};

/// Records the functions of a step that keeps repeating, and from then on replays them.
///
/// NCCL wants all ranks to record a collective together and to replay it together. So everything
/// here follows from what the ranks have agreed on.
class Replays {
public:
  Replays(Device &device, Communicator &communicator, Counters &counters, bool isWanted);

  /// `pattern` is the agreed one, and `program` a program's hash.
  void beginStep(uint64_t pattern, const std::string &program);
  bool isReplaying() const { return repeats_ >= kRepeatsBeforeRecording; }
  /// Collective. Has the same effect as `queue`, which must do the same each time that it comes with one name,
  /// variant and pattern. Each variant has recordings of its own, from the second time that it comes.
  void run(const std::string &name, uint64_t variant, const std::function<void()> &queue, int64_t seededCalls);
  /// Whether all of the step so far has come from recordings.
  bool wasReplayed() const { return isReplaying() && !hasQueued_; }
  /// For when memory has moved.
  void forget();

private:
  /// The first step sets up libraries, which cannot be recorded. The second shows that the shapes stay.
  static constexpr int kRepeatsBeforeRecording = 2;
  /// Further variants are never recorded, since each recording takes memory.
  static constexpr size_t kMaxVariants = 16;

  struct Entry {
    std::unique_ptr<Recording> trial;
    std::unique_ptr<Recording> recording;
    Counters issued;
  };
  bool record(const std::string &name, const std::function<void()> &queue, int64_t seededCalls);

  Device &device_;
  Communicator &communicator_;
  Counters &counters_;
  bool isPossible_;
  uint64_t pattern_ = 0;
  std::string program_;
  int repeats_ = 0;
  bool hasQueued_ = false;
  std::set<uint64_t> variants_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> unrecordablePrograms_;
};

} // namespace fsdpc
