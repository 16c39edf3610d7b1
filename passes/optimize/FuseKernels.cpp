#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/kernels/Kernel.h"
#include "passes/optimize/Gradients.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FUSEKERNELS
#include "passes/Passes.h.inc"

namespace {

/// Bounds on what is computed for one element, and on a kernel's operands.
constexpr int64_t kMaxInlinedCalls = 40;
constexpr size_t kMaxMembers = 16;
constexpr size_t kMaxLoads = 16;
/// How far back a call looks for a kernel to join: in kernels, and in calls that stay as they are.
constexpr size_t kKernelsBack = 3;
constexpr int64_t kCallsBack = 4;
/// On a GPU, a pass over memory costs more beside the matmuls. This reaches across those of a layer with an adapter.
constexpr int64_t kCallsBackOnGpu = 8;

/// On a GPU, a lone elementwise call of this size becomes a kernel too. ATen has wide accesses only for operands of one
/// dtype and layout.
constexpr int64_t kMinElementsAlone = 1 << 20;

class Fusion {
public:
  Fusion(fsdp::FuncOp function, const compute::Bounds &bounds, bool isGpu, bool splitsAtSaved)
      : function(function), facts{bounds, isGpu}, splitsAtSaved(splitsAtSaved),
        callsBack(isGpu ? kCallsBackOnGpu : kCallsBack) {}

  void run(SymbolTable &kernels) {
    if (facts.isGpu)
      skipRoundings(function);
    chooseStored();
    if (recomputeInBackward())
      chooseStored();
    storeObstacles();
    if (splitsAtSaved)
      boundaries = findSaved();
    formGroups();
    writeKernels(kernels);
    eraseDeadOps(function);
    // The sums of columns have brought casts of their own.
    if (facts.isGpu)
      skipRoundings(function);
  }

private:
  /// What it takes to compute a tensor from those in memory.
  struct Recipe {
    llvm::SmallSetVector<Value, 4> sources;
    int64_t calls = 1;
  };
  /// The tensors of one kernel, which runs where the first was computed.
  struct Group {
    SmallVector<Value> members;
    Kernel kernel;
  };

  SmallVector<Value> fusibleResults() {
    SmallVector<Value> results;
    for (auto call : function.getOps<compute::CallOp>())
      if (call.getNumResults() == 1 && facts.find(call.getResult(0)) != nullptr)
        results.push_back(call.getResult(0));
    return results;
  }

  int64_t bytesOf(Value tensor) const { return facts.bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0); }
  int64_t elementsOf(Value tensor) const { return bytesOf(tensor) / compute::typeOf(tensor).getElementBytes(); }
  /// As a weight or a row's statistic is beside activations.
  bool isSmallBeside(Value source, Value tensor) const { return elementsOf(source) * 4 <= elementsOf(tensor); }

  /// Whether a kernel could compute the tensor in place of this use of it.
  bool isFusibleUse(OpOperand *use, Value tensor) const {
    Operation *user = use->getOwner();
    return user->getNumResults() == 1 && facts.find(user->getResult(0)) != nullptr &&
           Strided(use->get()).base == tensor;
  }

  void chooseStored() {
    facts.fusibles.clear();
    facts.stored.clear();
    recipes.clear();
    int64_t others = 0;
    for (Operation &op : *function.getBody()) {
      auto call = dyn_cast<compute::CallOp>(op);
      std::optional<Fusible> fusible = call ? Fusible::of(call, facts.bounds, facts.isGpu) : std::nullopt;
      // Nothing joins a kernel across the start of backward, nor moves ahead of a check or of its own sizes.
      others += isa<fsdp::BackwardOp>(op) || (call && call.isFence()) ? callsBack + 1 : call && !fusible ? 1 : 0;
      othersBefore[&op] = others;
      if (fusible)
        facts.fusibles.try_emplace(call.getResult(0), std::move(*fusible));
    }
    for (const Value tensor : fusibleResults()) {
      Recipe recipe;
      for (const Fusible::Operand &operand : facts.find(tensor)->operands) {
        if (!facts.isInlined(operand.base)) {
          recipe.sources.insert(operand.base);
          continue;
        }
        recipe.sources.insert_range(recipes[operand.base].sources);
        recipe.calls += recipes[operand.base].calls;
      }
      if (!isWorthInlining(tensor, recipe))
        facts.stored.insert(tensor);
      recipes[tensor] = std::move(recipe);
    }
  }

