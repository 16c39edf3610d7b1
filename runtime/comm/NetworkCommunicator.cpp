// Each rank sends every other its part directly. That moves as few bytes as a ring, takes one hop,
// and lets the receiver sum in the order of the ranks, so the bits are those of one host.

#include "runtime/comm/NetworkCommunicator.h"

#include "runtime/comm/HostCollectives.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <cstring>
#include <deque>
#include <numeric>

namespace fsdpc {
namespace {

using Messages = std::vector<Network::Message>;

constexpr uint64_t kExchangeChannel = 2;
constexpr const char *kHostExchange = "an exchange between the ranks";
// What a rank holds of the others' addends at a time.
constexpr size_t kScratchBytes = 8 << 20;

/// One sum or maximum for each member of a process group: that of everyone's `addends[index]`.
struct Sums {
  c10::ScalarType dtype;
  std::vector<std::span<const std::byte>> addends;
  std::byte *result;
  Reduction reduction = Reduction::Sum;
};

class NetworkCommunicator final : public Communicator {
public:
  NetworkCommunicator(std::unique_ptr<Network> network, const Job &job)
      : network_(std::move(network)), rank_(job.rank), size_(job.size), timeoutSeconds_(job.timeout.count()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  // In each round a rank passes on all that it has, so what it has doubles.
  std::vector<std::string> exchange(const std::string &message) override {
    std::vector<std::string> known = {message};
    for (int distance = 1; distance < size_; distance *= 2) {
      const int to = (rank_ + size_ - distance) % size_;
      const int from = (rank_ + distance) % size_;
      std::vector<uint64_t> sizes;
      std::string sent;
      for (const std::string &each : std::span(known).first(std::min(distance, size_ - distance))) {
        sizes.push_back(each.size());
        sent += each;
      }
      std::vector<uint64_t> theirs(sizes.size());
      transfer(kExchangeChannel, {{to, std::as_bytes(std::span(sizes))}}, {{from, std::as_bytes(std::span(theirs))}},
               kHostExchange);
      std::string received(std::reduce(theirs.begin(), theirs.end()), '\0');
      transfer(kExchangeChannel, {{to, std::as_bytes(std::span(sent))}}, {{from, std::as_bytes(std::span(received))}},
               kHostExchange);
      for (size_t start = 0; const uint64_t bytes : theirs)
        known.push_back(received.substr(std::exchange(start, start + bytes), bytes));
    }
    std::ranges::rotate(known, known.end() - rank_);
    return known;
  }

  void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    stream.run(
        [=, this, pieces = piecesOfGather(group, rank_, bucket)] { collect(Collective::AllGather, group, pieces); });
  }

  void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    stream.run([this, group, bucket = std::move(bucket)] { collect(Collective::Broadcast, group, bucket); });
  }

  void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) override {
    std::vector<Sums> sums;
    for (const Transfer &transfer : bucket) {
      sums.push_back({transfer.dtype, {}, transfer.shard});
      for (int index = 0; index < group.size; ++index)
        sums.back().addends.emplace_back(transfer.whole + (index * transfer.shardBytes), transfer.shardBytes);
    }
    stream.run([=, this] { sum(Collective::ReduceScatter, group, sums, accumulate); });
  }

  void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                 double *results) override {
    const Sums all{Dtype::Double, std::vector(group.size, std::as_bytes(values)),
                   reinterpret_cast<std::byte *>(results), reduction};
    stream.run([=, this] { sum(Collective::AllReduce, group, {all}, /*accumulate=*/false); });
  }

  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    const std::vector<Piece> slices = slicesOf(group, bucket);
    std::vector<Sums> sums;
    for (size_t number = 0; number < bucket.size(); ++number) {
      const std::span own = std::span(slices).subspan(number * group.size, group.size);
      sums.push_back({bucket[number].dtype, {}, own[group.indexOf(rank_)].target});
      for (const Piece &slice : own)
        sums.back().addends.emplace_back(slice.source, slice.bytes);
    }
    stream.run([=, this] {
      sum(Collective::AllReduce, group, sums, /*accumulate=*/false);
      collect(Collective::AllReduce, group, slices);
    });
  }

