#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Trained.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_DISTRIBUTEMUON
#include "passes/Passes.h.inc"

namespace {

/// Of one Newton-Schulz iteration, up to a factor.
double costOf(fsdp::ParameterOp matrix) {
  const SmallVector<int64_t> shape = matrix.getType().getShape();
  const auto narrow = static_cast<double>(std::min(shape[0], shape[1]));
  return narrow * narrow * ((2 * static_cast<double>(std::max(shape[0], shape[1]))) + narrow);
}

Type gradientDtypeOf(fsdp::ParameterOp matrix) { return fsdp::getGradientType(matrix.getType()).getElementType(); }

/// Makes one round of the first few matrices, and returns the rest.
MutableArrayRef<fsdp::ParameterOp> createRound(OpBuilder &builder, Location loc,
                                               MutableArrayRef<fsdp::ParameterOp> matrices, int64_t ranks,
                                               int64_t roomBytes) {
  struct Share {
    double cost = 0;
    int64_t elements = 0;
  };
  const compute::TensorType first = fsdp::getGradientType(matrices.front().getType());
  const int64_t room = std::max(roomBytes / first.getElementBytes(), first.getNumElements());
  std::vector<Share> shares(std::min(ranks, std::ssize(matrices)));
  SmallVector<Attribute> names;
  SmallVector<int64_t> owners;
  int64_t used = 0;
  for (auto matrix : matrices) {
    const auto idlest = std::ranges::min_element(shares, {}, &Share::cost);
    const int64_t elements = idlest->elements + matrix.getType().getNumElements();
    if ((elements > room && idlest->elements > 0) || gradientDtypeOf(matrix) != first.getElementType())
      break;
    *idlest = {idlest->cost + costOf(matrix), elements};
    used = std::max(used, elements);
    names.push_back(FlatSymbolRefAttr::get(matrix));
    owners.push_back(idlest - shares.begin());
  }
  const Type roomType = compute::TensorType::get(first.getElementType(), {used});
  auto round = fsdp::OrthogonalStepOp::create(builder, loc, builder.getType<fsdp::PendingType>(roomType),
                                              builder.getArrayAttr(names), owners, fsdp::Stream::Compute, nullptr);
  fsdp::WaitOp::create(builder, loc, round.getPending());
  return matrices.drop_front(names.size());
}

struct DistributeMuonPass : impl::DistributeMuonBase<DistributeMuonPass> {
  using Base::Base;

  void runOnOperation() override {
    const Layout layout(getOperation());
    if (failed(layout.verifyComplete())) {
      signalPassFailure();
      return;
    }
    SmallVector<fsdp::ParameterOp> matrices = findTrainedByMuon(getOperation());
    llvm::stable_sort(matrices, [](fsdp::ParameterOp a, fsdp::ParameterOp b) {
      return std::pair(gradientDtypeOf(a).isF64(), costOf(a)) > std::pair(gradientDtypeOf(b).isF64(), costOf(b));
    });
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      if (!function.getOps<fsdp::OrthogonalStepOp>().empty())
        continue;
      for (auto step : llvm::to_vector(function.getOps<fsdp::OptimizerStepOp>())) {
        OpBuilder builder(&getContext());
        builder.setInsertionPointAfter(step);
        for (MutableArrayRef<fsdp::ParameterOp> rest = matrices; !rest.empty();)
          rest = createRound(builder, step.getLoc(), rest, layout.getMesh().getRanksAttr().getInt(), roomBytes);
      }
    }
  }
};

} // namespace
} // namespace fsdpc
