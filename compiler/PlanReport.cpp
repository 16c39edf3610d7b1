#include "compiler/PlanReport.h"

#include "dialects/compute/Bounds.h"
#include "passes/analysis/MeshShape.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Report.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// The tokens in a micro-batch: the elements of the first key that is a matrix of integers, or 0.
int64_t countTokens(ModuleOp module) {
  for (auto input : module.getOps<fsdp::InputOp>())
    if (const compute::TensorType type = input.getType();
        type.getSizes().size() == 2 && type.getElementType().isInteger())
      return compute::Bounds(module).getMaxBytes(type).value_or(0) / type.getElementBytes();
  return 0;
}

llvm::Error writeText(StringRef path, const std::string &text) {
  return llvm::writeToOutput(path, [&](raw_ostream &stream) {
    stream << text;
    return llvm::Error::success();
  });
}

} // namespace

llvm::Error reportPlan(ModuleOp module, StringRef model, const PipelineOptions &options, const ReportRequest &request,
                       ArrayRef<planner::Alternative> alternatives) {
  llvm::Expected<Setting> setting = Setting::parse(planOptionsOf(options), targetsCuda(module));
  if (!setting)
    return setting.takeError();
  llvm::Expected<Step> step = Step::read(module, *setting);
  if (!step)
    return step.takeError();
  planner::Summary summary(step->graph, step->schedule, setting->machine);
  summary.model = model;
  summary.mesh = llvm::cantFail(MeshShape::parse(options.mesh)).format();
  summary.alternatives = alternatives;
  summary.precision = fsdp::nameOf(fsdp::getDefaultPrecision(module));
  summary.tokensPerMicroBatch = countTokens(module);
  if (auto budget = fsdp::findDeclaration<fsdp::BudgetOp>(module)) {
    summary.budgetBytes = budget.getBytesAttr().getInt();
    summary.smallestBudgetBytes = budget.getSmallestBytesAttr().getInt();
  }

  llvm::json::Object fields = planner::describe(summary);
  if (!request.trace.empty()) {
    llvm::Expected<llvm::json::Object> measured = planner::readTrace(request.trace);
    if (!measured)
      return measured.takeError();
    fields["measured"] = std::move(*measured);
  }
  const llvm::json::Value description(std::move(fields));
  if (request.showsTable && request.json != "-" && request.page != "-")
    llvm::outs() << planner::formatTable(summary);
  if (!request.json.empty())
    if (llvm::Error error = writeText(request.json, llvm::formatv("{0}\n", description)))
      return error;
  return request.page.empty() ? llvm::Error::success() : writeText(request.page, planner::formatPage(description));
}

} // namespace fsdpc
