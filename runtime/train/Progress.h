#pragma once

#include "runtime/support/File.h"

#include <map>
#include <optional>

namespace fsdpc {

/// What a loss function gave.
struct Scores {
  double loss = 0;
  std::map<std::string, double> metrics;

  /// From a program's reports.
  static Scores of(const std::map<std::string, double> &reports);
};

struct StepRecord {
  int64_t step = 0;
  Scores scores;
  double gradNorm = 0;
  bool isSkipped = false;
  bool isReplayed = false;
  double lr = 0;
  double seconds = 0;
  int64_t tokens = 0;
  int64_t peakBytes = 0;
  std::optional<Scores> validation = std::nullopt;
};

/// Appends the record to a file of JSON lines. A number that is not finite is null.
void appendMetrics(const File &file, const StepRecord &record);

/// Shows training on stdout: one line that updates itself on a terminal, and plain lines elsewhere.
class Progress {
public:
  Progress(int64_t lastStep, int64_t logEvery);
  Progress(const Progress &) = delete;
  Progress &operator=(const Progress &) = delete;
  ~Progress();

  void show(const StepRecord &record);
  void showValidation(int64_t step, const Scores &scores);
  void warn(const std::string &message);
  /// Call it before any other output.
  void endLine();

private:
  int64_t lastStep_;
  int64_t logEvery_;
  bool isTerminal_;
  bool isLineOpen_ = false;
  int64_t shown_ = 0;
  double typicalSeconds_ = 0;
};

} // namespace fsdpc
