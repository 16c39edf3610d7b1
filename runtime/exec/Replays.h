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
  /// Collective. Has the same effect as `queue`, which must do the same each time that it comes with one name and
  /// pattern.
  void run(const std::string &name, const std::function<void()> &queue, int64_t seededCalls);
  /// For when memory has moved.
  void forget();

private:
  /// The first step sets up libraries, which cannot be recorded. The second shows that the shapes stay.
  static constexpr int kRepeatsBeforeRecording = 2;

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
  std::map<std::string, Entry> entries_;
  std::set<std::string> unrecordablePrograms_;
};

} // namespace fsdpc
