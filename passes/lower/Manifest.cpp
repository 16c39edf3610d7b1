#include "passes/lower/Manifest.h"

#include "dialects/compute/Bounds.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Trained.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
namespace json = llvm::json;

namespace fsdpc {
namespace {

std::string text(StringRef bytes) { return json::isUTF8(bytes) ? bytes.str() : json::fixUTF8(bytes); }

json::Value integerOrNull(IntegerAttr integer) {
  return integer ? json::Value(integer.getInt()) : json::Value(nullptr);
}

/// "file:line (in module)", as far as it is known.
std::string describe(Location loc) {
  auto line = loc->findInstanceOf<FileLineColLoc>();
  const std::string place = line ? (line.getFilename().getValue() + ":" + Twine(line.getLine())).str() : "the model";
  auto name = dyn_cast<NameLoc>(loc);
  return text(name ? place + " (in " + name.getName().str() + ")" : place);
}

template <typename OpT> json::Object describeTensor(OpT op) {
  json::Array names{text(op.getSymName())};
  if (const ArrayAttr aliases = op.getAliasesAttr())
    for (const StringRef alias : aliases.getAsValueRange<StringAttr>())
      names.push_back(text(alias));
  return json::Object{{"names", std::move(names)},
                      {"frozen_model", text(op.getFrozenModel().value_or(""))},
                      {"dtype", compute::getDtypeName(op.getType().getElementType())},
                      {"shape", json::Array(op.getType().getShape())}};
}

json::Value describeSetting(Attribute value) {
  if (auto truth = dyn_cast<BoolAttr>(value))
    return truth.getValue();
  if (auto real = dyn_cast<FloatAttr>(value))
    return real.getValueAsDouble();
  auto string = dyn_cast<StringAttr>(value);
  return string ? text(string.getValue()) : integerOrNull(dyn_cast<IntegerAttr>(value));
}

json::Object describeSettings(ModuleOp module) {
  json::Array groups;
  for (const fsdp::Group &group : fsdp::getGroups(module)) {
    json::Object settings{{"algorithm", fsdp::stringifyAlgorithm(group.algorithm)}};
    for (const NamedAttribute setting : group.settings)
      settings[setting.getName().str()] = describeSetting(setting.getValue());
    groups.push_back(std::move(settings));
  }
  auto guard = fsdp::findDeclaration<fsdp::GuardOp>(module);
  return json::Object{
      {"groups", std::move(groups)},
      {"max_grad_norm", guard && guard.getMaxGradNorm() ? describeSetting(guard.getMaxGradNormAttr()) : nullptr},
      {"skip_nonfinite", guard && guard.getSkipNonfinite()}};
}

/// Ranks compare this before a step. Source locations are not part of it.
std::string hashOf(ModuleOp module) {
  std::string printed;
  llvm::raw_string_ostream stream(printed);
  module.print(stream, OpPrintingFlags().assumeVerified().enableDebugInfo(false));
  return llvm::utohexstr(llvm::xxh3_64bits(printed));
}

} // namespace

Manifest::Manifest(ModuleOp module, int64_t firstStep, StringRef cpuArch) {
  json::Array dims;
  for (auto dim : module.getOps<compute::DimOp>()) {
    addSize(getAffineSymbolExpr(dim.getNumber(), module.getContext()));
    dims.push_back(
        json::Object{{"low", dim.getLow()}, {"high", dim.getHigh()}, {"reason", text(dim.getReason().value_or(""))}});
  }
  json::Array inputs;
  for (auto input : module.getOps<fsdp::InputOp>()) {
    inputNumbers[input.getKeyAttr()] = static_cast<int64_t>(inputs.size());
    const auto role = input.getRole();
    inputs.push_back(json::Object{{"key", text(input.getKey())},
                                  {"dtype", compute::getDtypeName(input.getType().getElementType())},
                                  {"sizes", encodeSizes(input.getType().getSizes())},
                                  {"index_limit", integerOrNull(input.getIndexLimitAttr())},
                                  {"ignored_index", integerOrNull(input.getIgnoredIndexAttr())},
                                  {"role", role ? fsdp::stringifyTokenRole(*role) : ""}});
  }
  json::Array functions;
  uint64_t arenaBytes = 0;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    functions.push_back(text(function.getName()));
    arenaBytes = std::max(arenaBytes, function.getArenaBytes().value_or(0));
  }
  json::Object attachments;
  for (auto attachment : module.getOps<fsdp::AttachmentOp>())
    attachments[text(attachment.getName())] = text(attachment.getContents());
  auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module);
  root = json::Object{{"hash", hashOf(module)},           {"first_step", firstStep},
                      {"world_size", mesh.getRanks()},    {"shards", mesh.getShards()},
                      {"resident", mesh.getResident()},   {"attachments", std::move(attachments)},
                      {"arena_bytes", arenaBytes},        {"dims", std::move(dims)},
                      {"inputs", std::move(inputs)},      {"settings", describeSettings(module)},
                      {"functions", std::move(functions)}};
  json::Object sources;
  for (auto source : module.getOps<fsdp::SourceOp>()) {
    json::Array parts;
    for (auto [key, start] : llvm::zip_equal(source.getKeys().getAsValueRange<StringAttr>(), source.getStarts()))
      parts.push_back(json::Array{text(key), start});
    sources[text(source.getTensor())] = std::move(parts);
  }
  root["sources"] = std::move(sources);
  root["evaluation"] =
      llvm::any_of(module.getOps<fsdp::FuncOp>(), [](fsdp::FuncOp each) { return each.getEvaluation(); });
  root["precision"] = fsdp::nameOf(fsdp::getDefaultPrecision(module));
  auto target = module->getAttrOfType<StringAttr>(kTargetAttribute);
  auto arch = module->getAttrOfType<IntegerAttr>(kCudaArchAttribute);
  root["target"] = target ? text(target.getValue()) : "cpu";
  root["cuda_arch"] = arch ? arch.getInt() : 0;
  if (ModuleOp nested = findKernels(module))
    for (auto kernel : nested.getOps<SymbolOpInterface>())
      kernels.push_back(kernel.getName());
  root["kernels"] = json::Array(kernels);
  root["cpu_arch"] = kernels.empty() || targetsCuda(module) ? "" : cpuArch.str();
  root["updates_early"] = module.walk([](fsdp::AllowUpdatesOp) { return WalkResult::interrupt(); }).wasInterrupted();
  root["counts"] = 0;
  module.walk([&](fsdp::WriteCountsOp write) { root["counts"] = write.getValue().getType().getNumElements(); });
  auto indivisible = fsdp::findDeclaration<fsdp::IndivisibleOp>(module);
  root["indivisible"] = text(indivisible ? indivisible.getReason() : "");
  root["kept_bytes"] = findKeptBytes(module);
  if (auto budget = fsdp::findDeclaration<fsdp::BudgetOp>(module))
    root["budget"] = json::Object{{"bytes", budget.getBytes()},
                                  {"fixed_bytes", budget.getFixedBytes()},
                                  {"workspace_bytes", budget.getWorkspaceBytes()},
                                  {"has_gradients", budget.getWithGradients()}};
  describeStorage(module);
  describeTables(module);
}

