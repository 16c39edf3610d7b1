#include "passes/lower/Manifest.h"

#include "dialects/compute/Bounds.h"
#include "fsdpc/program_abi.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Trained.h"
#include "schema/Json.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace fsdpc {
namespace {

std::optional<int64_t> optionalInteger(IntegerAttr integer) {
  return integer ? std::optional(integer.getInt()) : std::nullopt;
}

schema::TokenRole roleOf(fsdp::InputOp input) {
  const auto role = input.getRole();
  return llvm::StringSwitch<schema::TokenRole>(role ? fsdp::stringifyTokenRole(*role) : "")
      .Case("tokens", schema::TokenRole::Tokens)
      .Case("next_tokens", schema::TokenRole::NextTokens)
      .Case("ones", schema::TokenRole::Ones)
      .Default(schema::TokenRole::None);
}

/// "file:line (in module)", as far as it is known.
std::string describe(Location loc) {
  auto line = loc->findInstanceOf<FileLineColLoc>();
  const std::string place = line ? (line.getFilename().getValue() + ":" + Twine(line.getLine())).str() : "the model";
  auto name = dyn_cast<NameLoc>(loc);
  return name ? place + " (in " + name.getName().str() + ")" : place;
}

template <typename OpT> schema::TensorInfo describeTensor(OpT op) {
  std::vector names{op.getSymName().str()};
  if (const ArrayAttr aliases = op.getAliasesAttr())
    for (const StringRef alias : aliases.getAsValueRange<StringAttr>())
      names.push_back(alias.str());
  const auto shape = op.getType().getShape();
  return {names, Manifest::dtypeOf(op.getType().getElementType()), schema::Shape(shape.begin(), shape.end()),
          op.getFrozenModel().value_or("").str()};
}

schema::Setting describeSetting(Attribute value) {
  if (auto truth = dyn_cast<BoolAttr>(value))
    return truth.getValue();
  if (auto real = dyn_cast<FloatAttr>(value))
    return real.getValueAsDouble();
  if (auto integer = dyn_cast<IntegerAttr>(value))
    return integer.getInt();
  auto string = dyn_cast<StringAttr>(value);
  return string ? schema::Setting(string.str()) : schema::Setting();
}

schema::StepSettings describeSettings(ModuleOp module) {
  schema::StepSettings settings;
  for (const fsdp::Group &group : fsdp::getGroups(module)) {
    schema::GroupSettings &described = settings.groups.emplace_back();
    described.algorithm = group.algorithm;
    for (const NamedAttribute setting : group.settings)
      described.values[setting.getName().str()] = describeSetting(setting.getValue());
  }
  if (auto guard = fsdp::findDeclaration<fsdp::GuardOp>(module)) {
    if (const FloatAttr norm = guard.getMaxGradNormAttr())
      settings.guard.maxGradNorm = norm.getValueAsDouble();
    settings.guard.skipNonfinite = guard.getSkipNonfinite();
  }
  return settings;
}

/// Ranks compare this before a step. Source locations are not part of it.
std::string hashOf(ModuleOp module) {
  std::string printed;
  llvm::raw_string_ostream stream(printed);
  module.print(stream, OpPrintingFlags().assumeVerified().enableDebugInfo(false));
  return llvm::utohexstr(llvm::xxh3_64bits(printed));
}

/// The same of what ranks must share whose models compute differently, as those that know their rank do: the state,
/// the update, and the collectives with their sizes. Empty for a program without a collective of the model's.
std::string protocolOf(ModuleOp module) {
  if (!module.walk([](fsdp::ExchangeOp) { return WalkResult::interrupt(); }).wasInterrupted())
    return "";
  std::string printed;
  llvm::raw_string_ostream stream(printed);
  module.walk([&](Operation *op) {
    if (auto gradient = dyn_cast<fsdp::GradientOp>(op))
      stream << gradient.getParameter() << gradient.getCondition().has_value();
    if (isa<fsdp::Asynchronous, fsdp::AllowUpdatesOp, fsdp::TallyOp, fsdp::ReportOp, fsdp::MeshOp, fsdp::ParameterOp,
            fsdp::SegmentOp, fsdp::StateOp, fsdp::OptimizerOp>(op) ||
        op->getParentOfType<fsdp::RuleOp>()) {
      NamedAttrList attributes(op->getAttrDictionary());
      attributes.erase("offsets");
      stream << op->getName() << attributes.getDictionary(op->getContext());
      llvm::interleaveComma(op->getOperandTypes(), stream);
    }
  });
  return llvm::utohexstr(llvm::xxh3_64bits(printed));
}

} // namespace

