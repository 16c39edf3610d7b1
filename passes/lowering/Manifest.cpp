#include "passes/lowering/Manifest.h"

#include "passes/analysis/Layout.h"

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
                      {"dtype", compute::getDtypeName(op.getType().getElementType())},
                      {"shape", json::Array(op.getType().getShape())}};
}

json::Array describeGroups(ModuleOp module) {
  json::Array groups;
  for (auto optimizer : module.getOps<fsdp::OptimizerOp>()) {
    for (auto group : optimizer.getGroups().getAsRange<DictionaryAttr>()) {
      json::Object settings;
      for (const StringRef name : fsdp::kGroupSettings)
        settings[name] = group.getAs<FloatAttr>(name).getValueAsDouble();
      groups.push_back(std::move(settings));
    }
  }
  return groups;
}

/// Ranks compare this before a step. Source locations are not part of it.
std::string hashOf(ModuleOp module) {
  std::string printed;
  llvm::raw_string_ostream stream(printed);
  module.print(stream, OpPrintingFlags().assumeVerified().enableDebugInfo(false));
  return llvm::utohexstr(llvm::xxh3_64bits(printed));
}

} // namespace

Manifest::Manifest(ModuleOp module, int64_t firstStep) {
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
  root = json::Object{
      {"hash", hashOf(module)},           {"first_step", firstStep},          {"world_size", mesh.getRanks()},
      {"shards", mesh.getShards()},       {"resident", mesh.getResident()},   {"attachments", std::move(attachments)},
      {"arena_bytes", arenaBytes},        {"dims", std::move(dims)},          {"inputs", std::move(inputs)},
      {"groups", describeGroups(module)}, {"functions", std::move(functions)}};
  describeStorage(module);
}

void Manifest::describeStorage(ModuleOp module) {
  json::Array segments;
  for (auto segment : module.getOps<fsdp::SegmentOp>()) {
    symbolNumbers[segment.getSymNameAttr()] = static_cast<int64_t>(segments.size());
    segments.push_back(json::Object{{"name", text(segment.getSymName())},
                                    {"dtype", compute::getDtypeName(segment.getType().getElementType())},
                                    {"elements", segment.getType().getNumElements()}});
  }

  DenseSet<StringAttr> trained;
  module.walk([&](fsdp::GradientOp gradient) { trained.insert(gradient.getParameterAttr().getAttr()); });
  const Layout layout(module);
  json::Array parameters;
  for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
    symbolNumbers[parameter.getSymNameAttr()] = static_cast<int64_t>(parameters.size());
    Layout::Place place = layout.lookup(parameter.getSymNameAttr());
    json::Object entry = describeTensor(parameter);
    entry["segment"] = symbolNumbers.lookup(place.segment.getSymNameAttr());
    entry["offset"] = place.offsetElements;
    entry["group"] = integerOrNull(parameter.getGroupAttr());
    entry["trained"] = !parameter.getFrozen() && trained.contains(parameter.getSymNameAttr());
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
  reports.push_back(text(name));
  return static_cast<int64_t>(reports.size()) - 1;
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