  bool isWorthInlining(Value tensor, const Recipe &recipe) const {
    const SmallVector<OpOperand *> uses = getConsumers(tensor);
    if (facts.find(tensor)->reduces() || recipe.calls > kMaxInlinedCalls ||
        !llvm::all_of(uses, [&](OpOperand *use) { return isFusibleUse(use, tensor); }))
      return false;
    int64_t bytesRead = 0;
    for (const Value source : recipe.sources)
      bytesRead += isSmallBeside(source, tensor) ? 0 : bytesOf(source);
    return bytesRead <= bytesOf(tensor) ||
           (uses.size() == 1 && othersBefore.at(uses[0]->getOwner()) == othersBefore.at(tensor.getDefiningOp()));
  }

  /// The tensors in memory that backward reads, and that forward has made.
  DenseSet<Value> findSaved() {
    DenseSet<Value> saved;
    for (auto backward : function.getOps<fsdp::BackwardOp>()) {
      for (Operation *op = backward; op != nullptr; op = op->getNextNode()) {
        for (const Value operand : isa<compute::CallOp>(op) ? op->getOperands() : ValueRange()) {
          const Value base = Strided(operand).base;
          if (facts.isInlined(base))
            saved.insert_range(recipes[base].sources);
          else
            saved.insert(base);
        }
      }
      for (const Value tensor : llvm::to_vector(saved))
        if (backward->isBeforeInBlock(tensor.getDefiningOp()))
          saved.erase(tensor);
    }
    return saved;
  }

  /// Where only weights' gradients read a tensor that is to be recomputed, moves them behind the next kernel that reads
  /// the same sources. The tensor can then join that kernel.
  void delayGradients(Value tensor, ArrayRef<OpOperand *> uses) {
    if (!llvm::all_of(uses, [](OpOperand *use) { return computesOnlyGradient(use->getOwner()); }))
      return;
    const auto isShared = [&](Value source) {
      return !isSmallBeside(source, tensor) && recipes[tensor].sources.contains(source);
    };
    Operation *const last = uses.back()->getOwner();
    int64_t limit = othersBefore.at(last) + callsBack;
    Operation *place = nullptr;
    for (Operation *op = last->getNextNode(); op != nullptr && othersBefore.lookup(op) <= limit;
         op = op->getNextNode()) {
      if (op->getNumResults() != 1 || !facts.stored.contains(op->getResult(0)) || !recipes.contains(op->getResult(0)))
        continue;
      if (place != nullptr || llvm::any_of(recipes.at(op->getResult(0)).sources, isShared)) {
        place = op;
        limit = othersBefore.at(op);
      }
    }
    if (place == nullptr)
      return;
    for (OpOperand *use : llvm::reverse(uses))
      sinkAfter(use->getOwner(), place);
  }

