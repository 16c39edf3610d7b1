#include "runtime/comm/MasterStore.h"

#include "runtime/support/Error.h"

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace fsdpc {
namespace {

class MasterStore final : public RendezvousStore {
public:
  explicit MasterStore(const Job &job) {
    // Both outlive a trainer: the ranks make their next ones at different times.
    static auto &store = *new c10::intrusive_ptr<c10d::Store>();
    static int rendezvousCount = 0;
    if (!store) {
      c10d::TCPStoreOptions options;
      options.port = job.masterPort;
      options.isServer = job.rank == 0 && !job.hasAgentStore;
      options.waitWorkers = false;
      options.timeout = std::chrono::ceil<std::chrono::milliseconds>(job.timeout);
      options.multiTenant = true;
      store = c10::make_intrusive<c10d::TCPStore>(job.masterAddress, options);
    }
    store_ = store;
    prefix_ = concat("fsdpc/", job.name, "/", rendezvousCount++, "/");
  }

  void set(const std::string &key, const std::string &value) override { store_->set(prefix_ + key, value); }
  std::string get(const std::string &key) override { return store_->get_to_str(prefix_ + key); }

private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::string prefix_;
};

} // namespace

std::shared_ptr<RendezvousStore> openMasterStore(const Job &job) { return std::make_shared<MasterStore>(job); }

} // namespace fsdpc
