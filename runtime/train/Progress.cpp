#include "runtime/train/Progress.h"

#include "runtime/support/Error.h"

#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include <fstream>
#include <iomanip>
#include <iostream>

namespace fsdpc {
namespace {

std::string formatDuration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600)
    return concat(whole / 3600, "h", std::setfill('0'), std::setw(2), whole / 60 % 60, "m");
  return whole >= 60 ? concat(whole / 60, "m", std::setfill('0'), std::setw(2), whole % 60, "s") : concat(whole, "s");
}

size_t terminalColumns() {
  winsize size = {};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : std::string::npos;
}

} // namespace

int64_t peakResidentBytes() {
  // getrusage would include the peak of the process that started this one.
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;)
    if (word == "VmHWM:" && status >> kibibytes)
      break;
  return kibibytes << 10;
}

void appendMetrics(const File &file, const StepRecord &record) {
  const nlohmann::ordered_json line = {{"step", record.step},
                                       {"loss", record.loss},
                                       {"grad_norm", record.gradNorm},
                                       {"lr", record.lr},
                                       {"step_seconds", record.seconds},
                                       {"tokens_per_second", static_cast<double>(record.tokens) / record.seconds},
                                       {"peak_bytes", record.peakBytes}};
  file.append(line.dump() + "\n");
}

Progress::Progress(int64_t lastStep, int64_t logEvery)
    : lastStep_(lastStep), logEvery_(logEvery), isTerminal_(::isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() {
  if (isLineOpen_)
    std::cout << '\n' << std::flush;
}

void Progress::show(const StepRecord &record) {
  // The first step is slow, as it touches all memory, so the second replaces it in the average.
  constexpr double kSmoothing = 0.1;
  typicalSeconds_ += (++shown_ <= 2 ? 1 : kSmoothing) * (record.seconds - typicalSeconds_);
  if (!isTerminal_ && record.step % logEvery_ != 0 && record.step != lastStep_)
    return;
  const std::string line =
      concat("step ", record.step, "/", lastStep_, "  loss ", std::fixed, std::setprecision(4), record.loss, "  ",
             std::setprecision(0), static_cast<double>(record.tokens) / typicalSeconds_, " tokens/s  memory ",
             record.peakBytes >> 20, " MiB  ",
             formatDuration(typicalSeconds_ * static_cast<double>(lastStep_ - record.step)), " left");
  // A line that wrapped could not be written over.
  std::cout << (isTerminal_ ? concat("\r", line.substr(0, terminalColumns() - 1), "\x1b[K") : line + "\n")
            << std::flush;
  isLineOpen_ = isTerminal_;
}

} // namespace fsdpc
