#include "passes/schedule/planning/Constraints.h"

#include "planner/Pins.h"
#include "planner/Sizes.h"

using namespace mlir;

namespace fsdpc {
namespace {

llvm::Expected<planner::Offloading> offloadingFor(const planner::Graph &graph, const Setting &setting,
                                                  StringRef hostMemory) {
  // The rest of the host's memory is for the system, the ranks' own processes and their data.
  planner::Offloading offloading{setting.tiers, setting.machine.host.bytes / 5 * 4 /
                                                    std::min(graph.ranks, setting.machine.ranksPerHost)};
  if (!hostMemory.empty())
    if (llvm::Error error = planner::parseBytes(hostMemory, "the host's memory").moveInto(offloading.hostBytes))
      return error;
  return offloading;
}

llvm::Error applyPins(Step &step, ArrayRef<std::string> pins, ArrayRef<planner::Tier> tiers, planner::Space &space) {
  std::vector<std::pair<std::string, planner::Pin>> parsed;
  for (const std::string &text : pins)
    if (llvm::Error error = planner::Pin::parse(text).moveInto(parsed.emplace_back(text, planner::Pin()).second))
      return error;
  // A pin of activations places those that the other pins do not recompute.
  std::ranges::stable_partition(parsed,
                                [](const auto &each) { return each.second.kind != planner::Pin::Kind::Activations; });
  for (const auto &[text, pin] : parsed) {
    if (pin.tier() != planner::kDevice && !llvm::is_contained(tiers, pin.tier()))
      return llvm::createStringError("the pin '" + text + "' needs " +
                                     (pin.tier() == planner::kHost ? "'host'" : "a folder") +
                                     " among the places to offload to");
    if (pin.kind == planner::Pin::Kind::Weights && pin.tier() != planner::kDevice &&
        fsdp::findDeclaration<fsdp::MeshOp>(step.function->getParentOfType<ModuleOp>()).getResident())
      return llvm::createStringError("the pin '" + text +
                                     "' offloads weights, which this strategy keeps whole on the device");
    // Evaluation may well leave out a module that training calls.
    if (!pin.apply(step.graph, space) && !step.function.getEvaluation())
      return llvm::createStringError("the pattern of the pin '" + text + "' matches no module");
  }
  return llvm::Error::success();
}

} // namespace

llvm::Expected<planner::Space> findSpace(Step &step, const PlanScheduleOptions &options,
                                         const std::optional<Setting> &setting) {
  planner::Offloading offloading;
  if (setting && !step.function.getEvaluation())
    if (llvm::Error error = offloadingFor(step.graph, *setting, options.hostMemory).moveInto(offloading))
      return error;
  planner::Space space(step.graph, {options.reshardAfterForward, options.prefetch, options.bucketBytes}, offloading);
  if (llvm::Error error = applyPins(step, options.pins, setting ? setting->tiers : std::vector<planner::Tier>(), space))
    return error;
  return space;
}

} // namespace fsdpc
