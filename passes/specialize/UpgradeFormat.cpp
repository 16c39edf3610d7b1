// The migration of exports from before format version 4, which named one of four optimizers and held no rules.

#include "mlir/Parser/Parser.h"
#include "passes/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_UPGRADEFORMAT
#include "passes/Passes.h.inc"

namespace {

/// Builds the text of a rule's body for one parameter.
class RuleText {
public:
  explicit RuleText(compute::TensorType gradient) : gradient(gradient) {}

  /// A value's name, and its type.
  struct Named {
    std::string name;
    std::string type;
  };

  Named define(const Twine &op, const Twine &type) {
    Named result{"%" + std::to_string(count++), type.str()};
    line(result.name + " = " + op);
    return result;
  }
  void line(const Twine &op) { text += op.str() + "\n"; }

  std::string typeText(ArrayRef<int64_t> shape, StringRef dtype = "") const {
    return llvm::formatv("{0}[{1:$[, ]}]", dtype.empty() ? (gradient.getElementType().isF64() ? "f64" : "f32") : dtype,
                         llvm::make_range(shape.begin(), shape.end()));
  }
  std::string tensorType() const { return typeText(gradient.getShape()); }

  Named get(const Twine &what, const Twine &type) { return define("fsdp.get " + what + " : " + type, type); }
  Named tensor(const Twine &what) { return get(what, tensorType()); }
  Named setting(StringRef key) { return get("setting \"" + key + "\"", "f64"); }
  void set(const Twine &what, const Named &value) {
    line("fsdp.set " + what + " to " + value.name + " : " + value.type);
  }

  static std::string literal(double value) { return llvm::formatv("{0:e17}", value); }
  Named real(double value) { return define("arith.constant " + literal(value) + " : f64", "f64"); }
  Named host(const Twine &op, const Named &a, const Named &b) {
    return define(op + " " + a.name + ", " + b.name + " : f64", "f64");
  }
  Named oneMinus(const Named &number) { return host("arith.subf", real(1), number); }
  Named upload(const Named &number) {
    return define("fsdp.upload " + number.name + " : " + typeText({}), typeText({}));
  }

  Named call(StringRef op, ArrayRef<Named> inputs, const Twine &type, const Twine &moreArguments = "") {
    return define("compute.call \"aten." + op + "\"(" +
                      llvm::join(llvm::map_range(inputs, std::mem_fn(&Named::name)), ", ") + moreArguments + ") : (" +
                      llvm::join(llvm::map_range(inputs, std::mem_fn(&Named::type)), ", ") + ") -> " + type,
                  type);
  }
  Named apply(StringRef op, const Named &a, const Named &b) { return call((op + ".Tensor").str(), {a, b}, a.type); }
  Named times(const Named &tensor, const Named &number) { return apply("mul", tensor, upload(number)); }
  Named addTimes(const Named &base, const Named &tensor, const Named &number) {
    return apply("add", base, times(tensor, number));
  }
  Named lerp(const Named &from, const Named &to, const Named &share) {
    return addTimes(from, apply("sub", to, from), share);
  }
  Named view(const Named &source, const Twine &type) {
    return define("compute.view " + source.name + " : " + source.type + " -> " + type, type);
  }

  /// Weights that are not finite stay out of the gradient unless there is a decay.
  Named gradientWithDecay(const Named &weights) {
    const Named plain = tensor("gradient");
    const Named decay = upload(setting("weight_decay"));
    const Named isOn = call("ne.Scalar", decay, "i1[]", ", 0.0");
    return call("where.self", {isOn, apply("add", plain, apply("mul", weights, decay)), plain}, plain.type);
  }
  Named decayed(const Named &weights) {
    return times(weights, oneMinus(host("arith.mulf", setting("lr"), setting("weight_decay"))));
  }
  void descend(const Named &weights, const Named &direction, const Named &rate) {
    set("weights", apply("sub", weights, times(direction, rate)));
  }

