#pragma once

// What analyses ask of the ops of both dialects. ComputeBase.td says what each trait promises.

#include "mlir/IR/OpDefinition.h"

namespace fsdpc::trait {

// NOLINTBEGIN(bugprone-crtp-constructor-accessibility): MLIR's `Op` derives from its traits.
template <typename OpT> class View : public mlir::OpTrait::TraitBase<OpT, View> {};
template <typename OpT> class Allocates : public mlir::OpTrait::TraitBase<OpT, Allocates> {};
template <typename OpT> class Local : public mlir::OpTrait::TraitBase<OpT, Local> {};
template <typename OpT> class Overwrites : public mlir::OpTrait::TraitBase<OpT, Overwrites> {};
// NOLINTEND(bugprone-crtp-constructor-accessibility)

} // namespace fsdpc::trait