  /// Gives backward its own copy of each call whose sources it keeps anyway. Returns whether there was any.
  bool recomputeInBackward() {
    auto markers = function.getOps<fsdp::BackwardOp>();
    if (markers.empty())
      return false;
    Operation *backward = *markers.begin();
    DenseSet<Value> kept = findSaved();
    bool isAny = false;
    for (const Value tensor : fusibleResults()) {
      const auto isFree = [&](Value source) { return kept.contains(source) || isSmallBeside(source, tensor); };
      SmallVector<OpOperand *> uses = getConsumers(tensor);
      const size_t allUses = uses.size();
      llvm::erase_if(uses, [&](OpOperand *use) { return use->getOwner()->isBeforeInBlock(backward); });
      if (uses.empty() || uses.size() == allUses || facts.isInlined(tensor) || facts.find(tensor)->reduces() ||
          !llvm::all_of(recipes[tensor].sources, isFree) ||
          othersBefore.at(uses.back()->getOwner()) > othersBefore.at(uses[0]->getOwner()) + (2 * callsBack) ||
          !llvm::all_of(uses, [](OpOperand *use) { return isa<compute::CallOp>(use->getOwner()); }))
        continue;
      if (facts.isGpu)
        delayGradients(tensor, uses);
      const Value again = OpBuilder(uses[0]->getOwner()).clone(*tensor.getDefiningOp())->getResult(0);
      for (OpOperand *use : uses)
        rebase(*use, tensor, again);
      kept.erase(tensor);
      duplicated.insert_range(std::array{tensor, again});
      isAny = true;
    }
    eraseDeadOps(function);
    return isAny;
  }

  std::optional<Kernel> buildAlone(Value tensor, Value &obstacle) const {
    return Kernel::build(facts, facts.find(tensor)->loops, tensor, tensor, obstacle);
  }

  /// Stores what some kernel cannot compute where it needs it. From the end, since that only adds earlier tensors.
  void storeObstacles() {
    const SmallVector<Value> tensors = fusibleResults();
    for (const Value tensor : llvm::reverse(tensors)) {
      for (Value obstacle; facts.stored.contains(tensor) && !buildAlone(tensor, obstacle);) {
        if (obstacle && obstacle != tensor) {
          facts.stored.insert(obstacle);
          continue;
        }
        for (const Value input : tensor.getDefiningOp()->getOperands())
          facts.stored.insert(getStorage(input));
        facts.fusibles.erase(tensor);
        break;
      }
    }
  }

  bool tryJoin(Group &group, Value tensor, const Kernel &alone) {
    Operation *start = group.members[0].getDefiningOp();
    const llvm::SetVector<Value> theirs = group.kernel.loads();
    const auto isShared = [&](Value source) {
      return llvm::is_contained(group.members, source) || (theirs.contains(source) && !isSmallBeside(source, tensor));
    };
    const auto isBoundary = [&](Value source) {
      return boundaries.contains(source) && llvm::is_contained(group.members, source) &&
             elementsOf(source) >= elementsOf(tensor) &&
             llvm::all_of(theirs, [&](Value input) { return elementsOf(input) < 4 * elementsOf(source); });
    };
    if (group.members.size() == kMaxMembers || llvm::any_of(alone.loads(), isBoundary) ||
        othersBefore.at(tensor.getDefiningOp()) > othersBefore.at(start) + callsBack ||
        llvm::none_of(alone.loads(), isShared))
      return false;
    SmallVector<Value> members = group.members;
    members.push_back(tensor);
    const auto isReady = [&](Value source) {
      return isa<BlockArgument>(source) || starts.lookup_or(source, source.getDefiningOp())->isBeforeInBlock(start);
    };
    for (const Sizes &loops : {group.kernel.loops, alone.loops}) {
      Value obstacle;
      std::optional<Kernel> joined = Kernel::build(facts, loops, members, members, obstacle);
      if (joined && joined->loads().size() <= kMaxLoads && llvm::all_of(joined->loads(), isReady)) {
        group = {members, std::move(*joined)};
        starts[tensor] = start;
        return true;
      }
    }
    return false;
  }

  void formGroups() {
    for (const Value tensor : fusibleResults()) {
      if (!facts.stored.contains(tensor))
        continue;
      Value obstacle;
      std::optional<Kernel> alone = buildAlone(tensor, obstacle);
      // Autograd sums a bias's gradient only after its layer's matmuls, and the kernels that prepare those.
      const size_t reach = kKernelsBack * (facts.find(tensor)->kind == Fusible::Kind::ColumnSum ? 3 : 1);
      const auto recent = llvm::reverse(MutableArrayRef(groups).take_back(reach));
      if (alone && llvm::none_of(recent, [&](Group &group) { return tryJoin(group, tensor, *alone); }))
        groups.push_back({{tensor}, std::move(*alone)});
    }
  }

