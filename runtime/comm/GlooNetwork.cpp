// A library of its own, because LibTorch exports the symbols of another Gloo, without its headers.

#include "runtime/comm/Network.h"

#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <list>
#include <mutex>

namespace fsdpc {
namespace {

class GlooStore final : public gloo::rendezvous::Store {
public:
  explicit GlooStore(MeetingPoint &point) : point_(point) {}

  void set(const std::string &key, const std::vector<char> &data) override {
    point_.set("gloo/" + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string &key) override {
    const std::string value = point_.get("gloo/" + key);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string> & /*keys*/) override {}

private:
  MeetingPoint &point_;
};

class GlooNetwork final : public Network {
public:
  GlooNetwork(const Job &job, MeetingPoint &point, const gloo::transport::tcp::attr &where)
      : device_(gloo::transport::tcp::CreateDevice(where)), context_(job.rank, job.size) {
    context_.setTimeout(std::chrono::ceil<std::chrono::milliseconds>(job.timeout));
    GlooStore store(point);
    context_.connectFullMesh(store, device_);
  }

  std::optional<Fault> transfer(uint64_t channel, std::span<const Message> sends,
                                std::span<const Message> receives) override {
    const auto start = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    const auto own = pending_.emplace(pending_.end());
    const auto messageAt = [&](size_t n) { return n < receives.size() ? receives[n] : sends[n - receives.size()]; };
    size_t number = 0;
    try {
      for (; !fault_ && number < receives.size() + sends.size(); ++number) {
        const auto [peer, bytes] = messageAt(number);
        auto &buffer =
            own->emplace_back(context_.createUnboundBuffer(const_cast<std::byte *>(bytes.data()), bytes.size()));
        number < receives.size() ? buffer->recv(peer, channel) : buffer->send(peer, channel);
      }
      for (number = 0; !fault_ && number < own->size(); ++number) {
        lock.unlock();
        number < receives.size() ? (*own)[number]->waitRecv() : (*own)[number]->waitSend();
        lock.lock();
      }
    } catch (const std::exception &) {
      if (!lock)
        lock.lock();
      close({messageAt(number).peer, std::chrono::steady_clock::now() - start >= context_.getTimeout()});
    }
    pending_.erase(own);
    return fault_;
  }

private:
  /// Ends the other threads' waits, and the other ranks'.
  void close(Fault fault) {
    if (fault_)
      return;
    fault_ = fault;
    for (const auto &buffers : pending_) {
      for (const auto &buffer : buffers) {
        buffer->abortWaitRecv();
        buffer->abortWaitSend();
      }
    }
    context_.closeConnections();
  }

  std::shared_ptr<gloo::transport::Device> device_;
  gloo::rendezvous::Context context_;
  std::mutex mutex_;
  std::list<std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>>> pending_;
  std::optional<Fault> fault_;
};

} // namespace

Network *fsdpc_connect_gloo(const Job &job, MeetingPoint &point, const std::string &interface,
                            const std::string &address) {
  gloo::transport::tcp::attr where;
  (interface.empty() ? where.hostname : where.iface) = interface.empty() ? address : interface;
  return new GlooNetwork(job, point, where);
}

} // namespace fsdpc
