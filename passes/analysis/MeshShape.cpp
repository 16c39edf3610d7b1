#include "passes/analysis/MeshShape.h"

#include "dialects/fsdp/Fsdp.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr std::array<std::pair<StringRef, int64_t MeshShape::*>, 3> kChosenAxes = {
    {{fsdp::kTensorAxis, &MeshShape::tensor},
     {fsdp::kContextAxis, &MeshShape::context},
     {fsdp::kExpertAxis, &MeshShape::expert}}};

} // namespace

llvm::Expected<MeshShape> MeshShape::parse(StringRef text) {
  MeshShape shape;
  if (text.empty())
    return shape;
  llvm::StringSet<> seen;
  for (const StringRef item : llvm::split(text, ',')) {
    const StringRef name = item.split('=').first.trim();
    const auto *axis = llvm::find_if(kChosenAxes, [&](const auto &each) { return each.first == name; });
    if (axis == kChosenAxes.end())
      return llvm::createStringError("the mesh has no axis '" + name +
                                     "'; it is auto, or sizes for tensor, context and expert, as in "
                                     "tensor=2,context=2. The remaining ranks are data-parallel");
    int64_t &size = shape.*axis->second;
    if (item.split('=').second.trim().getAsInteger(10, size) || size < 1 || size > fsdp::MeshOp::kMaxRanks)
      return llvm::createStringError("the axis " + name + " needs a whole number of ranks from 1, not '" +
                                     item.split('=').second + "'");
    if (!seen.insert(name).second)
      return llvm::createStringError("the mesh names the axis " + name + " twice");
  }
  return shape;
}

std::string MeshShape::format() const {
  SmallVector<std::string> items;
  for (const auto &[name, size] : kChosenAxes)
    if (this->*size > 1)
      items.push_back((name + "=" + Twine(this->*size)).str());
  return llvm::join(items, ",");
}

} // namespace fsdpc
