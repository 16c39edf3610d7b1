#include "runtime/comm/cuda/NcclCommunicator.h"

#include "runtime/support/Dtype.h"

#include <ATen/core/Tensor.h>

#include <ranges>

namespace fsdpc::cuda {
namespace {

ncclDataType_t typeOf(Dtype dtype) { return dtype == Dtype::Double ? ncclFloat64 : ncclFloat32; }
size_t countOf(const Transfer &transfer) { return transfer.shardBytes / bytesOf(transfer.dtype); }

template <typename Items, typename Call> ncclResult_t callForEach(const Items &items, Call call) {
  for (const auto &item : items)
    if (const ncclResult_t result = call(item); NcclSession::isError(result))
      return result;
  return ncclSuccess;
}

class NcclCommunicator final : public Communicator {
public:
  NcclCommunicator(const Rendezvous &rendezvous, Device &device)
      : host_(rendezvous.communicator), device_(device),
        session_(host_->size() > 1 ? std::make_unique<NcclSession>(rendezvous, device) : nullptr) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  void check() override {
    if (session_)
      session_->check();
  }

  std::vector<std::string> exchange(const std::string &message) override {
    check();
    return host_->exchange(message);
  }

  void prepare(ProcessGroup group) override {
    if (!isAlone(group))
      session_->prepare(group);
  }

  void registerMemory(const Memory &memory) override {
    if (session_ && memory.isRegistrable())
      session_->registerMemory(memory.bytes());
  }

  void unregisterMemory(const Memory &memory) override {
    if (session_)
      session_->unregisterMemory(memory.bytes());
  }

  void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    if (isAlone(group)) {
      for (const Transfer &each : bucket)
        copy(stream, each.whole, each.shard, each.shardBytes);
      return;
    }
    session_->launch(stream, group, Collective::AllGather, [&](ncclComm_t comm, cudaStream_t on) {
      return callForEach(bucket, [&](const Transfer &each) {
        return ncclAllGather(each.shard, each.whole, each.shardBytes, ncclUint8, comm, on);
      });
    });
  }

  // The pieces pass through a temporary, since a sender's memory and a receiver's may not both be registered.
  void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    constexpr int64_t kAlignmentBytes = 256;
    const int own = group.indexOf(rank());
    std::erase_if(bucket,
                  [&](const Piece &piece) { return piece.bytes == 0 || (piece.owner != own && !piece.isFor(rank())); });
    std::vector<std::pair<Piece, int64_t>> placed;
    int64_t bytes = 0;
    for (const Piece &piece : bucket) {
      placed.emplace_back(piece, bytes);
      bytes += (piece.bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
    }
    const at::Tensor temporary = device_.temporary(stream, bytes);
    auto *scratch = static_cast<std::byte *>(temporary.data_ptr());
    for (const auto &[piece, offset] : placed)
      if (piece.owner == own)
        copy(stream, scratch + offset, piece.source, piece.bytes);
    if (!isAlone(group))
      session_->launch(stream, group, Collective::Broadcast, [&](ncclComm_t comm, cudaStream_t on) {
        return callForEach(placed,
                           [&](const auto &each) { return pass(group, each.first, scratch + each.second, comm, on); });
      });
    for (const auto &[piece, offset] : placed)
      if (piece.target != nullptr)
        copy(stream, piece.target, scratch + offset, piece.bytes);
    stream.run([temporary] {});
  }

  void shuffle(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    const int own = group.indexOf(rank());
    for (const Piece &piece : bucket)
      if (piece.owner == own && piece.target != nullptr && piece.bytes > 0)
        copy(stream, piece.target, piece.source, piece.bytes);
    std::erase_if(bucket,
                  [&](const Piece &piece) { return piece.bytes == 0 || (piece.owner != own && !piece.isFor(rank())); });
    if (!isAlone(group))
      session_->launch(stream, group, Collective::Broadcast, [&](ncclComm_t comm, cudaStream_t on) {
        return callForEach(bucket, [&](const Piece &each) {
          return pass(group, each, each.target != nullptr ? each.target : const_cast<std::byte *>(each.source), comm,
                      on);
        });
      });
  }

  // NCCL cannot add to its output. To accumulate, it sums in place, and we add that.
  void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) override {
    const auto ownPartOf = [&](const Transfer &each) { return each.whole + (group.indexOf(rank()) * each.shardBytes); };
    if (!isAlone(group))
      session_->launch(stream, group, Collective::ReduceScatter, [&](ncclComm_t comm, cudaStream_t on) {
        return callForEach(bucket, [&](const Transfer &each) {
          return ncclReduceScatter(each.whole, accumulate ? ownPartOf(each) : each.shard, countOf(each),
                                   typeOf(each.dtype), ncclSum, comm, on);
        });
      });
    for (const Transfer &each : bucket) {
      const auto bytes = static_cast<size_t>(each.shardBytes);
      if (accumulate)
        device_.addOn(stream, device_.wrap({each.shard, bytes}, each.dtype),
                      device_.wrap({ownPartOf(each), bytes}, each.dtype));
      else if (isAlone(group))
        copy(stream, each.shard, each.whole, each.shardBytes);
    }
  }

  void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                 double *results) override {
    if (isAlone(group)) {
      copy(stream, reinterpret_cast<std::byte *>(results), std::as_bytes(values).data(),
           static_cast<int64_t>(values.size_bytes()));
      return;
    }
    session_->launch(stream, group, Collective::AllReduce, [&](ncclComm_t comm, cudaStream_t on) {
      return ncclAllReduce(values.data(), results, values.size(), ncclFloat64,
                           reduction == Reduction::Maximum ? ncclMax : ncclSum, comm, on);
    });
  }

  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    if (isAlone(group))
      return;
    session_->launch(stream, group, Collective::AllReduce, [&](ncclComm_t comm, cudaStream_t on) {
      return callForEach(bucket, [&](const Transfer &each) {
        return ncclAllReduce(each.shard, each.shard, countOf(each), typeOf(each.dtype), ncclSum, comm, on);
      });
    });
  }

private:
  /// A process group of one only copies, which is not worth a communicator with its buffers.
  static bool isAlone(ProcessGroup group) { return group.size == 1; }

  void copy(Stream &stream, std::byte *target, const std::byte *source, int64_t bytes) {
    if (target != source)
      device_.copyOn(stream, device_.wrap(target, {bytes}, Dtype::Byte), device_.wrap(source, {bytes}, Dtype::Byte));
  }

  ncclResult_t pass(ProcessGroup group, const Piece &piece, std::byte *place, ncclComm_t comm, cudaStream_t on) const {
    if (!piece.audience)
      return ncclBroadcast(place, place, piece.bytes, ncclUint8, piece.owner, comm, on);
    if (group.member(piece.owner) != rank())
      return ncclRecv(place, piece.bytes, ncclUint8, piece.owner, comm, on);
    return callForEach(std::views::iota(0, group.size), [&](int index) {
      return index != piece.owner && piece.isFor(group.member(index))
                 ? ncclSend(place, piece.bytes, ncclUint8, index, comm, on)
                 : ncclSuccess;
    });
  }

  std::shared_ptr<Communicator> host_;
  Device &device_;
  /// Null in a job of one rank, which never calls NCCL.
  std::unique_ptr<NcclSession> session_;
};

} // namespace

std::unique_ptr<Communicator> joinNccl(const Rendezvous &rendezvous, Device &device) {
  return std::make_unique<NcclCommunicator>(rendezvous, device);
}

} // namespace fsdpc::cuda
