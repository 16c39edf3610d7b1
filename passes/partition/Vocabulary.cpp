#include "passes/partition/SplitCalls.h"

#include <cfloat>

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// Each chunk of a loss has a collective of its own, and a copy of these calls.
constexpr int64_t kMaxLossChunks = 8;

class VocabularySplitter {
public:
  VocabularySplitter(compute::CallOp call, const Choice &choice, Resharder &resharder)
      : call(call), choice(choice), resharder(resharder), build(resharder.emitter()), parts(resharder.parts()),
        first(parts.runsOf(choice.cut).front().first * choice.cut.inner),
        count(parts.sizeOf(choice.cut) * choice.cut.inner) {}

  /// A rank yields the rows that it has, and zeros for the others.
  void splitEmbedding() {
    const Value indices = resharder.whole(call.getInputs()[1]);
    check(isBetween(indices, 0, choice.loop.size), "an index is outside the embedding's rows");
    const Value table = ownPart(0);
    Sizes shape = sizesOf(indices);
    shape.push_back(sizesOf(table)[1]);
    const Value rows = build.call("aten.embedding", {table, ownIndices(indices)}, dtypeOf(table), shape);
    resharder.hold(call.getResult(0), zeroUnless(rows, isBetween(indices, first, first + count)),
                   {Sharding::Kind::Partial});
  }

  void splitEmbeddingGradient(compute::ScatterRowsOp scatter) {
    const Value indices = resharder.whole(scatter.getIndices());
    const Value isOwn = build.map("aten.logical_and", {isBetween(indices, first, first + count),
                                                       truth("aten.ne.Scalar", indices, scatter.getPaddingIndex())});
    const Value rows = zeroUnless(resharder.whole(scatter.getGradient()), isOwn);
    const auto [type, sharding] = resharder.shrink(call.getResult(0), {0, choice.cut});
    const Value gradient =
        createCall(build, build.getLoc(), call.getCallee(),
                   {rows, ownIndices(indices), build.size(count), build.size(-1), build.getBoolAttr(false)}, type)
            .getResult(0);
    resharder.hold(call.getResult(0), gradient, sharding);
  }

  void splitLoss(compute::LinearCrossEntropyOp loss) {
    const Value input = resharder.whole(loss.getInput());
    const Value labels = resharder.whole(loss.getLabels());
    const Value counts = truth("aten.ne.Scalar", labels, loss.getIgnoredLabel());
    check(
        build.map("aten.logical_or", {isBetween(labels, 0, choice.loop.size), build.map("aten.logical_not", {counts})}),
        "a label is outside the loss's classes");
    const Value classes =
        build.call("aten.arange.start", {build.size(first), build.size(first + count), build.dtype(build.getF32Type())},
                   build.getF32Type(), {count});
    const Value targets = build.cast(labels, build.getF32Type());
    const Value weight = ownPart(1);
    const Value bias = loss.getBias() ? ownPart(2) : nullptr;
    const auto [ofInput, ofWeight, ofBias] = loss.getEachGradient();

    const Polynomial rows = sizesOf(input)[0];
    const int64_t chunkRows = parts.maximumOf(sizesOf(loss.getChunk())[0]) * parts.ranks();
    const int64_t chunks =
        std::clamp<int64_t>(llvm::divideCeilSigned(parts.maximumOf(rows), chunkRows), 1, kMaxLossChunks);
    Value total;
    SmallVector<Value> inputGradients;
    Value weightGradient;
    Value biasGradient;
    const auto addTo = [&](Value &sum, Value term) { sum = sum ? build.map("aten.add.Tensor", {sum, term}) : term; };
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto [start, size] = parts.chunkOf(rows, chunks, chunk);
      const Value own = build.narrow(input, 0, start, size);
      const auto column = [&](Value vector) { return build.narrow(build.reshape(vector, {rows, 1}), 0, start, size); };
      const Value logits = bias ? build.call("aten.addmm", {bias, own, weight}, dtypeOf(own), {size, count})
                                : build.call("aten.mm", {own, weight}, dtypeOf(own), {size, count});
      const auto [ofChunk, gradient] = crossEntropy(logits, classes, column(targets), column(counts));
      addTo(total, ofChunk);
      if (ofInput)
        inputGradients.push_back(
            build.call("aten.mm", {gradient, build.permute(weight, {1, 0})}, dtypeOf(own), sizesOf(own)));
      if (const Value transposed = build.permute(gradient, {1, 0}); ofWeight)
        weightGradient =
            (weightGradient ? compute::createAddMatmul(build, build.getLoc(), weightGradient, transposed, own)
                            : compute::createWideMatmul(build, build.getLoc(), transposed, own,
                                                        build.tensorType(build.getF32Type(), {count, sizesOf(own)[1]})))
                .getResult(0);
      if (ofBias)
        addTo(biasGradient, build.sum(build.cast(gradient, build.getF32Type()), 0));
    }