schema::Dtype Manifest::dtypeOf(Type elementType) {
  return schema::findDtype(&schema::DtypeInfo::name, compute::getDtypeName(elementType))->dtype;
}

schema::Split Manifest::splitOf(int64_t elements, ArrayRef<int64_t> split) {
  if (split.size() == fsdp::kSlabSplit)
    return {elements, split[0], split[1], split[2], split[3], split[4]};
  return split.empty() ? schema::Split{elements} : schema::Split{elements, split[0], split[1]};
}

Manifest::Manifest(ModuleOp module, int64_t firstStep, StringRef cpuArch) {
  auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module);
  const auto sizeOf = [&](StringRef axis) { return static_cast<int>(mesh.getSize(axis)); };
  root.mesh = {static_cast<int>(mesh.getRanks()), static_cast<int>(mesh.getShards()), mesh.getResident(),
               sizeOf(fsdp::kExpertAxis),         sizeOf(fsdp::kContextAxis),         sizeOf(fsdp::kTensorAxis)};
  root.hash = hashOf(module);
  root.protocol = protocolOf(module);
  root.firstStep = firstStep;
  for (auto dim : module.getOps<compute::DimOp>()) {
    addSize(getAffineSymbolExpr(dim.getNumber(), module.getContext()));
    root.dims.push_back({dim.getLowAttr().getInt(), dim.getHighAttr().getInt(), dim.getReason().value_or("").str(),
                         dim.getComputed(), optionalInteger(dim.getStepAttr()).value_or(1), dim.isDerived()});
    if (const std::optional<schema::Axis> axis = fsdp::axisNamed(dim.getAxis().value_or("")))
      root.dims.back().rankStride = root.mesh.strideOf(*axis);
  }
  for (auto input : module.getOps<fsdp::InputOp>()) {
    inputNumbers[input.getKeyAttr()] = std::ssize(root.inputs);
    root.inputs.push_back({input.getKey().str(), dtypeOf(input.getType().getElementType()),
                           encodeSizes(input.getType().getSizes()), optionalInteger(input.getIndexLimitAttr()),
                           optionalInteger(input.getIgnoredIndexAttr()), roleOf(input)});
  }
  for (auto function : fsdp::findEntryFunctions(module))
    describeFunction(function);
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    root.arenaBytes = std::max(root.arenaBytes, static_cast<int64_t>(function.getArenaBytes().value_or(0)));
    root.isEvaluation |= function.getEvaluation();
  }
  for (auto attachment : module.getOps<fsdp::AttachmentOp>())
    root.attachments[attachment.getName().str()] = attachment.getContents();
  root.settings = describeSettings(module);
  for (auto source : module.getOps<fsdp::SourceOp>())
    for (auto [key, start] : llvm::zip_equal(source.getKeys().getAsValueRange<StringAttr>(), source.getStarts()))
      root.sources[source.getTensor().str()].emplace_back(key, start);
  root.precision = fsdp::nameOf(fsdp::getDefaultPrecision(module));
  auto target = module->getAttrOfType<StringAttr>(kTargetAttribute);
  root.target = target ? target.str() : "cpu";
  root.cudaArch = optionalInteger(module->getAttrOfType<IntegerAttr>(kCudaArchAttribute)).value_or(0);
  if (ModuleOp nested = findKernels(module))
    for (auto kernel : nested.getOps<SymbolOpInterface>())
      kernels.push_back(kernel.getName());
  root.kernels = {kernels.begin(), kernels.end()};
  root.cpuArch = kernels.empty() || (targetsCuda(module) && !updatesOnHost(module)) ? "" : cpuArch;
  root.updatesEarly = module.walk([](fsdp::AllowUpdatesOp) { return WalkResult::interrupt(); }).wasInterrupted();
  module.walk([&](fsdp::WriteCountsOp write) { root.counts = write.getValue().getType().getNumElements(); });
  if (auto indivisible = fsdp::findDeclaration<fsdp::IndivisibleOp>(module))
    root.indivisible = indivisible.getReason();
  root.keptBytes = findKeptBytes(module);
  if (auto budget = fsdp::findDeclaration<fsdp::BudgetOp>(module))
    root.budget = {static_cast<int64_t>(budget.getBytes()), static_cast<int64_t>(budget.getFixedBytes()),
                   static_cast<int64_t>(budget.getWorkspaceBytes()), budget.getWithGradients()};
  root.offloading.hostArenaBytes = findSpilledBytes(module, fsdp::Space::Host);
  root.offloading.diskArenaBytes = findSpilledBytes(module, fsdp::Space::Disk);
  if (auto folder = module->getAttrOfType<StringAttr>(kOffloadFolderAttribute))
    root.offloading.folder = folder.str();
  describeStorage(module);
}

