// Each channel has a socket to every peer and an event loop, which the thread that calls `transfer` runs.

#include "runtime/comm/Network.h"

#include "runtime/support/Error.h"

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>
#include <fcntl.h>
#include <sys/resource.h>

#include <list>
#include <map>
#include <mutex>
#include <random>
#include <set>

namespace fsdpc {
namespace {

using asio::ip::tcp;
using Duration = std::chrono::steady_clock::duration;

/// What a rank sends first on a connection that it has made.
struct Greeting {
  /// The listener's, which only the ranks of this job know.
  uint64_t token = 0;
  int64_t rank = 0;
};

struct Listener {
  tcp::endpoint endpoint;
  uint64_t token = 0;
};

class Channel {
public:
  Channel(const Job &job, const asio::ip::address &address)
      : rank_(job.rank), timeout_(std::chrono::ceil<Duration>(job.timeout)), acceptor_(loop_, {address, 0}) {
    for (int peer = 0; peer < job.size; ++peer)
      sockets_.emplace_back(loop_);
  }

  uint16_t port() const { return acceptor_.local_endpoint().port(); }

  /// Connects to the lower ranks, and accepts the higher ones.
  void connect(std::span<const Listener> listeners) {
    std::vector<Greeting> greetings;
    for (const Listener &listener : listeners)
      greetings.push_back({listener.token, rank_});
    for (int peer = 0; peer < std::ssize(sockets_); ++peer)
      if (peer != rank_)
        sending_.insert(peer);
    for (int peer = 0; peer < rank_; ++peer)
      sockets_[peer].async_connect(listeners[peer].endpoint, [this, peer, &greetings](std::error_code error) {
        if (error)
          finish(sending_, peer, error);
        else
          send(peer, {asio::buffer(&greetings[peer], sizeof(Greeting))});
      });
    accept(listeners[rank_].token);
    if (const std::optional<Network::Fault> fault = run())
      throw Error("cannot connect to rank ", fault->peer, " at ", listeners[fault->peer].endpoint, ": ",
                  fault->isTimeout ? "it did not answer in time" : error_.message());
    acceptor_.close();
    for (Arrival &arrival : arrivals_)
      arrival.socket.close();
    for (tcp::socket &socket : sockets_) {
      if (socket.is_open()) {
        socket.set_option(tcp::no_delay(true));
        ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
      }
    }
  }

  /// After a fault, operations stay queued, so the channel must not be used again.
  std::optional<Network::Fault> transfer(std::span<const Network::Message> sends,
                                         std::span<const Network::Message> receives) {
    for (const auto &[peer, buffers] : byPeer<asio::mutable_buffer>(receives)) {
      receiving_.insert(peer);
      asio::async_read(sockets_[peer], buffers, unlimited,
                       [this, peer](std::error_code error, size_t) { finish(receiving_, peer, error); });
    }
    for (const auto &[peer, buffers] : byPeer<asio::const_buffer>(sends)) {
      sending_.insert(peer);
      send(peer, buffers);
    }
    return run();
  }

  /// Any thread may call this. It fails the transfers that wait, here and on the peers.
  void shutDown() {
    for (tcp::socket &socket : sockets_)
      if (socket.is_open())
        ::shutdown(socket.native_handle(), SHUT_RDWR);
  }

private:
  /// A connection that has not said yet whose it is.
  struct Arrival {
    tcp::socket socket;
    Greeting greeting = {};
  };

  /// Asio's default would move 64 KiB with each system call.
  static size_t unlimited(const std::error_code &error, size_t /*bytes*/) { return error ? 0 : SIZE_MAX; }

  template <typename Buffer>
  static std::map<int, std::vector<Buffer>> byPeer(std::span<const Network::Message> messages) {
    std::map<int, std::vector<Buffer>> buffers;
    for (const auto &[peer, bytes] : messages)
      buffers[peer].emplace_back(const_cast<std::byte *>(bytes.data()), bytes.size());
    return buffers;
  }

  void send(int peer, const std::vector<asio::const_buffer> &buffers) {
    asio::async_write(sockets_[peer], buffers, unlimited,
                      [this, peer](std::error_code error, size_t) { finish(sending_, peer, error); });
  }

