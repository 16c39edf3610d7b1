#include "runtime/train/Progress.h"

#include "runtime/support/Error.h"

#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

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

std::string describe(const Scores &scores) {
  std::string text = concat("loss ", std::fixed, std::setprecision(4), scores.loss);
  for (const auto &[name, value] : scores.metrics)
    text += concat("  ", printable(name), " ", std::fixed, std::setprecision(4), value);
  return text;
}

} // namespace

Scores Scores::of(const std::map<std::string, double> &reports) {
  constexpr std::string_view kPrefix = "metrics/";
  Scores scores{reports.at("loss"), {}};
  for (const auto &[name, value] : reports)
    if (name.starts_with(kPrefix))
      scores.metrics[name.substr(kPrefix.size())] = value;
  return scores;
}

void appendMetrics(const File &file, const StepRecord &record) {
  nlohmann::ordered_json line = {{"step", record.step},
                                 {"loss", record.scores.loss},
                                 {"grad_norm", record.gradNorm},
                                 {"lr", record.lr},
                                 {"step_seconds", record.seconds},
                                 {"tokens_per_second", static_cast<double>(record.tokens) / record.seconds},
                                 {"peak_bytes", record.peakBytes}};
  if (record.isSkipped)
    line["skipped"] = true;
  if (record.isReplayed)
    line["replayed"] = true;
  if (!record.scores.metrics.empty())
    line["metrics"] = record.scores.metrics;
  if (record.validation)
    line["validation_loss"] = record.validation->loss;
  if (record.validation && !record.validation->metrics.empty())
    line["validation_metrics"] = record.validation->metrics;
  file.append(line.dump() + "\n");
}

Progress::Progress(int64_t lastStep, int64_t logEvery)
    : lastStep_(lastStep), logEvery_(logEvery), isTerminal_(::isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() { endLine(); }

void Progress::endLine() {
  if (std::exchange(isLineOpen_, false))
    std::cout << '\n' << std::flush;
}

void Progress::showValidation(int64_t step, const Scores &scores) {
  endLine();
  std::cout << concat("validation after step ", step, "  ", describe(scores), "\n") << std::flush;
}

void Progress::warn(const std::string &message) {
  endLine();
  std::cerr << concat("warning: ", message, "\n");
}

void Progress::show(const StepRecord &record) {
  // The first step is slow, as it touches all memory, so the second replaces it in the average.
  constexpr double kSmoothing = 0.1;
  typicalSeconds_ += (++shown_ <= 2 ? 1 : kSmoothing) * (record.seconds - typicalSeconds_);
  if (!isTerminal_ && record.step % logEvery_ != 0 && record.step != lastStep_)
    return;
  const std::string line = concat(
      "step ", record.step, "/", lastStep_, "  ", describe(record.scores), "  ", std::fixed, std::setprecision(0),
      static_cast<double>(record.tokens) / typicalSeconds_, " tokens/s  memory ", record.peakBytes >> 20, " MiB  ",
      formatDuration(typicalSeconds_ * static_cast<double>(lastStep_ - record.step)), " left");
  // A line that wrapped could not be written over.
  std::cout << (isTerminal_ ? concat("\r", line.substr(0, terminalColumns() - 1), "\x1b[K") : line + "\n")
            << std::flush;
  isLineOpen_ = isTerminal_;
}

} // namespace fsdpc
