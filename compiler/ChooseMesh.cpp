#include "compiler/ChooseMesh.h"

#include "dialects/compute/NamedCalls.h"
#include "passes/analysis/MeshShape.h"
#include "passes/schedule/planning/Constraints.h"
#include "planner/Sizes.h"

#include "llvm/Support/ThreadPool.h"

using namespace mlir;

namespace fsdpc {
namespace {

using planner::Alternative;

/// Once meshes of so many calls in all have been compiled, only those beside the best one still are.
constexpr int64_t kCallsToCompare = 60'000;
/// Each thread holds a copy of the program.
constexpr unsigned kMaxChoosingThreads = 8;

/// What is compiled once. Its state may then be sharded over several numbers of ranks.
struct Candidate {
  MeshShape shape;
  bool isUnsharded = false;
  bool isCompiled = false;
  std::vector<Alternative> results = {};

  /// Smaller is better.
  std::pair<double, int64_t> standing() const {
    std::pair<double, int64_t> best(HUGE_VAL, INT64_MAX);
    for (const Alternative &each : results)
      if (each.peakBytes > 0)
        best = std::min(best, {each.fits() ? each.seconds : HUGE_VAL, each.peakBytes});
    return best;
  }
};

SmallVector<int64_t> divisorsOf(int64_t number) {
  return llvm::filter_to_vector(llvm::seq_inclusive<int64_t>(1, number),
                                [&](int64_t divisor) { return number % divisor == 0; });
}

/// Whether one axis has a prime factor more or less.
bool areNeighbours(const MeshShape &one, const MeshShape &other) {
  const auto [fewer, more] = std::minmax({one, other}, [](auto &a, auto &b) { return a.ranks() < b.ranks(); });
  return more.expert % fewer.expert == 0 && more.context % fewer.context == 0 && more.tensor % fewer.tensor == 0 &&
         divisorsOf(more.ranks() / fewer.ranks()).size() == 2;
}

/// Climbs from the data-parallel mesh to ever better neighbours, and then goes on as far as its effort allows.
class MeshChooser {
public:
  MeshChooser(ModuleOp model, ModelReader read, const PipelineOptions &options, const Setting &setting, int64_t budget)
      : read(read), options(options), setting(setting), budgetBytes(budget),
        choosesReplicas(options.strategy == Strategy::FullShard) {
    bool hasExperts = false;
    model.walk([&](compute::CallOp call) {
      hasExperts |= isa<compute::GroupedMatmulOp>(*call);
      ++calls;
    });
    const int64_t ranks = maxShards();
    for (const int64_t expert : divisorsOf(hasExperts ? ranks : 1))
      for (const int64_t context : divisorsOf(ranks / expert))
        for (const int64_t tensor : divisorsOf(ranks / expert / context))
          candidates.push_back({{expert, context, tensor}});
  }

  std::vector<Alternative> run() {
    compileAll(withNeighbours(candidates.front()));
    while (true) {
      SmallVector<Candidate *> order = llvm::filter_to_vector(llvm::make_pointer_range(candidates),
                                                              [](const Candidate *each) { return each->isCompiled; });
      std::ranges::stable_sort(order, {}, &Candidate::standing);
      const bool hasEffortLeft = calls * std::ssize(order) < kCallsToCompare;
      auto *next = llvm::find_if(order, [&](Candidate *each) { return !withNeighbours(*each).empty(); });
      if (next == order.end() || (next != order.begin() && !hasEffortLeft))
        break;
      compileAll(withNeighbours(**next));
    }
    // Without shards there is nothing to gather, so that is another program.
    if (const Alternative &sharded = candidates.front().results.back(); choosesReplicas && options.worldSize > 1 &&
                                                                        options.offloadTo.empty() && sharded.fits() &&
                                                                        divisorsOf(sharded.shards).size() == 2)
      compileAll({&candidates.emplace_back(Candidate{{}, /*isUnsharded=*/true})});

    std::vector<Alternative> alternatives;
    for (const Candidate &each : candidates)
      llvm::append_range(alternatives, each.results);
    planner::rank(alternatives, options.worldSize);
    return alternatives;
  }

private:
  int64_t maxShards() const { return options.shardSize != 0 ? options.shardSize : options.worldSize; }