void Manifest::describeTables(ModuleOp module) {
  const compute::Bounds bounds(module);
  std::vector<int64_t> bytes;
  std::vector<int64_t> watched;
  module.walk([&](fsdp::TableOp table) {
    bytes.resize(std::max<size_t>(bytes.size(), table.getNumber() + 1));
    bytes[table.getNumber()] = std::max(bytes[table.getNumber()], bounds.getMaxBytes(table.getType()).value_or(0));
  });
  module.walk([&](fsdp::ReadBufferOp read) {
    if (read->getParentOfType<fsdp::FuncOp>().getName() == "tables")
      watched.push_back(numberOf(read.getBufferAttr()));
  });
  root["table_bytes"] = json::Array(bytes);
  root["table_buffers"] = json::Array(watched);
}

void Manifest::describeStorage(ModuleOp module) {
  json::Array segments;
  for (auto segment : module.getOps<fsdp::SegmentOp>()) {
    symbolNumbers[segment.getSymNameAttr()] = static_cast<int64_t>(segments.size());
    segments.push_back(json::Object{{"name", text(segment.getSymName())},
                                    {"dtype", compute::getDtypeName(segment.getType().getElementType())},
                                    {"elements", segment.getType().getNumElements()},
                                    {"rounded", segment.getRounded()}});
  }

  DenseSet<fsdp::ParameterOp> trained;
  trained.insert_range(findTrained(module));
  const Layout layout(module);
  json::Array parameters;
  for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
    symbolNumbers[parameter.getSymNameAttr()] = static_cast<int64_t>(parameters.size());
    Layout::Place place = layout.lookup(parameter.getSymNameAttr());
    json::Object entry = describeTensor(parameter);
    entry["segment"] = symbolNumbers.lookup(place.segment.getSymNameAttr());
    entry["offset"] = place.offsetElements;
    entry["group"] = integerOrNull(parameter.getGroupAttr());
    entry["trained"] = trained.contains(parameter);
    parameters.push_back(std::move(entry));
  }

  DenseSet<StringAttr> written;
  module.walk([&](fsdp::WriteBufferOp write) { written.insert(write.getBufferAttr().getAttr()); });
  json::Array buffers;
  for (auto buffer : module.getOps<fsdp::BufferOp>()) {
    symbolNumbers[buffer.getSymNameAttr()] = static_cast<int64_t>(buffers.size());
    json::Object entry = describeTensor(buffer);
    entry["constant"] = buffer.getConstant();
    entry["written"] = written.contains(buffer.getSymNameAttr());
    entry["value_offset"] = nullptr;
    if (const StringAttr value = buffer.getValueAttr()) {
      entry["value_offset"] = constants.size();
      constants += llvm::fromHex(value.getValue().drop_front(2));
    }
    buffers.push_back(std::move(entry));
  }
  root["segments"] = std::move(segments);
  root["parameters"] = std::move(parameters);
  root["buffers"] = std::move(buffers);
}