private:
  void transfer(uint64_t channel, Messages sends, Messages receives, const char *activity) {
    for (Messages *messages : {&sends, &receives})
      std::erase_if(*messages, [](const Network::Message &message) { return message.bytes.empty(); });
    const std::optional<Network::Fault> fault = network_->transfer(channel, sends, receives);
    if (fault && fault->isTimeout)
      throw CommunicationError("rank ", fault->peer, " did not answer within ", timeoutSeconds_, " s, so ", activity,
                               " cannot finish");
    if (fault)
      throw CommunicationError("rank ", fault->peer, " died or left the job, so ", activity, " cannot finish");
  }

  /// Before any data moves, because a message of the wrong size would be misread.
  void compare(Collective kind, ProcessGroup group, uint64_t sizes) {
    const uint64_t own = mix({static_cast<uint64_t>(kind), sizes});
    std::vector<uint64_t> signatures(group.size, own);
    Messages sends;
    Messages receives;
    for (int index = 0; index < group.size; ++index) {
      if (group.member(index) != rank_) {
        sends.push_back({group.member(index), std::as_bytes(std::span(&own, 1))});
        receives.push_back({group.member(index), std::as_bytes(std::span(&signatures[index], 1))});
      }
    }
    transfer(laneOf(kind), sends, receives, describe(kind));
    for (int index = 0; index < group.size; ++index)
      if (signatures[index] != own)
        throw CommunicationError("rank ", group.member(index), " issued a different collective, so ", describe(kind),
                                 " cannot finish");
  }

  void collect(Collective kind, ProcessGroup group, const std::vector<Piece> &pieces) {
    uint64_t sizes = 0;
    Messages sends;
    Messages receives;
    std::deque<std::vector<std::byte>> unwanted;
    for (const Piece &piece : pieces) {
      const auto bytes = static_cast<size_t>(piece.bytes);
      sizes = mix({sizes, bytes});
      const int owner = group.member(piece.owner);
      if (owner != rank_ && piece.isFor(rank_))
        receives.push_back(
            {owner, {piece.target != nullptr ? piece.target : unwanted.emplace_back(bytes).data(), bytes}});
      // Each starts with its neighbour, so that not all send to one rank at once.
      for (int step = 1; owner == rank_ && step < group.size; ++step)
        if (const int peer = group.member((piece.owner + step) % group.size); piece.isFor(peer))
          sends.push_back({peer, {piece.source, bytes}});
      if (owner == rank_ && piece.target != nullptr && piece.target != piece.source)
        std::memcpy(piece.target, piece.source, bytes);
    }
    compare(kind, group, sizes);
    transfer(laneOf(kind), sends, receives, describe(kind));
  }

  /// In rounds, each of as many chunks as the scratch memory holds.
  void sum(Collective kind, ProcessGroup group, const std::vector<Sums> &all, bool accumulate) {
    uint64_t sizes = 0;
    for (const Sums &sums : all)
      for (const std::span<const std::byte> addend : sums.addends)
        sizes = mix({sizes, addend.size(), static_cast<uint64_t>(sums.reduction)});
    compare(kind, group, sizes);

    constexpr size_t kAlignment = 64;
    const size_t slotBytes = std::max<size_t>(kScratchBytes / group.size / kAlignment, 1) * kAlignment;
    scratch_.resize(std::max(scratch_.size(), slotBytes * group.size));
    std::vector<Sums> round;
    size_t used = 0;
    for (const Sums &sums : all) {
      const size_t longest = std::ranges::max(sums.addends, {}, &std::span<const std::byte>::size).size();
      for (size_t first = 0; first < longest; first += slotBytes) {
        const size_t bytes = (std::min(slotBytes, longest - first) + kAlignment - 1) / kAlignment * kAlignment;
        if (used + bytes > slotBytes) {
          sumRound(kind, group, std::exchange(round, {}), slotBytes, accumulate);
          used = 0;
        }
        used += bytes;
        round.push_back({sums.dtype, {}, sums.result + first, sums.reduction});
        for (const std::span<const std::byte> addend : sums.addends) {
          const std::span rest = addend.subspan(std::min(first, addend.size()));
          round.back().addends.push_back(rest.first(std::min(slotBytes, rest.size())));
        }
      }
    }
    sumRound(kind, group, round, slotBytes, accumulate);
  }

  void sumRound(Collective kind, ProcessGroup group, const std::vector<Sums> &round, size_t slotBytes,
                bool accumulate) {
    const int own = group.indexOf(rank_);
    const auto placeOf = [&](int index, size_t offset) { return scratch_.data() + (index * slotBytes) + offset; };
    const auto after = [&](size_t offset, const Sums &sums) {
      return offset + ((sums.addends[own].size() + 7) / 8 * 8);
    };
    Messages sends;
    Messages receives;
    for (size_t offset = 0; const Sums &sums : round) {
      for (int step = 1; step < group.size; ++step) {
        const int index = (own + step) % group.size;
        sends.push_back({group.member(index), sums.addends[index]});
        receives.push_back({group.member(index), {placeOf(index, offset), sums.addends[own].size()}});
      }
      offset = after(offset, sums);
    }
    transfer(laneOf(kind), sends, receives, describe(kind));
    for (size_t offset = 0; const Sums &sums : round) {
      const size_t bytes = sums.addends[own].size();
      const auto addendOf = [&](int index) { return index == own ? sums.addends[own].data() : placeOf(index, offset); };
      const std::byte *soFar = addendOf(0);
      for (int index = 1; index < group.size; ++index) {
        std::byte *target = index == group.size - 1 && !accumulate ? sums.result : placeOf(own, offset);
        combineValues(sums.reduction, sums.dtype, target, soFar, addendOf(index), bytes);
        soFar = target;
      }
      if (accumulate)
        combineValues(sums.reduction, sums.dtype, sums.result, sums.result, soFar, bytes);
      else if (soFar != sums.result)
        std::memcpy(sums.result, soFar, bytes);
      offset = after(offset, sums);
    }
  }

  std::unique_ptr<Network> network_;
  int rank_;
  int size_;
  double timeoutSeconds_;
  /// For the lane of the reductions.
  std::vector<std::byte> scratch_;
};

} // namespace

std::unique_ptr<Communicator> communicateOver(std::unique_ptr<Network> network, const Job &job) {
  return std::make_unique<NetworkCommunicator>(std::move(network), job);
}

} // namespace fsdpc
