#pragma once

// Runs the stages of many applications between shared collectives.

#include "passes/shard/rules/Stages.h"

namespace fsdpc::rules {

/// A rule, staged for those of its applications whose blocks are alike.
struct StagedRule {
  RuleGraph graph;
  std::vector<Stage> stages;
};

struct Application {
  const StagedRule *rule = nullptr;
  /// Among all the module's.
  int64_t number = 0;
  mlir::ArrayAttr members;
  /// The rank that does its work on whole tensors, if it has any.
  int64_t owner = 0;
};

/// How an application's tensors of a domain are split, in blocks.
Layout::Split splitOf(const Layout &layout, const Domain &domain, mlir::ArrayAttr members);

/// The applications without work for an owner form one wave. The others are dealt out to the ranks, in waves that
/// take at most `scratchBytes` on each, or what their first application needs.
std::vector<std::vector<Application>> formWaves(std::vector<Application> applications, int64_t ranks,
                                                int64_t scratchBytes);

/// `arguments` are those of a `RuleGraph` after its numbers.
void writeWave(mlir::ImplicitLocOpBuilder &builder, const Layout &layout, llvm::ArrayRef<Application> wave,
               mlir::ValueRange arguments);

} // namespace fsdpc::rules