    resharder.hold(loss.getLoss(), build.cast(total, dtypeOf(loss.getLoss())));
    if (ofInput) {
      Value joined = build.cat(inputGradients, 0);
      joined.setType(ofInput.getType());
      resharder.hold(ofInput, joined, {Sharding::Kind::Partial});
    }
    for (auto [old, own] : {std::pair(ofWeight, weightGradient), {ofBias, biasGradient}})
      if (old)
        resharder.hold(old, own, resharder.shrink(old, {0, choice.cut}).second);
  }

private:
  Value ownPart(size_t input) {
    return resharder.split(call.getInputs()[input], choice.loop.ports[input].split(choice.cut));
  }
  Value truth(StringRef callee, Value tensor, Attribute number) {
    return build.map(callee, {tensor, number}, build.getI1Type());
  }

  Value isBetween(Value indices, const Polynomial &low, const Polynomial &end) {
    return build.map("aten.logical_and", {truth("aten.ge.Scalar", indices, build.size(low)),
                                          truth("aten.lt.Scalar", indices, build.size(end))});
  }

  /// Rows of other ranks become any of this one's.
  Value ownIndices(Value indices) {
    return build.map("aten.clamp", {build.map("aten.sub.Scalar", {indices, build.size(first)}), build.size(0),
                                    build.size(count - 1)});
  }

  Value zeroUnless(Value rows, Value isKept) {
    Sizes shape = sizesOf(isKept);
    shape.resize(sizesOf(rows).size(), 1);
    return build.map("aten.masked_fill.Scalar",
                     {rows, build.reshape(build.map("aten.logical_not", {isKept}), shape), build.real(0)});
  }

  /// An index that no rank has would otherwise go unnoticed.
  void check(Value holds, StringRef complaint) {
    createCall(build, build.getLoc(), "aten._assert_async.msg",
               {build.call("aten.all", {holds}, build.getI1Type(), {}), build.getStringAttr(complaint)}, {});
  }

  /// The summed loss in f64, and the gradient of this rank's logits. The ranks exchange two numbers for each row.
  std::pair<Value, Value> crossEntropy(Value narrow, Value classes, Value targets, Value counts) {
    const Type f32 = build.getF32Type();
    const Value logits = build.cast(narrow, f32);
    const Sizes shape = sizesOf(logits);
    const Sizes perRow = {shape[0], 1};
    const auto isTarget = [&] { return build.call("aten.eq.Tensor", {classes, targets}, build.getI1Type(), shape); };
    // A rank whose logits are all minus infinity adds nothing to the sum.
    const Value maximum = build.map(
        "aten.clamp_min", {build.call("aten.amax", {logits, build.sizes({1}), build.getBoolAttr(true)}, f32, perRow),
                           build.real(-FLT_MAX)});
    const Value sum =
        build.sum(build.map("aten.exp", {build.map("aten.sub.Tensor", {logits, maximum})}), 1, /*keepsDim=*/true);
    const Value ownNormaliser = build.map("aten.add.Tensor", {maximum, build.map("aten.log", {sum})});
    const Value ownPicked = build.sum(zeroUnless(logits, isTarget()), 1, /*keepsDim=*/true);

    const Value all = resharder.stack(build.cat({ownNormaliser, ownPicked}, 1));
    const Value normaliser = build.call("aten.logsumexp", {build.narrow(all, 2, 0, 1), build.sizes({0})}, f32, perRow);
    const Value losses =
        zeroUnless(build.map("aten.sub.Tensor", {normaliser, build.sum(build.narrow(all, 2, 1, 1), 0)}), counts);
    const Value shares = build.map("aten.exp", {build.map("aten.sub.Tensor", {logits, normaliser})});
    const Value gradient = zeroUnless(build.map("aten.sub.Tensor", {shares, build.cast(isTarget(), f32)}), counts);
    return {build.call("aten.sum", {losses, build.dtype(build.getF64Type())}, build.getF64Type(), {}),
            build.cast(gradient, dtypeOf(narrow))};
  }

  compute::CallOp call;
  const Choice &choice;
  Resharder &resharder;
  Emitter &build;
  Parts &parts;
  /// This rank's rows of the table.
  Polynomial first;
  Polynomial count;
};

} // namespace

void splitVocabulary(compute::CallOp call, const Choice &choice, Resharder &resharder) {
  VocabularySplitter splitter(call, choice, resharder);
  if (auto loss = dyn_cast<compute::LinearCrossEntropyOp>(*call))
    splitter.splitLoss(loss);
  else if (auto scatter = dyn_cast<compute::ScatterRowsOp>(*call))
    splitter.splitEmbeddingGradient(scatter);
  else
    splitter.splitEmbedding();
}

} // namespace fsdpc::partition