  bool isKernelAlone(Value tensor) const {
    return duplicated.contains(tensor) || (facts.isGpu && facts.find(tensor)->kind == Fusible::Kind::Elementwise &&
                                           elementsOf(tensor) >= kMinElementsAlone);
  }

  // From the end, so that what still reads a member is known.
  void writeKernels(SymbolTable &kernels) {
    for (Group &group : llvm::reverse(groups)) {
      Operation *start = group.members[0].getDefiningOp();
      SmallVector<Value> outputs;
      llvm::copy_if(group.members, std::back_inserter(outputs), [&](Value member) { return isNeeded(member); });
      Value obstacle;
      std::optional<Kernel> kernel =
          outputs.empty() ? std::nullopt : Kernel::build(facts, group.kernel.loops, group.members, outputs, obstacle);
      if (!kernel || (kernel->computed.size() == 1 && !isKernelAlone(outputs[0]))) {
        for (const Value output : outputs)
          unfused.insert(output.getDefiningOp());
        continue;
      }
      OpBuilder builder(start);
      const SmallVector<Value> results = writeKernel(builder, std::move(*kernel), facts, kernels);
      llvm::append_range(replacements, llvm::zip_equal(outputs, results));
    }
    for (auto [before, after] : replacements)
      before.replaceAllUsesWith(after);
  }

  /// Whether anything reads it that no kernel replaces. Later kernels have been written.
  bool isNeeded(Value tensor) const {
    return llvm::any_of(getConsumers(tensor), [&](OpOperand *use) {
      Operation *user = use->getOwner();
      return user->getNumResults() != 1 || facts.find(user->getResult(0)) == nullptr || unfused.contains(user);
    });
  }

  fsdp::FuncOp function;
  FusionFacts facts;
  bool splitsAtSaved;
  int64_t callsBack;
  /// Saved tensors. One that is no mere statistic of its kernel's inputs ends that kernel.
  DenseSet<Value> boundaries;
  DenseMap<Value, Recipe> recipes;
  /// For each op, how many calls that cannot be fused come up to it.
  DenseMap<Operation *, int64_t> othersBefore;
  std::vector<Group> groups;
  /// For the tensors that have joined an earlier one's kernel.
  DenseMap<Value, Operation *> starts;
  /// What both passes compute. Neither is left to ATen, whose last bits differ: backward may compare it with its
  /// maximum.
  DenseSet<Value> duplicated;
  /// Fusible calls that stay as they are.
  DenseSet<Operation *> unfused;
  SmallVector<std::tuple<Value, Value>> replacements;
};

/// Fusion moves reads, which is safe while nothing is overwritten before the last call.
bool onlyReads(fsdp::FuncOp function) {
  bool hasWritten = false;
  for (Operation &op : *function.getBody()) {
    hasWritten |= op.hasTrait<trait::Overwrites>() || (isa<fsdp::Asynchronous>(op) && !isa<fsdp::ExchangeOp>(op));
    if (auto call = dyn_cast<compute::CallOp>(op); call && (hasWritten || !call.getDestinations().empty()))
      return false;
  }
  return true;
}

struct FuseKernelsPass : impl::FuseKernelsBase<FuseKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    ModuleOp kernels = findOrAddKernels(module);
    SymbolTable symbols(kernels);
    const bool isGpu = targetsCuda(module);
    for (auto function : module.getOps<fsdp::FuncOp>()) {
      if ((onlyInvoked && function.getBody()->getNumArguments() == 0) || !onlyReads(function) ||
          (isGpu && function->hasAttr(kUnalignedAttribute)))
        continue;
      const compute::Bounds bounds = function.getBounds();
      Fusion(function, bounds, isGpu, splitAtSaved).run(symbols);
    }
    if (kernels.getBody()->empty())
      kernels.erase();
  }
};

} // namespace
} // namespace fsdpc
