#include "dialects/compute/Bounds.h"
#include "mlir/IR/IRMapping.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_HOISTTABLES
#include "passes/Passes.h.inc"

namespace {

/// A table is kept for good, where a temporary would share its memory. A watched buffer is read in every step.
constexpr int64_t kMaxTableBytes = 16 << 20;
constexpr int64_t kMaxWatchedBytes = 64 << 10;

class Hoisting {
public:
  Hoisting(ModuleOp module, fsdp::FuncOp function) : module(module), function(function), bounds(module) {}

  void run() {
    findConstants();
    OpBuilder builder(function);
    auto tables = fsdp::FuncOp::create(builder, function.getLoc(), "tables", function.getPrecision(),
                                       function.getEvaluation(), nullptr);
    builder.createBlock(&tables.getRegion());
    IRMapping copies;
    SmallVector<std::pair<Value, int64_t>> hoisted;
    for (Operation &op : *function.getBody()) {
      if (!constants.contains(&op))
        continue;
      auto call = dyn_cast<compute::CallOp>(op);
      const bool isTable = call && isWorthKeeping(call);
      const Value table =
          isTable ? fsdp::TableOp::create(builder, op.getLoc(), op.getResult(0).getType(), hoisted.size()) : Value();
      Operation *copy = builder.clone(op, copies);
      if (isTable) {
        cast<compute::CallOp>(copy).setDestination(0, table);
        hoisted.emplace_back(op.getResult(0), hoisted.size());
      }
    }
    for (auto [value, number] : hoisted) {
      builder.setInsertionPointToStart(function.getBody());
      value.replaceAllUsesWith(fsdp::TableOp::create(builder, value.getLoc(), value.getType(), number));
    }
    eraseDeadOps(function);
    eraseDeadOps(tables);
    if (hoisted.empty())
      tables.erase();
  }

private:
  void findConstants() {
    const SymbolTable symbols(module);
    DenseSet<Attribute> written;
    for (auto write : function.getOps<fsdp::WriteBufferOp>())
      written.insert(write.getBufferAttr());
    const auto isConstant = [&](Value tensor) { return constants.contains(tensor.getDefiningOp()); };
    for (Operation &op : *function.getBody()) {
      auto call = dyn_cast<compute::CallOp>(op);
      if (auto read = dyn_cast<fsdp::ReadBufferOp>(op)) {
        const bool isWatched = !targetsCuda(module) && bounds.getMaxBytes(read.getType()) <= kMaxWatchedBytes;
        if (!written.contains(read.getBufferAttr()) &&
            (isWatched || symbols.lookup<fsdp::BufferOp>(read.getBuffer()).getConstant()))
          constants.insert(&op);
      } else if ((isa<compute::ViewOp>(op) ||
                  (call && isPlain(call) && call.getNumResults() == 1 && !isCollectiveCall(call))) &&
                 llvm::all_of(op.getOperands(), isConstant) && bounds.findComputedIn(&op).empty()) {
        constants.insert(&op);
      }
    }
  }

  /// A call that reads no other's result, such as a fill, costs no more than reading a table does.
  bool isWorthKeeping(compute::CallOp call) {
    const int64_t bytes = bounds.getMaxBytes(compute::typeOf(call.getResult(0))).value_or(0);
    const auto isComputed = [](Value input) { return getStorage(input).getDefiningOp<compute::CallOp>() != nullptr; };
    const auto isOutside = [&](OpOperand *use) { return !constants.contains(use->getOwner()); };
    if (bytes == 0 || keptBytes + bytes > kMaxTableBytes || llvm::none_of(call.getInputs(), isComputed) ||
        llvm::none_of(getConsumers(call.getResult(0)), isOutside))
      return false;
    keptBytes += bytes;
    return true;
  }

  ModuleOp module;
  fsdp::FuncOp function;
  compute::Bounds bounds;
  DenseSet<Operation *> constants;
  int64_t keptBytes = 0;
};

struct HoistTablesPass : impl::HoistTablesBase<HoistTablesPass> {
  void runOnOperation() override {
    for (auto function : llvm::to_vector(getOperation().getOps<fsdp::FuncOp>()))
      if (function.getName() == "micro_batch" && !fsdp::findFunction(getOperation(), "tables", function.getVariant()))
        Hoisting(getOperation(), function).run();
  }
};

} // namespace
} // namespace fsdpc
