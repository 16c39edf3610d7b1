#pragma once

#include "passes/analysis/Accesses.h"

namespace fsdpc {

/// The loops over attention's scores.
enum ScoreLoop : uint8_t { SampleLoop, HeadLoop, QueryLoop, KeyLoop };

/// Conditions of which none needs a tensor of [queries, keys]. A query sees a key where all of them hold. Each access
/// is over the loops of `ScoreLoop`.
struct MaskFactors {
  /// Holds where the element is not 0, or if `isNegated` where it is.
  struct Flag {
    Access access;
    bool isNegated = false;
  };
  /// Holds where two integers are equal, each of which depends only on the sample and its own token.
  struct Groups {
    Access ofQuery;
    Access ofKey;
  };

  /// Query i sees the keys from `i - before` to `i + after`.
  std::optional<Polynomial> before;
  std::optional<Polynomial> after;
  /// These do not depend on the query.
  llvm::SmallVector<Flag, 1> keyFlags;
  /// These depend only on the sample and the query.
  llvm::SmallVector<Flag, 1> queryFlags;
  llvm::SmallVector<Groups, 1> groups;
};

/// Takes apart a mask of [batch, heads, queries, keys] that is Boolean, or holds only 0 and minus infinity. The result
/// hides exactly the same scores at every size, or else is empty.
std::optional<MaskFactors> findMaskFactors(mlir::Value mask, Masks &masks, const compute::Bounds &bounds);

} // namespace fsdpc