void Manifest::describeFunction(fsdp::FuncOp function) {
  const compute::Bounds bounds = function.getBounds();
  const auto describeValues = [&](TypeRange types) {
    std::vector<schema::ValueInfo> values;
    for (auto [type, number] : llvm::zip_equal(types, encodeTypes(types)))
      values.push_back({"", number, planner::aligned(bounds.getMaxBytes(cast<compute::TensorType>(type)).value_or(0))});
    return values;
  };
  root.functions.push_back({function.getName().str(), describeValues(function.getBody()->getArgumentTypes()),
                            describeValues(function.getReturned().getTypes())});
  for (auto end : function.getOps<fsdp::ReturnOp>())
    for (auto [name, result] : llvm::zip(end.getNames().getAsValueRange<StringAttr>(), root.functions.back().results))
      result.name = name;
}

void Manifest::describeStorage(ModuleOp module) {
  for (auto segment : module.getOps<fsdp::SegmentOp>()) {
    symbolNumbers[segment.getSymNameAttr()] = std::ssize(root.segments);
    segmentNames.insert(segment.getSymNameAttr());
    const std::optional<schema::Axis> slabAxis = fsdp::axisNamed(segment.getSlabAxis().value_or(""));
    root.segments.push_back({segment.getSymName().str(), dtypeOf(segment.getType().getElementType()),
                             segment.getType().getNumElements() * (slabAxis ? root.mesh.sizeOf(*slabAxis) : 1),
                             segment.getRounded(), slabAxis});
    root.offloading.places.push_back({static_cast<schema::Space>(segment.getWeightsIn()),
                                      static_cast<schema::Space>(segment.getGradientIn()),
                                      static_cast<schema::Space>(segment.getStateIn()), segment.getUpdatesOnHost()});
  }

  DenseSet<fsdp::ParameterOp> trained;
  trained.insert_range(findTrained(module));
  const Layout layout(module);
  for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
    symbolNumbers[parameter.getSymNameAttr()] = std::ssize(root.parameters);
    Layout::Place place = layout.lookup(parameter.getSymNameAttr());
    root.parameters.push_back(
        {describeTensor(parameter), static_cast<size_t>(symbolNumbers.lookup(place.segment.getSymNameAttr())),
         place.offsetElements, optionalInteger(parameter.getGroupAttr()), trained.contains(parameter)});
    if (const std::optional<compute::TensorType> type = parameter.getDequantizedType()) {
      const SmallVector<int64_t> shape = type->getShape();
      root.parameters.back().quantized = {
          parameter.getQuantizedAttr().str(), dtypeOf(type->getElementType()), {shape.begin(), shape.end()}};
    }
  }

  module.walk([&](fsdp::GradientOp gradient) {
    root.parameters[numberOf(gradient.getParameterAttr())].usedIf = encodeCondition(gradient.getConditionAttr());
  });

  for (auto state : module.getOps<fsdp::StateOp>()) {
    symbolNumbers[state.getSymNameAttr()] = std::ssize(root.states);
    stateNames.insert(state.getSymNameAttr());
    const SmallVector<int64_t> shape = state.getType().getShape();
    root.states.push_back({state.getKey().str(), static_cast<size_t>(numberOf(state.getParameterAttr())),
                           dtypeOf(state.getType().getElementType()), schema::Shape(shape.begin(), shape.end()),
                           state.getOnHost(), state.getNumber(),
                           splitOf(state.getOnHost() ? 0 : state.getType().getNumElements(),
                                   state.getSplit().value_or(ArrayRef<int64_t>()))});
  }

  DenseSet<StringAttr> written;
  module.walk([&](fsdp::WriteBufferOp write) { written.insert(write.getBufferAttr().getAttr()); });
  for (auto buffer : module.getOps<fsdp::BufferOp>()) {
    symbolNumbers[buffer.getSymNameAttr()] = std::ssize(root.buffers);
    root.buffers.push_back(
        {describeTensor(buffer), buffer.getConstant(), written.contains(buffer.getSymNameAttr()), std::nullopt});
    if (const StringAttr value = buffer.getValueAttr()) {
      root.buffers.back().valueOffset = std::ssize(constants);
      constants += llvm::fromHex(value.getValue().drop_front(2));
    }
  }
}

