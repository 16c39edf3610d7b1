#include "passes/shard/rules/Waves.h"

#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Calls.h"

#include <cmath>

using namespace mlir;

namespace fsdpc::rules {
namespace {

using Kind = Port::Kind;

int64_t elementsOf(Value tensor) { return compute::typeOf(tensor).getNumElements(); }

int64_t alignedBytesOf(Value tensor) {
  return planner::aligned(compute::Bounds().getMaxBytes(compute::typeOf(tensor)).value_or(0));
}

/// Of the whole tensors that an owner receives and hands out.
int64_t ownerBytesOf(const Application &application) {
  int64_t bytes = 0;
  for (const Stage &stage : application.rule->stages)
    for (const Port &port : stage.ports)
      bytes += port.kind == Kind::GatheredWhole || port.kind == Kind::ScatteredWhole ? alignedBytesOf(port.tensor) : 0;
  return bytes;
}

/// Up to a factor. It takes each call for work on a square matrix, whose time grows as the cube of its side.
double ownerCostOf(const StagedRule &rule) {
  double cost = 0;
  for (auto call : rule.graph.body().getOps<compute::CallOp>())
    if (rule.graph.placements.at(call).site == Site::Owner && call.getNumResults() > 0)
      cost += std::pow(static_cast<double>(elementsOf(call.getResult(0))), 1.5);
  return cost;
}

class WaveWriter {
public:
  WaveWriter(ImplicitLocOpBuilder &builder, const Layout &layout, ArrayRef<Application> wave, ValueRange arguments)
      : builder(builder), layout(layout), wave(wave), arguments(arguments), buffers(wave.size()) {
    for (const Application &application : wave)
      ownerPhase = std::max(ownerPhase, application.rule->graph.ownerPhase.value_or(0));
  }

  void write() {
    int lastPhase = 0;
    for (const Application &application : wave)
      lastPhase = std::max(lastPhase, application.rule->graph.lastPhase + delayOf(application));
    for (int phase = 0; phase <= lastPhase; ++phase) {
      const Value sums = providePartials(phase, /*isSum=*/true);
      const Value maxima = providePartials(phase, /*isSum=*/false);
      if (phase == ownerPhase)
        provideWholes(Kind::ScatteredWhole);
      forEachStage([&](size_t index, const Stage &stage) { invoke(index, stage); }, phase);
      allReduce(sums, phase, /*isSum=*/true);
      allReduce(maxima, phase, /*isSum=*/false);
      if (phase + 1 == ownerPhase) {
        provideWholes(Kind::GatheredWhole);
        transfer<fsdp::GatherOp>({Kind::GatheredPart}, Kind::GatheredWhole);
      } else if (phase == ownerPhase) {
        transfer<fsdp::ScatterOp>({Kind::ScatteredPart, Kind::Broadcast}, Kind::ScatteredWhole);
      }
    }
  }

private:
  using BufferKey = std::tuple<Kind, void *, std::optional<Domain>>;
  static BufferKey keyOf(const Port &port) { return {port.kind, port.tensor.getAsOpaquePointer(), port.domain}; }

  /// An application starts so many phases late, so that all owners work at the same time.
  int delayOf(const Application &application) const {
    return ownerPhase - application.rule->graph.ownerPhase.value_or(ownerPhase);
  }

  template <typename Visit> void forEachStage(Visit visit, std::optional<int> phase = std::nullopt) {
    for (const size_t index : llvm::seq(wave.size()))
      for (const Stage &stage : wave[index].rule->stages)
        if (!phase || stage.placement.phase + delayOf(wave[index]) == *phase)
          visit(index, stage);
  }

  Value viewAt(Value source, int64_t offsetElements, Type type) {
    const auto offset = builder.getAttr<compute::SizeAttr>(builder.getAffineConstantExpr(offsetElements));
    return compute::ViewOp::create(builder, type, source, offset).getResult();
  }

  /// Makes each partial result of a phase a view of `packed`, unless that is null. Returns the elements that they take.
  int64_t pack(Value packed, Kind kind, int phase, bool isSum) {
    int64_t elements = 0;
    const auto visit = [&](size_t index, const Stage &stage) {
      for (const Port &port : stage.ports) {
        if (port.kind != Kind::Partial ||
            (argumentOf(port.tensor.getDefiningOp<compute::CallOp>(), 4) == builder.getStringAttr("sum")) != isSum)
          continue;
        if (packed)
          buffers[index][keyOf({kind, port.tensor})] = viewAt(packed, elements, port.tensor.getType());
        // A GPU's kernels need addresses that are multiples of 16.
        elements += static_cast<int64_t>(llvm::alignTo(elementsOf(port.tensor), 2));
      }
    };
    forEachStage(visit, phase);
    return elements;
  }