  compute::TensorType gradient;
  std::string text;

private:
  int count = 0;
};

using Named = RuleText::Named;

std::string adamText(RuleText r, bool isDecoupled) {
  const Named weights = r.tensor("weights");
  const Named gradient = isDecoupled ? r.tensor("gradient") : r.gradientWithDecay(weights);
  const Named step = r.host("arith.addf", r.get("state \"step\"", "f64"), r.real(1));
  const auto correction = [&](StringRef beta) { return r.oneMinus(r.host("math.powf", r.setting(beta), step)); };
  const Named first = r.lerp(r.tensor("state \"exp_avg\""), gradient, r.oneMinus(r.setting("beta1")));
  const Named kept = r.times(r.tensor("state \"exp_avg_sq\""), r.setting("beta2"));
  const Named second =
      r.apply("add", kept, r.apply("mul", r.times(gradient, r.oneMinus(r.setting("beta2"))), gradient));
  const Named root = r.define("math.sqrt " + correction("beta2").name + " : f64", "f64");
  const Named scaled = r.times(r.call("sqrt", second, second.type), r.host("arith.divf", r.real(1), root));
  const Named direction = r.apply("div", first, r.apply("add", scaled, r.upload(r.setting("eps"))));
  const Named start = isDecoupled ? r.decayed(weights) : weights;
  r.descend(start, direction, r.host("arith.divf", r.setting("lr"), correction("beta1")));
  r.set("state \"step\"", step);
  r.set("state \"exp_avg\"", first);
  r.set("state \"exp_avg_sq\"", second);
  return r.text;
}

std::string sgdText(RuleText r, bool hasMomentum, bool isNesterov) {
  const Named momentum = r.setting("momentum");
  r.line("fsdp.only_if " + r.host(hasMomentum ? "arith.cmpf une," : "arith.cmpf oeq,", momentum, r.real(0)).name);
  const Named weights = r.tensor("weights");
  Named direction = r.gradientWithDecay(weights);
  if (hasMomentum) {
    // The buffer starts as the first gradient, undamped.
    const Named has = r.get("presence \"momentum_buffer\"", "i1");
    const Named damped = r.oneMinus(r.setting("dampening"));
    const Named share = r.host("arith.select " + has.name + ",", damped, r.real(1));
    const Named buffer = r.addTimes(r.times(r.tensor("state \"momentum_buffer\""), momentum), direction, share);
    r.set("state \"momentum_buffer\"", buffer);
    direction = isNesterov ? r.addTimes(direction, buffer, momentum) : buffer;
  }
  r.descend(weights, direction, r.setting("lr"));
  return r.text;
}

/// Newton and Schulz's iteration in bfloat16, whose Gram matrix is taken along the shorter side.
Named orthogonalize(RuleText &r, const Named &matrix, DictionaryAttr settings) {
  const SmallVector<int64_t> shape = r.gradient.getShape();
  const auto [narrow, wide] = std::minmax(shape[0], shape[1]);
  const bool isTall = shape[0] > shape[1];
  const auto transposed = [&](const Named &source, int64_t rows, int64_t columns) {
    return r.view(source, r.typeText({columns, rows}, "bf16") + " strides [1, " + Twine(columns) + "]");
  };
  const auto cast = [&](const Named &source, ArrayRef<int64_t> sizes, StringRef dtype) {
    return r.call("_to_copy", source, r.typeText(sizes, dtype), ", " + dtype);
  };
  const auto coefficient = [&](StringRef key) {
    return RuleText::literal(settings.getAs<FloatAttr>(key).getValueAsDouble());
  };
  const Named rounded = cast(cast(matrix, shape, "bf16"), shape, "f32");
  const Named squares = r.call("sum.dim_IntList", r.apply("mul", rounded, rounded), "f32[]", ", [0, 1]");
  const Named norm =
      r.call("maximum", {r.call("sqrt", squares, "f32[]"), cast(r.upload(r.setting("eps")), {}, "f32")}, "f32[]");
  Named estimate = cast(r.apply("div", rounded, cast(cast(norm, {}, "bf16"), {}, "f32")), shape, "bf16");
  estimate = isTall ? transposed(estimate, wide, narrow) : estimate;
  const std::string square = r.typeText({narrow, narrow}, "bf16");
  const int64_t steps = settings.getAs<IntegerAttr>("ns_steps").getInt();
  for (int64_t step = 0; step < steps; ++step) {
    const Named other =
        isTall && step == 0 ? r.view(estimate, r.typeText(shape, "bf16")) : transposed(estimate, narrow, wide);
    const Named gram = r.call("mm", {estimate, other}, square);
    const Named blend =
        r.call("addmm", {gram, gram, gram}, square, ", " + coefficient("ns_b") + ", " + coefficient("ns_c"));
    estimate =
        r.call("addmm", {estimate, blend, estimate}, r.typeText({narrow, wide}, "bf16"), ", " + coefficient("ns_a"));
  }
  if (isTall)
    estimate = steps > 0 ? transposed(estimate, narrow, wide) : r.view(estimate, r.typeText(shape, "bf16"));
  return cast(estimate, shape, r.gradient.getElementType().isF64() ? "f64" : "f32");
}

std::string muonText(RuleText r, DictionaryAttr settings) {
  const Named gradient = r.tensor("gradient");
  const Named buffer = r.lerp(r.tensor("state \"momentum_buffer\""), gradient, r.oneMinus(r.setting("momentum")));
  r.set("state \"momentum_buffer\"", buffer);
  for (const StringRef key : {"ns_a", "ns_b", "ns_c"}) {
    const Named given = r.setting(key);
    r.line("fsdp.require " +
           r.host("arith.cmpf oeq,", given, r.real(settings.getAs<FloatAttr>(key).getValueAsDouble())).name + ", \"" +
           key + " must be what the model was exported with\"");
  }
  const auto rows = static_cast<double>(r.gradient.getShape()[0]);
  const auto columns = static_cast<double>(r.gradient.getShape()[1]);
  const StringRef adjustment = settings.getAs<StringAttr>("adjust_lr_fn");
  const double factor = adjustment == "match_rms_adamw" ? 0.2 * std::sqrt(std::max(rows, columns))
                        : adjustment == "original"      ? std::sqrt(std::max(rows / columns, 1.0))
                                                        : std::sqrt(rows / columns);
  const bool isNesterov = settings.getAs<BoolAttr>("nesterov").getValue();
  const Named direction =
      orthogonalize(r, isNesterov ? r.lerp(gradient, buffer, r.setting("momentum")) : buffer, settings);
  const Named start = r.decayed(r.tensor("weights"));
  const Named rate = r.setting("lr");
  r.descend(start, direction, r.host("arith.mulf", rate, r.real(factor)));
  return r.text;
}

/// The settings that the rules' text is made from. The verifier checks those that the rules get.
bool isKnown(const fsdp::Group &group, fsdp::ParameterOp parameter) {
  const DictionaryAttr settings = group.settings;
  if (group.algorithm != "muon")
    return group.algorithm == "sgd" ? settings.getAs<BoolAttr>("nesterov") != nullptr
                                    : group.algorithm == "adam" || group.algorithm == "adamw";
  constexpr int64_t kMaxSteps = 100;
  const auto steps = settings.getAs<IntegerAttr>("ns_steps");
  return parameter.getType().getSizes().size() == 2 && settings.getAs<BoolAttr>("nesterov") &&
         settings.getAs<StringAttr>("adjust_lr_fn") && steps && steps.getInt() < kMaxSteps &&
         llvm::all_of(
             std::array{"ns_a", "ns_b", "ns_c"}, [&](StringRef key) { return settings.getAs<FloatAttr>(key); });
}

struct UpgradeFormatPass : impl::UpgradeFormatBase<UpgradeFormatPass> {
  /// Declares a parameter's state, and returns the bodies of its rules.
  static SmallVector<std::string> describe(OpBuilder &builder, fsdp::ParameterOp parameter, const fsdp::Group &group) {
    const compute::TensorType type = fsdp::getGradientType(parameter.getType());
    const auto declare = [&](StringRef key, compute::TensorType stateType, bool onHost) {
      fsdp::StateOp::create(builder, parameter.getLoc(),
                            fsdp::StateOp::symbolFor(FlatSymbolRefAttr::get(parameter), key), key,
                            parameter.getSymName(), stateType, onHost, false, nullptr);
    };
    if (group.algorithm.starts_with("adam")) {
      declare("step", compute::TensorType::get(builder.getF32Type(), {}), true);
      declare("exp_avg", type, false);
      declare("exp_avg_sq", type, false);
      return {adamText(RuleText(type), group.algorithm == "adamw")};
    }
    declare("momentum_buffer", type, false);
    if (group.algorithm == "muon")
      return type.getNumElements() > 0 ? SmallVector<std::string>{muonText(RuleText(type), group.settings)}
                                       : SmallVector<std::string>();
    const bool isNesterov = group.settings.getAs<BoolAttr>("nesterov").getValue();
    return {sgdText(RuleText(type), false, isNesterov), sgdText(RuleText(type), true, isNesterov)};
  }