std::pair<int64_t, int64_t> Manifest::locate(FlatSymbolRefAttr tensor, fsdp::Slot slot) const {
  const int64_t number = numberOf(tensor);
  if (stateNames.contains(tensor.getAttr()))
    return {root.states[number].parameter, number};
  return {number, numberOf(slot)};
}

int64_t Manifest::numberOf(fsdp::Slot slot) {
  if (slot == fsdp::Slot::Weights)
    return FSDPC_SLOT_WEIGHTS;
  return slot == fsdp::Slot::Gradient ? FSDPC_SLOT_GRADIENT : FSDPC_SLOT_ROUNDED;
}

void Manifest::addModeSet(fsdp::Modes modes) {
  if (!llvm::is_contained(root.modeSets, static_cast<int64_t>(modes)))
    root.modeSets.push_back(static_cast<int64_t>(modes));
}

int64_t Manifest::addSize(AffineExpr size) {
  const auto [entry, isNew] = sizeNumbers.try_emplace(size, sizes.size());
  if (isNew)
    sizes.push_back(size);
  return entry->second;
}

int64_t Manifest::addReport(StringRef name) {
  const auto number = llvm::find(root.reports, name) - root.reports.begin();
  if (number == std::ssize(root.reports))
    root.reports.push_back(name.str());
  return number;
}

int64_t Manifest::addSite(compute::CallOp call, bool servesOthers) {
  root.sites.push_back({call.getCallee().str(), encodeArguments(call.getArguments()),
                        encodeTypes(call.getInputs().getTypes()), encodeTypes(call.getResultTypes()),
                        optionalInteger(call.getRandomKeyAttr()), describe(call.getLoc()),
                        call.getBinds().value_or(ArrayRef<int64_t>()).vec(), encodeCondition(call.getConditionAttr()),
                        encodeCondition(call->getAttrOfType<compute::SizeAttr>(kRandomOffsetAttribute)), servesOthers});
  return std::ssize(root.sites) - 1;
}

std::optional<schema::Size> Manifest::encodeCondition(compute::SizeAttr condition) {
  return condition ? std::optional(schema::Size::ofEntry(addSize(condition.getExpr()))) : std::nullopt;
}

schema::Size Manifest::encodeSize(AffineExpr size) {
  auto constant = dyn_cast<AffineConstantExpr>(size);
  return constant ? schema::Size{constant.getValue()} : schema::Size::ofEntry(addSize(size));
}

std::vector<schema::Size> Manifest::encodeSizes(ArrayRef<AffineExpr> list) {
  std::vector<schema::Size> encoded;
  for (const AffineExpr size : list)
    encoded.push_back(encodeSize(size));
  return encoded;
}

std::vector<size_t> Manifest::encodeTypes(TypeRange list) {
  std::vector<size_t> numbers;
  for (const Type type : list) {
    auto [entry, isNew] = typeNumbers.try_emplace(type, root.types.size());
    numbers.push_back(entry->second);
    if (auto tensor = cast<compute::TensorType>(type); isNew)
      root.types.push_back(
          {dtypeOf(tensor.getElementType()), encodeSizes(tensor.getSizes()), encodeSizes(tensor.getStrides())});
  }
  return numbers;
}

std::vector<schema::Argument> Manifest::encodeArguments(ArrayAttr list) {
  std::vector<schema::Argument> items;
  for (const Attribute item : list)
    items.push_back(encodeArgument(item));
  return items;
}

schema::Argument Manifest::encodeArgument(Attribute argument) {
  if (auto list = dyn_cast<ArrayAttr>(argument))
    return {encodeArguments(list)};
  if (isa<compute::OperandAttr>(argument))
    return {schema::Argument::Input{}};
  if (auto size = dyn_cast<compute::SizeAttr>(argument))
    return {schema::Size::ofEntry(addSize(size.getExpr()))};
  if (auto real = dyn_cast<FloatAttr>(argument))
    return {real.getValueAsDouble()};
  if (auto dtype = dyn_cast<TypeAttr>(argument))
    return {dtypeOf(dtype.getValue())};
  if (auto string = dyn_cast<StringAttr>(argument))
    return {string.str()};
  if (auto truth = dyn_cast<BoolAttr>(argument))
    return {truth.getValue()};
  if (auto integer = dyn_cast<IntegerAttr>(argument))
    return {integer.getInt()};
  return {schema::Argument::None{}};
}

std::string Manifest::finish() {
  root.sizeCount = sizes.size();
  return schema::printJson(root);
}

} // namespace fsdpc