  /// A rank without a part leaves the identity in its place. The result is null if the phase has no such reduction.
  Value providePartials(int phase, bool isSum) {
    const int64_t elements = pack(nullptr, Kind::Partial, phase, isSum);
    if (elements == 0)
      return nullptr;
    const Value packed = createCall(builder, builder.getLoc(), "aten.full",
                                    {builder.getI64ArrayAttr(elements), builder.getF64FloatAttr(isSum ? 0 : -HUGE_VAL),
                                     TypeAttr::get(builder.getF64Type())},
                                    compute::TensorType::get(builder.getF64Type(), {elements}))
                             .getResult(0);
    pack(packed, Kind::Partial, phase, isSum);
    return packed;
  }

  void allReduce(Value packed, int phase, bool isSum) {
    if (packed && layout.getMesh().getShards() > 1)
      packed = createAllReduce(builder, builder.getLoc(), packed, layout.getMesh().getStateAxes(), !isSum).getResult(0);
    pack(packed, Kind::Reduced, phase, isSum);
  }

  /// The owners' tensors share one scratch buffer, in which each rank has its own.
  void provideWholes(Kind kind) {
    SmallVector<std::tuple<size_t, Port, int64_t>, 0> places;
    DenseMap<int64_t, int64_t> bytesByRank;
    int64_t bytes = 0;
    forEachStage([&](size_t index, const Stage &stage) {
      for (const Port &port : stage.ports) {
        if (port.kind != kind)
          continue;
        int64_t &taken = bytesByRank[wave[index].owner];
        places.emplace_back(index, port, taken);
        bytes = std::max(bytes, taken += alignedBytesOf(port.tensor));
      }
    });
    if (places.empty())
      return;
    const Value scratch =
        fsdp::ScratchOp::create(builder, compute::TensorType::get(builder.getI8Type(), {bytes}), nullptr);
    for (const auto &[index, port, offsetBytes] : places)
      buffers[index][keyOf(port)] =
          viewAt(scratch, offsetBytes / compute::typeOf(port.tensor).getElementBytes(), flatTypeOf(port, nullptr));
  }

  template <typename OpT> void transfer(ArrayRef<Kind> partKinds, Kind wholeKind) {
    SmallVector<Value> parts;
    SmallVector<Value> wholes;
    SmallVector<int64_t> applications;
    SmallVector<int64_t> ranks;
    SmallVector<int64_t> splits;
    forEachStage([&](size_t index, const Stage &stage) {
      for (const Port &port : stage.ports) {
        if (!llvm::is_contained(partKinds, port.kind) || llvm::is_contained(parts, bufferOf(index, stage, port)))
          continue;
        parts.push_back(bufferOf(index, stage, port));
        wholes.push_back(buffers[index].at(keyOf({wholeKind, port.tensor})));
        applications.push_back(wave[index].number);
        ranks.push_back(wave[index].owner);
        const Layout::Split split = port.domain ? splitOf(layout, *port.domain, wave[index].members) : Layout::Split();
        const int64_t perBlock = port.domain ? elementsOf(port.tensor) / port.domain->blocks() : 0;
        splits.append(split.listed(perBlock, /*inFull=*/layout.getMesh().getAxes().size() > 2));
      }
    });
    if (parts.empty())
      return;
    auto collective = OpT::create(builder, fsdp::PendingType::get(builder.getContext(), {}), parts, wholes,
                                  applications, ranks, splits, fsdp::Stream::Compute);
    fsdp::WaitOp::create(builder, collective.getPending());
  }

  /// It has room for the largest part that `function` takes, or else for the whole tensor's storage.
  static compute::TensorType flatTypeOf(const Port &port, fsdp::FuncOp function) {
    const compute::TensorType type = compute::typeOf(port.tensor);
    const int64_t elements = port.domain
                                 ? function.getMaxPartAttr().getInt() * (type.getNumElements() / port.domain->blocks())
                                 : compute::Bounds().getMaxBytes(type).value_or(0) / type.getElementBytes();
    return compute::TensorType::get(type.getElementType(), {elements});
  }