  LogicalResult upgrade() {
    ModuleOp module = getOperation();
    auto format = fsdp::findDeclaration<fsdp::FormatOp>(module);
    if (!format || format.getVersion() >= 4)
      return success();
    format.setVersion(fsdp::kFormatVersion);
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    if (auto function = fsdp::findDeclaration<fsdp::FuncOp>(module))
      builder.setInsertionPoint(function);
    const SmallVector<fsdp::Group> groups = fsdp::getGroups(module);
    llvm::MapVector<StringAttr, SmallVector<Attribute>> applications;
    for (auto parameter : llvm::to_vector(module.getOps<fsdp::ParameterOp>())) {
      const uint64_t group = parameter.getGroup().value_or(groups.size());
      if (group >= groups.size() || !isa<FloatType>(parameter.getType().getElementType()))
        continue;
      if (!isKnown(groups[group], parameter))
        return parameter.emitOpError("is in an optimizer group that no export before version 4 could hold");
      for (const std::string &body : describe(builder, parameter, groups[group]))
        applications[builder.getStringAttr(body)].push_back(builder.getArrayAttr(FlatSymbolRefAttr::get(parameter)));
    }
    for (const auto &[body, members] : applications) {
      Block parsed;
      if (failed(parseSourceString(("fsdp.rule for [] {\n" + body.getValue() + "}").str(), &parsed,
                                   ParserConfig(&getContext(), /*verifyAfterParse=*/false))))
        return failure();
      parsed.walk([&](Operation *op) { op->setLoc(format.getLoc()); });
      cast<fsdp::RuleOp>(builder.clone(parsed.front())).setApplicationsAttr(builder.getArrayAttr(members));
    }
    return success();
  }

  void runOnOperation() override {
    if (failed(upgrade()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