  /// The candidate and its neighbours, as far as they have not been compiled.
  SmallVector<Candidate *> withNeighbours(const Candidate &centre) {
    return llvm::filter_to_vector(llvm::make_pointer_range(candidates), [&](const Candidate *each) {
      return !each->isCompiled && (each == &centre || areNeighbours(each->shape, centre.shape));
    });
  }

  void compileAll(ArrayRef<Candidate *> round) {
    planner::Limits limits{budgetBytes};
    for (const Candidate &each : candidates)
      limits.seconds = std::min(limits.seconds, each.standing().first);
    llvm::DefaultThreadPool threads(
        llvm::hardware_concurrency(std::min(kMaxChoosingThreads, llvm::hardware_concurrency().compute_thread_count())));
    for (Candidate *candidate : round) {
      threads.async([this, candidate, limits] {
        candidate->isCompiled = true;
        if (llvm::Error error = compile(*candidate, limits))
          candidate->results = {{.mesh = candidate->shape.format(),
                                 .meshRanks = candidate->shape.ranks(),
                                 .shards = maxShards(),
                                 .verdict = llvm::toString(std::move(error))}};
      });
    }
    threads.wait();
  }

  llvm::Error compile(Candidate &candidate, planner::Limits limits) const {
    PipelineOptions own = options;
    own.mesh = candidate.shape.format();
    own.strategy = candidate.isUnsharded ? Strategy::NoShard : own.strategy;
    MLIRContext context(MLIRContext::Threading::DISABLED);
    std::string complaint;
    const ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
        complaint = diagnostic.str();
    });
    OwningOpRef<ModuleOp> module = read(context);
    PassManager passes(&context);
    // The program that is chosen is verified when it is compiled.
    passes.enableVerifier(false);
    if (llvm::Error error = buildPipeline(passes, own, Extent::BeforePlanning))
      return error;
    if (!module || failed(passes.run(*module)))
      return llvm::createStringError(complaint);

    llvm::Expected<Step> step = Step::read(*module, setting);
    if (!step)
      return step.takeError();
    llvm::Expected<planner::Space> space = findSpace(*step, planOptionsOf(own), setting);
    if (!space)
      return space.takeError();
    // Fewer shards take more memory, and move less between the hosts. The search ends where that stops to pay.
    const int64_t ranks = candidate.shape.ranks();
    for (const int64_t replicas : divisorsOf(step->graph.shards)) {
      const int64_t shards = step->graph.shards / replicas;
      if (replicas > 1 && (!choosesReplicas || shards % ranks != 0 || shards == 1))
        continue;
      Alternative &result = candidate.results.emplace_back(Alternative{own.mesh, ranks, shards});
      planner::estimate(step->graph, setting.machine, *space, limits, result);
      if (!result.fits() || (result.repeatSeconds > 0 && result.seconds > candidate.standing().first))
        break;
    }
    return llvm::Error::success();
  }

  ModelReader read;
  const PipelineOptions &options;
  const Setting &setting;
  int64_t budgetBytes;
  bool choosesReplicas;
  int64_t calls = 0;
  std::vector<Candidate> candidates;
};

} // namespace

llvm::Expected<std::vector<Alternative>> chooseMesh(ModuleOp model, ModelReader read, PipelineOptions &options) {
  options.mesh = "";
  // There the axes only trade time for memory, and no budget says how much there is.
  if (options.splitBackward || options.worldSize < 1 || options.worldSize > fsdp::MeshOp::kMaxRanks ||
      options.shardSize < 0 || options.shardSize > options.worldSize)
    return std::vector<Alternative>();
  llvm::Expected<Setting> setting = Setting::parse(planOptionsOf(options), options.target == "cuda");
  if (!setting)
    return setting.takeError();
  if (options.memoryBudget.empty())
    options.memoryBudget = std::to_string(setting->machine.memoryBytes);
  llvm::Expected<int64_t> budget = planner::parseBytes(options.memoryBudget, "the memory budget");
  if (!budget)
    return budget.takeError();

  // If nothing fits or compiles, the first is the nearest, and compiling it gives the error in full.
  std::vector<Alternative> alternatives = MeshChooser(model, read, options, *setting, *budget).run();
  options.mesh = alternatives.front().mesh;
  if (options.strategy == Strategy::FullShard && alternatives.front().shards < options.worldSize) {
    options.strategy = Strategy::HybridShard;
    options.shardSize = alternatives.front().shards;
  }
  return alternatives;
}

} // namespace fsdpc
