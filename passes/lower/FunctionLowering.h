#pragma once

#include "passes/analysis/Layout.h"
#include "passes/analysis/Spaces.h"
#include "passes/lower/LlvmBuilder.h"
#include "passes/lower/Manifest.h"

namespace fsdpc {

/// Lowers one function. A tensor is only an address here; its shape is in the manifest.
class FunctionLowering {
public:
  /// `earlier` has the functions that this one may invoke.
  FunctionLowering(LlvmBuilder &builder, Manifest &manifest, const Layout &layout, const Spaces &spaces,
                   const llvm::StringMap<mlir::LLVM::LLVMFuncOp> &earlier)
      : builder(builder), manifest(manifest), layout(layout), spaces(spaces), earlier(earlier) {}

  mlir::FailureOr<mlir::LLVM::LLVMFuncOp> run(fsdp::FuncOp function);

private:
  /// The two parts stay apart until the address is used, so that no register holds it across calls.
  struct Address {
    mlir::Value base;
    mlir::AffineExpr offsetBytes;
    /// If there is one, `base` is the caller's list of tensors, and the offset counts from this entry's address.
    std::optional<int64_t> entry = std::nullopt;
  };
  /// An array on the stack, through which calls into the runtime pass their lists. It grows to the longest.
  struct List {
    mlir::Value array;
    mlir::LLVM::ConstantOp length;
  };

  // LowerFunction.cpp: addresses, lists and branches.
  Address planned(mlir::Operation *owner, unsigned slot);
  mlir::Value materialize(Address address);
  mlir::Value pointerTo(mlir::Value tensor) { return materialize(addresses.lookup(tensor)); }
  llvm::SmallVector<Address> addressesOf(mlir::ValueRange tensors);
  List createList(mlir::Type element);
  mlir::Value entryOf(List &list, size_t index);
  mlir::Value storeAddresses(llvm::ArrayRef<Address> list);
  mlir::Value storeNumbers(llvm::ArrayRef<int64_t> numbers);
  mlir::Value storeSymbols(llvm::ArrayRef<mlir::Attribute> symbols);
  mlir::Value numberOf(mlir::FlatSymbolRefAttr symbol) { return builder.integer(manifest.numberOf(symbol)); }
  mlir::Value countOf(size_t count) { return builder.integer(static_cast<int64_t>(count)); }
  /// The six numbers of a `schema::Split`, from those that an op lists.
  static llvm::SmallVector<int64_t> splitInFull(int64_t elements, llvm::ArrayRef<int64_t> split);
  void alias(mlir::Value view, mlir::Value source, mlir::AffineExpr offsetElements);
  /// Has the runtime's `getter` give the tensor's address.
  void fetch(mlir::Value tensor, llvm::StringRef getter, mlir::ValueRange numbers);
  /// Goes on in a new block if `value` is not 0, and at `end` otherwise.
  void skipIfZero(mlir::Value value, mlir::Block *end, mlir::ValueRange endArguments = {});
  /// A number that is not 0 if the function runs in one of the modes.
  mlir::Value isIn(fsdp::Modes modes);
  /// Runs what `build` inserts only in the modes. The result is then that of `build`, and `otherwise` in other modes.
  mlir::Value onlyIn(fsdp::Modes modes, mlir::Value otherwise, llvm::function_ref<mlir::Value()> build);

  // LowerFunction.cpp: what runs on the compute stream.
  mlir::LogicalResult dispatch(mlir::Operation *op);
  void lower(compute::ViewOp op);
  void lower(fsdp::ParameterViewOp op);
  void lower(compute::CallOp op);
  void lower(fsdp::ReadBatchOp op);
  void lower(fsdp::ReadBufferOp op);
  void lower(fsdp::WriteBufferOp op);
  void lower(fsdp::ReadCountsOp op);
  void lower(fsdp::WriteCountsOp op);
  void lower(fsdp::ResidentOp op);
  void lower(fsdp::AllowUpdatesOp op);
  void lower(fsdp::ReadOp op);
  void lower(fsdp::ReadGuardOp op);
  void lower(fsdp::NumbersOp op);
  void lower(fsdp::ScratchOp op);
  void lower(fsdp::InvokeOp op);
  void lower(fsdp::TallyOp op);
  void lower(fsdp::TotalsOp op);
  void lower(fsdp::GradientSquaresOp op);
  void lower(fsdp::OptimizerStepOp op);
  void lower(fsdp::AppliedSquaresOp op);
  void lower(fsdp::ReportOp op);
  void lower(fsdp::EmitOp op);
  template <typename OpT> void readGradients(OpT op, llvm::StringRef callee, llvm::ArrayRef<mlir::Value> skip);

  // LowerCollectives.cpp. These functions return the ticket for the op's wait.
  mlir::Value start(fsdp::Asynchronous op, llvm::StringRef callee, llvm::ArrayRef<mlir::Value> rest);
  /// Passes the op's process group if it has one, then `options`, and then its bucket.
  mlir::Value startTransfer(fsdp::Transfer op, llvm::ArrayRef<mlir::Value> options);
  mlir::Value startUpdate(fsdp::ReduceScatterOp op);
  mlir::Value startAllReduce(fsdp::AllReduceOp op);
  mlir::Value startExchange(fsdp::ExchangeOp op);
  mlir::Value startShuffle(fsdp::ShuffleOp op);
  mlir::Value startDispatch(fsdp::DispatchOp op);
  mlir::Value startStateGather(fsdp::StateGatherOp op);
  template <typename OpT> mlir::Value startOwnerCollective(OpT op);

  // LowerCollectives.cpp: the rest.
  /// A process group, as the set of its axes.
  llvm::SmallVector<mlir::Value> groupOver(mlir::ArrayAttr axes);
  /// A bucket's count, entries and tensors, as fsdpc/program_abi.h describes them.
  llvm::SmallVector<mlir::Value> storeBucket(fsdp::Transfer op, llvm::ArrayRef<int64_t> moreEntries = {});
  /// The bytes that a copy moves of a pair, if only the running program knows them; or null.
  mlir::Value findVaryingBytes(mlir::Value source, mlir::Value target);
  std::string labelOf(fsdp::CopyOp op) const;
  mlir::LogicalResult lowerAsynchronous(fsdp::Asynchronous op);
  void callOnBytes(llvm::StringRef callee, mlir::Value tensor);
  void lower(fsdp::WeightBufferOp op);
  void lower(fsdp::GradientBufferOp op);
  void lower(fsdp::ShardViewOp op);
  void lower(fsdp::ReshardOp op);
  void lower(fsdp::WaitOp op);

  LlvmBuilder &builder;
  Manifest &manifest;
  const Layout &layout;
  const Spaces &spaces;
  const llvm::StringMap<mlir::LLVM::LLVMFuncOp> &earlier;
  /// These four are the function's first arguments.
  mlir::Value context;
  mlir::Value arena;
  mlir::Value sizes;
  mlir::Value mode;
  List addressList;
  List numberList;
  int64_t lossAccumulator = 0;
  llvm::DenseSet<mlir::Operation *> serving;
  llvm::DenseMap<mlir::Value, Address> addresses;
  /// By pending value.
  llvm::DenseMap<mlir::Value, mlir::Value> tickets;
};

} // namespace fsdpc
