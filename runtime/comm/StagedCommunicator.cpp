#include "runtime/comm/StagedCommunicator.h"

#include "runtime/device/cpu/CpuStreams.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/support/Error.h"

#include <map>

namespace fsdpc {
namespace {

using Ranges = std::vector<std::span<const std::byte>>;

class StagedCommunicator final : public Communicator {
public:
  StagedCommunicator(std::shared_ptr<Communicator> host, Device &device) : host_(std::move(host)), device_(device) {}
  StagedCommunicator(const StagedCommunicator &) = delete;
  StagedCommunicator &operator=(const StagedCommunicator &) = delete;
  ~StagedCommunicator() override {
    for (const auto &[start, mirror] : mirrors_)
      host_->unregisterMemory(mirror);
  }

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }
  std::vector<std::string> exchange(const std::string &message) override { return host_->exchange(message); }
  bool isRecordable() const override { return false; }

  // A mirror takes memory only where it is used.
  void registerMemory(const Memory &memory) override {
    host_->registerMemory(mirrors_.try_emplace(memory.bytes().data(), std::ssize(memory.bytes())).first->second);
  }

  void unregisterMemory(const Memory &memory) override {
    if (const auto entry = mirrors_.extract(memory.bytes().data()))
      host_->unregisterMemory(entry.mapped());
  }

  void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    stage(stream, shardsOf(bucket), wholesOf(bucket, group), [&] { host_->allGather(now_, group, mirrored(bucket)); });
  }

  void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    Ranges sent;
    Ranges received;
    for (Piece &piece : bucket) {
      if (group.member(piece.owner) == rank())
        sent.emplace_back(piece.source, piece.bytes);
      if (piece.target != nullptr)
        received.emplace_back(piece.target, piece.bytes);
      piece.source = mirrored(piece.source);
      piece.target = mirrored(piece.target);
    }
    stage(stream, sent, received, [&] { host_->broadcast(now_, group, bucket); });
  }

  void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) override {
    Ranges sent = wholesOf(bucket, group);
    if (accumulate)
      std::ranges::copy(shardsOf(bucket), std::back_inserter(sent));
    stage(stream, sent, shardsOf(bucket), [&] { host_->reduceScatter(now_, group, mirrored(bucket), accumulate); });
  }

  void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                 double *results) override {
    stage(stream, {std::as_bytes(values)}, {std::as_bytes(std::span(results, values.size()))}, [&] {
      host_->allReduce(now_, group, reduction, {mirrored(values.data()), values.size()}, mirrored(results));
    });
  }

  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    stage(stream, shardsOf(bucket), shardsOf(bucket), [&] { host_->allReduceInPlace(now_, group, mirrored(bucket)); });
  }

private:
  static Ranges shardsOf(const std::vector<Transfer> &bucket) {
    Ranges ranges;
    for (const Transfer &transfer : bucket)
      ranges.emplace_back(transfer.shard, transfer.shardBytes);
    return ranges;
  }

  static Ranges wholesOf(const std::vector<Transfer> &bucket, ProcessGroup group) {
    Ranges ranges;
    for (const Transfer &transfer : bucket)
      ranges.emplace_back(transfer.whole, transfer.shardBytes * group.size);
    return ranges;
  }

  template <typename Element> Element *mirrored(const Element *address) const {
    if (address == nullptr)
      return nullptr;
    const auto *bytes = reinterpret_cast<const std::byte *>(address);
    const auto found = mirrors_.lower_bound(bytes);
    if (found == mirrors_.end() || bytes > found->first + found->second.bytes().size())
      throw Error("a collective uses memory that is not registered");
    return reinterpret_cast<Element *>(found->second.bytes().data() + (bytes - found->first));
  }

  std::vector<Transfer> mirrored(std::vector<Transfer> bucket) const {
    for (Transfer &transfer : bucket)
      transfer = {mirrored(transfer.shard), mirrored(transfer.whole), transfer.shardBytes, transfer.dtype};
    return bucket;
  }

  void stage(Stream &stream, const Ranges &sent, const Ranges &received, const std::function<void()> &collective) {
    for (const std::span<const std::byte> range : sent)
      device_.download(stream, mirrored(range.data()), range);
    stream.drain();
    collective();
    for (const std::span<const std::byte> range : received)
      device_.upload(stream, const_cast<std::byte *>(range.data()), {mirrored(range.data()), range.size()});
  }

  std::shared_ptr<Communicator> host_;
  Device &device_;
  InlineStream now_;
  /// By where the device's memory starts, from the highest down.
  std::map<const std::byte *, HostMemory, std::greater<>> mirrors_;
};

} // namespace

std::unique_ptr<Communicator> stageThrough(std::shared_ptr<Communicator> host, Device &device) {
  return std::make_unique<StagedCommunicator>(std::move(host), device);
}

} // namespace fsdpc