int64_t Manifest::addSize(AffineExpr size) {
  sizes.insert(size);
  return llvm::find(sizes, size) - sizes.begin();
}

int64_t Manifest::addReport(StringRef name) {
  const auto number = llvm::find(reports, json::Value(text(name))) - reports.begin();
  if (number == std::ssize(reports))
    reports.push_back(text(name));
  return number;
}

int64_t Manifest::addSite(compute::CallOp call) {
  sites.push_back(json::Object{{"operator", text(call.getCallee())},
                               {"arguments", encodeArgument(call.getArguments())},
                               {"inputs", encodeTypes(call.getInputs().getTypes())},
                               {"results", encodeTypes(call.getResultTypes())},
                               {"random_key", integerOrNull(call.getRandomKeyAttr())},
                               {"origin", describe(call.getLoc())}});
  return static_cast<int64_t>(sites.size()) - 1;
}

int64_t Manifest::encodeSize(AffineExpr size) {
  auto constant = dyn_cast<AffineConstantExpr>(size);
  return constant ? constant.getValue() : -1 - addSize(size);
}

json::Array Manifest::encodeSizes(ArrayRef<AffineExpr> list) {
  return json::Array(llvm::map_to_vector(list, [&](AffineExpr size) { return encodeSize(size); }));
}

json::Array Manifest::encodeTypes(TypeRange list) {
  json::Array numbers;
  for (const Type type : list) {
    auto [entry, isNew] = typeNumbers.try_emplace(type, types.size());
    numbers.push_back(entry->second);
    if (auto tensor = cast<compute::TensorType>(type); isNew)
      types.push_back(json::Object{{"dtype", compute::getDtypeName(tensor.getElementType())},
                                   {"sizes", encodeSizes(tensor.getSizes())},
                                   {"strides", encodeSizes(tensor.getStrides())}});
  }
  return numbers;
}

json::Value Manifest::encodeArgument(Attribute argument) {
  if (auto list = dyn_cast<ArrayAttr>(argument)) {
    json::Array items;
    for (const Attribute item : list)
      items.push_back(encodeArgument(item));
    return items;
  }
  if (isa<compute::OperandAttr>(argument))
    return json::Object{{"tensor", true}};
  if (auto size = dyn_cast<compute::SizeAttr>(argument))
    return json::Object{{"size", addSize(size.getExpr())}};
  // As bits, because JSON has no infinity or NaN.
  if (auto real = dyn_cast<FloatAttr>(argument))
    return json::Object{{"real", llvm::bit_cast<int64_t>(real.getValueAsDouble())}};
  if (auto dtype = dyn_cast<TypeAttr>(argument))
    return json::Object{{"dtype", compute::getDtypeName(dtype.getValue())}};
  if (auto string = dyn_cast<StringAttr>(argument))
    return text(string.getValue());
  if (auto truth = dyn_cast<BoolAttr>(argument))
    return truth.getValue();
  return integerOrNull(dyn_cast<IntegerAttr>(argument));
}

std::string Manifest::finish() {
  root["sites"] = std::move(sites);
  root["types"] = std::move(types);
  root["reports"] = std::move(reports);
  root["tally_count"] = tallies;
  root["size_count"] = sizes.size();
  std::string printed;
  llvm::raw_string_ostream(printed) << json::Value(std::move(root));
  return printed;
}

} // namespace fsdpc