  Value bufferOf(size_t index, const Stage &stage, const Port &port) {
    const Application &application = wave[index];
    const compute::TensorType type = flatTypeOf(port, stage.function);
    if (port.kind == Kind::Argument) {
      const unsigned number = cast<BlockArgument>(port.tensor).getArgNumber();
      return number == RuleGraph::kNumbers ? Value(fsdp::NumbersOp::create(builder, type, application.number))
                                           : arguments[number - 1];
    }
    Value &buffer = buffers[index][keyOf(port)];
    if (!buffer && port.kind == Kind::Stored) {
      const fsdp::Place place = port.tensor.getDefiningOp<fsdp::GetOp>().getPlace();
      auto name = cast<FlatSymbolRefAttr>(application.members[place.member]);
      if (place.slot == fsdp::Slot::State)
        name = FlatSymbolRefAttr::get(fsdp::StateOp::symbolFor(name, place.key));
      buffer = fsdp::ReadOp::create(builder, type, place.slot, name.getValue());
    }
    if (!buffer)
      buffer = fsdp::ScratchOp::create(builder, type, nullptr);
    return buffer;
  }

  void invoke(size_t index, const Stage &stage) {
    const Application &application = wave[index];
    const auto tensors =
        llvm::map_to_vector(stage.ports, [&](const Port &port) { return bufferOf(index, stage, port); });
    auto call = fsdp::InvokeOp::create(builder, fsdp::FuncOp(stage.function).getNameAttr(), tensors,
                                       builder.getI64IntegerAttr(application.number), nullptr, nullptr, nullptr);
    if (stage.placement.site == Site::Owner)
      call.setRank(application.owner);
    if (stage.placement.site == Site::Part) {
      const Layout::Split split = splitOf(layout, stage.placement.domain, application.members);
      SmallVector<int64_t> part = split.listed();
      part.insert(part.begin(), split.elements);
      call.setPart(part);
    }
  }

  ImplicitLocOpBuilder &builder;
  const Layout &layout;
  ArrayRef<Application> wave;
  ValueRange arguments;
  int ownerPhase = 0;
  /// For each application.
  std::vector<std::map<BufferKey, Value>> buffers;
};

} // namespace

Layout::Split splitOf(const Layout &layout, const Domain &domain, ArrayAttr members) {
  if (!domain.member)
    return layout.splitEvenly(domain.elements);
  return layout.splitOf(cast<FlatSymbolRefAttr>(members[*domain.member]), domain.elements)
      .inBlocksOf(domain.blockElements);
}

std::vector<std::vector<Application>> formWaves(std::vector<Application> applications, int64_t ranks,
                                                int64_t scratchBytes) {
  DenseMap<const StagedRule *, double> costs;
  for (const Application &application : applications)
    if (!costs.contains(application.rule))
      costs[application.rule] = ownerCostOf(*application.rule);
  llvm::stable_sort(applications,
                    [&](const Application &a, const Application &b) { return costs.at(a.rule) > costs.at(b.rule); });

  struct Load {
    double cost = 0;
    int64_t bytes = 0;
  };
  std::vector<std::vector<Application>> waves(1);
  std::vector<Load> loads;
  int64_t limitBytes = 0;
  for (Application &application : applications) {
    if (!application.rule->graph.ownerPhase) {
      waves.front().push_back(application);
      continue;
    }
    const int64_t bytes = ownerBytesOf(application);
    auto idlest = std::ranges::min_element(loads, {}, &Load::cost);
    if (loads.empty() || (idlest->bytes > 0 && idlest->bytes + bytes > limitBytes)) {
      waves.emplace_back();
      loads.assign(std::min(ranks, std::ssize(applications)), {});
      limitBytes = std::max(scratchBytes, bytes);
      idlest = loads.begin();
    }
    *idlest = {idlest->cost + costs.at(application.rule), idlest->bytes + bytes};
    application.owner = idlest - loads.begin();
    waves.back().push_back(application);
  }
  return waves;
}

void writeWave(ImplicitLocOpBuilder &builder, const Layout &layout, ArrayRef<Application> wave, ValueRange arguments) {
  WaveWriter(builder, layout, wave, arguments).write();
}

} // namespace fsdpc::rules