  /// A stranger's connection, such as a port scanner's, is ignored.
  void accept(uint64_t token) {
    acceptor_.async_accept([this, token](std::error_code error, tcp::socket socket) {
      if (!acceptor_.is_open())
        return;
      if (error)
        throw Error("cannot accept a rank's connection: ", error.message());
      Arrival &arrival = arrivals_.emplace_back(std::move(socket));
      asio::async_read(arrival.socket, asio::buffer(&arrival.greeting, sizeof(Greeting)),
                       [this, token, &arrival](std::error_code failure, size_t) {
                         const auto peer = static_cast<int>(arrival.greeting.rank);
                         if (!failure && arrival.greeting.token == token && peer > rank_ && sending_.erase(peer) != 0)
                           sockets_[peer] = std::move(arrival.socket);
                       });
      accept(token);
    });
  }

  void finish(std::set<int> &pending, int peer, std::error_code error) {
    pending.erase(peer);
    if (error) {
      failedPeer_ = peer;
      error_ = error;
    }
  }

  /// The timeout counts from the last progress.
  std::optional<Network::Fault> run() {
    loop_.restart();
    while (!error_ && !(receiving_.empty() && sending_.empty()))
      if (loop_.run_one_for(timeout_) == 0)
        return Network::Fault{*(receiving_.empty() ? sending_ : receiving_).begin(), /*isTimeout=*/true};
    return error_ ? std::optional(Network::Fault{failedPeer_, /*isTimeout=*/false}) : std::nullopt;
  }

  int rank_;
  Duration timeout_;
  asio::io_context loop_{1};
  tcp::acceptor acceptor_;
  std::vector<tcp::socket> sockets_;
  std::list<Arrival> arrivals_;
  /// The peers that the loop waits for.
  std::set<int> receiving_;
  std::set<int> sending_;
  int failedPeer_ = 0;
  std::error_code error_;
};

/// The default limit of 1,024 open files would end a job at about 300 ranks.
void allowSockets(rlim_t count) {
  constexpr rlim_t kOtherFiles = 512;
  if (rlimit files = {}; ::getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < count + kOtherFiles) {
    files.rlim_cur = std::min(files.rlim_max, files.rlim_cur + count);
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

class TcpNetwork final : public Network {
public:
  TcpNetwork(const Job &job, RendezvousStore &store, const std::string &address) {
    allowSockets(kChannels * job.size);
    std::random_device entropy;
    std::string own = concat(address, " ", std::uniform_int_distribution<uint64_t>()(entropy));
    for (std::optional<Channel> &channel : channels_)
      own += concat(" ", channel.emplace(job, asio::ip::make_address(address)).port());
    store.set(concat("tcp/", job.rank), own);

    std::array<std::vector<Listener>, kChannels> listeners;
    for (int rank = 0; rank < job.size; ++rank) {
      std::istringstream fields(store.get(concat("tcp/", rank)));
      std::string theirs;
      uint64_t token = 0;
      fields >> theirs >> token;
      for (uint16_t port = 0; std::vector<Listener> &ofChannel : listeners) {
        fields >> port;
        ofChannel.push_back({{asio::ip::make_address(theirs), port}, token});
      }
    }
    for (size_t channel = 0; channel < kChannels; ++channel)
      channels_[channel].value().connect(listeners[channel]);
  }

  std::optional<Fault> transfer(uint64_t channel, std::span<const Message> sends,
                                std::span<const Message> receives) override {
    if (const std::scoped_lock lock(mutex_); fault_)
      return fault_;
    const std::optional<Fault> fault = channels_.at(channel).value().transfer(sends, receives);
    const std::scoped_lock lock(mutex_);
    if (fault && !fault_) {
      fault_ = fault;
      for (std::optional<Channel> &each : channels_)
        each.value().shutDown();
    }
    return fault_;
  }

private:
  std::array<std::optional<Channel>, kChannels> channels_;
  std::mutex mutex_;
  std::optional<Fault> fault_;
};

} // namespace

std::unique_ptr<Network> connectOverTcp(const Job &job, RendezvousStore &store, const std::string &address) {
  return std::make_unique<TcpNetwork>(job, store, address);
}

} // namespace fsdpc
