#include "runtime/comm/TwoLevelCommunicator.h"

#include <numeric>

namespace fsdpc {
namespace {

class TwoLevelCommunicator final : public Communicator {
public:
  TwoLevelCommunicator(std::unique_ptr<Communicator> host, std::unique_ptr<Communicator> network, int commonDivisor)
      : host_(std::move(host)), network_(std::move(network)), commonDivisor_(commonDivisor) {}

  int rank() const override { return network_->rank(); }
  int size() const override { return network_->size(); }
  std::vector<std::string> exchange(const std::string &message) override { return network_->exchange(message); }
  std::optional<int> findLostRank() const override { return host_->findLostRank(); }
  std::optional<int> findSilentRank() const override { return host_->findSilentRank(); }

  void registerMemory(const Memory &memory) override { host_->registerMemory(memory); }
  void unregisterMemory(const Memory &memory) override { host_->unregisterMemory(memory); }

  void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    route(group).allGather(stream, renumbered(group), std::move(bucket));
  }
  // Within a host a rank takes what it has a target for, so the audience needs no renumbering.
  void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    route(group).broadcast(stream, renumbered(group), std::move(bucket));
  }
  void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) override {
    route(group).reduceScatter(stream, renumbered(group), std::move(bucket), accumulate);
  }
  void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                 double *results) override {
    route(group).allReduce(stream, renumbered(group), reduction, values, results);
  }
  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    route(group).allReduceInPlace(stream, renumbered(group), std::move(bucket));
  }

private:
  bool isWithinHosts(ProcessGroup group) const {
    return group.runSize > group.size && commonDivisor_ % (group.stride * group.size) == 0;
  }
  Communicator &route(ProcessGroup group) const { return isWithinHosts(group) ? *host_ : *network_; }
  ProcessGroup renumbered(ProcessGroup group) const {
    return isWithinHosts(group) ? ProcessGroup{group.first - (rank() - host_->rank()), group.stride, group.size}
                                : group;
  }

  std::unique_ptr<Communicator> host_;
  std::unique_ptr<Communicator> network_;
  int commonDivisor_;
};

} // namespace

std::unique_ptr<Communicator> combine(std::unique_ptr<Communicator> host, std::unique_ptr<Communicator> network,
                                      const std::vector<int> &ranksOnHosts) {
  const int divisor = std::accumulate(ranksOnHosts.begin(), ranksOnHosts.end(), 0, std::gcd<int, int>);
  return std::make_unique<TwoLevelCommunicator>(std::move(host), std::move(network), divisor);
}

} // namespace fsdpc
