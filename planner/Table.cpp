#include "planner/Sizes.h"
#include "planner/Summary.h"

#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

namespace fsdpc::planner {
namespace {

constexpr size_t kMaxRuns = 10;

std::string formatSeconds(double seconds) {
  return seconds >= 1 ? formatv("{0:f3} s", seconds).str() : formatv("{0:f2} ms", seconds * 1e3).str();
}

/// A name may hold what a terminal would obey.
std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, '?');
  return text;
}

std::string row(const Twine &name, const std::string &value, const Twine &note = "") {
  return StringRef(formatv("{0,-34}{1,12}  {2}", name.str(), value, note.str()).str()).rtrim().str() + "\n";
}

std::string formatChoices(const Summary &summary) {
  const std::vector<Segment> &segments = summary.graph.segments;
  const bool offloads = summary.offloaded.inTier(kHost) + summary.offloaded.inTier(kDisk) > 0;
  const auto line = [&](const Summary::Choices &choices, const std::string &names) {
    const auto &[weights, gradients, optimizer] = choices.tiers;
    const std::string places = formatv("{0,-9}{1,-11}{2,-11}{3,-8}", weights, gradients, optimizer, choices.update);
    return formatv("{0,-10}{1,-9}{2}{3}\n", choices.gathered, choices.reduce, offloads ? places : "", names).str();
  };
  std::string text = line({"Gathered", "Reduce", {"Weights", "Gradients", "Optimizer"}, "Update"}, "Segments");
  size_t first = 0;
  for (size_t run = 0; first < segments.size() && run < kMaxRuns; ++run) {
    size_t last = first;
    while (last + 1 < segments.size() && summary.choices[last + 1] == summary.choices[first])
      ++last;
    text += line(summary.choices[first],
                 printable(segments[first].name + (last > first ? " to " + segments[last].name : "")));
    first = last + 1;
  }
  if (first < segments.size())
    text += formatv("and {0} more, which --json and --report list\n", segments.size() - first);
  return text;
}

std::string formatAlternatives(const Summary &summary) {
  if (summary.alternatives.size() < 2)
    return "";
  const auto line = [](const std::string &name, const std::string &seconds, const std::string &verdict) {
    return formatv("{0,-42}{1,12}  {2}\n", name, seconds, printable(verdict)).str();
  };
  std::string text = "\n" + line("Mesh", "Estimate", "Why not");
  for (const Alternative &each : ArrayRef(summary.alternatives).take_front(2 * kMaxRuns))
    text += line(nameOf(each, summary.graph.ranks), each.fits() ? formatSeconds(each.seconds) : "-",
                 &each == summary.alternatives.data() ? "(chosen)" : each.verdict);
  if (summary.alternatives.size() > 2 * kMaxRuns)
    text += formatv("and {0} more, which --json and --report list\n", summary.alternatives.size() - (2 * kMaxRuns));
  return text;
}

} // namespace

std::string formatTable(const Summary &summary) {
  const Graph &graph = summary.graph;
  std::string text = formatv("Plan for {0} rank(s) of the machine '{1}', with {2} micro-batch(es) in a step\n\n",
                             graph.ranks, printable(summary.machine.name), graph.microBatches);
  if (!summary.mesh.empty())
    text += formatv("The mesh is {0}. Each run of {1} rank(s) works on one micro-batch at a time.\n\n", summary.mesh,
                    graph.poolSize);
  text += row("Planned memory of a rank", formatBytes(summary.peakBytes),
              summary.budgetBytes > 0 ? "of " + formatBytes(summary.budgetBytes) + "; the smallest budget is " +
                                            formatBytes(summary.smallestBudgetBytes)
                                      : "with no budget");
  for (const auto &[name, bytes] : summary.peakParts)
    if (bytes > 0)
      text += row("  " + name, formatBytes(bytes));
  if (summary.peakBytes > summary.machine.memoryBytes)
    text += "That is more than the machine's " + formatBytes(summary.machine.memoryBytes) + ".\n";

  for (const Tier tier : {kHost, kDisk}) {
    if (summary.offloaded.inTier(tier) > 0)
      text += "\n" + row(tier == kHost ? "In the host's memory" : "On the disk",
                         formatBytes(summary.offloaded.inTier(tier)), "for each rank");
    for (const auto &[name, bytes] : summary.offloadedParts[tier])
      if (bytes > 0)
        text += row("  " + name, formatBytes(bytes));
  }
  const double tokens = summary.tokensPerSecond();
  text += "\n" + row("Simulated step", formatSeconds(summary.stepSeconds),
                     tokens > 0 ? formatv("{0:f0} simulated tokens/s on each rank", tokens).str() : "");
  for (const auto &[name, seconds] : summary.stepParts)
    if (seconds > summary.stepSeconds * 1e-5)
      text += row("  " + name, formatSeconds(seconds), formatv("{0,6:P1}", seconds / summary.stepSeconds));
  text += formatv("\nA step has {0} all-gathers and {1} reduce-scatters. Each backward repeats {2} calls.\n\n",
                  summary.gathers, summary.reductions, summary.repeatedCalls);
  return text + formatChoices(summary) + formatAlternatives(summary);
}

} // namespace fsdpc::planner
