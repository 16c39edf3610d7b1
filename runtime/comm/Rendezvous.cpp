#include "runtime/comm/Rendezvous.h"

#include "runtime/comm/MasterStore.h"
#include "runtime/comm/NetworkCommunicator.h"
#include "runtime/comm/SharedMemoryCommunicator.h"
#include "runtime/comm/TwoLevelCommunicator.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Processes.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <set>

namespace fsdpc {
namespace {

/// The address from which this host would reach another; or "". Nothing is sent.
std::string addressTowards(const std::string &host) {
  addrinfo wanted = {};
  wanted.ai_socktype = SOCK_DGRAM;
  addrinfo *found = nullptr;
  if (::getaddrinfo(host.c_str(), "9", &wanted, &found) != 0)
    return "";
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const File socket(::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), "a socket");
    sockaddr_storage own = {};
    auto *address = reinterpret_cast<sockaddr *>(&own);
    socklen_t size = sizeof(own);
    std::array<char, NI_MAXHOST> text = {};
    if (::connect(socket.descriptor(), found->ai_addr, found->ai_addrlen) == 0 &&
        ::getsockname(socket.descriptor(), address, &size) == 0 &&
        ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0)
      return text.data();
  }
  return "";
}

/// Its IPv4 address, if it has one. A link-local one is of no use, since its scope differs between hosts.
std::string addressOfInterface(const std::string &name) {
  ifaddrs *list = nullptr;
  if (::getifaddrs(&list) != 0)
    throwSystemError("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(list, ::freeifaddrs);
  for (const sa_family_t family : {AF_INET, AF_INET6})
    for (const ifaddrs *each = list; each != nullptr; each = each->ifa_next)
      if (std::array<char, NI_MAXHOST> text = {};
          each->ifa_name == name && each->ifa_addr != nullptr && each->ifa_addr->sa_family == family &&
          ::getnameinfo(each->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) ==
              0 &&
          std::ranges::count(text, '%') == 0)
        return text.data();
  throw Error("GLOO_SOCKET_IFNAME names '", printable(name), "', but no interface of that name has an address");
}

std::string hostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool isLoopback(const std::string &address) { return address == "::1" || address.starts_with("127."); }

struct Arrival {
  std::string host;
  std::string address;
};

std::vector<Arrival> introduce(const Job &job, RendezvousStore &store, const Arrival &own) {
  store.set(concat("rank/", job.rank), concat(own.address, "\n", own.host));
  std::vector<Arrival> arrivals;
  for (int rank = 0; rank < job.size; ++rank) {
    std::string text;
    try {
      text = store.get(concat("rank/", rank));
    } catch (const std::exception &error) {
      throw Error("rank ", rank, " did not come (", messageOf(error), ")");
    }
    arrivals.push_back({text.substr(text.find('\n') + 1), text.substr(0, text.find('\n'))});
  }
  return arrivals;
}

std::unique_ptr<Communicator> connect(const Job &job, RendezvousStore &store, const std::vector<Arrival> &arrivals) {
  // On the master, its own name often means the loopback address.
  std::string address = arrivals[job.rank].address;
  for (const Arrival &other : arrivals)
    if (isLoopback(address) && !other.address.empty() && !isLoopback(other.address))
      address = addressTowards(other.address);
  // The variable is that of PyTorch's process groups on the CPU, which a cluster sets already.
  const std::string interfaces = variable("GLOO_SOCKET_IFNAME");
  if (address.empty() && interfaces.empty())
    throw Error("this host has no route to that of rank 0; GLOO_SOCKET_IFNAME can name its interface");
  if (!interfaces.empty())
    address = addressOfInterface(interfaces.substr(0, interfaces.find(',')));
  return communicateOver(connectOverTcp(job, store, address), job);
}

Rendezvous meetAt(const Job &job, RendezvousStore &store, const std::string &host) {
  if (std::random_device entropy; job.rank == 0) {
    store.set("name", concat(entropy(), "/", entropy()));
    store.set("master_host", hostName());
  }
  const std::vector<Arrival> arrivals = introduce(
      job, store, {host, addressTowards(job.masterAddress.empty() ? store.get("master_host") : job.masterAddress)});
  const auto isHere = [&](const Arrival &arrival) { return arrival.host == host; };
  Job local{.rank = static_cast<int>(std::count_if(arrivals.begin(), arrivals.begin() + job.rank, isHere)),
            .size = static_cast<int>(std::ranges::count_if(arrivals, isHere)),
            .name = concat(store.get("name"), "/", host),
            .timeout = job.timeout};
  local.firstRank = job.rank - local.rank;
  if (local.size == job.size)
    return {joinSharedMemory(local), local.rank, local.size, job.timeout};

  std::unique_ptr<Communicator> communicator = connect(job, store, arrivals);
  std::vector<int> runs;
  std::set<std::string> hosts;
  for (int rank = 0; rank < job.size; ++rank) {
    if (rank == 0 || arrivals[rank].host != arrivals[rank - 1].host)
      runs.push_back(0);
    ++runs.back();
    hosts.insert(arrivals[rank].host);
  }
  if (runs.size() == hosts.size())
    communicator = combine(joinSharedMemory(local), std::move(communicator), runs);
  // The store may end with rank 0, so that goes on only when all have done with it.
  communicator->exchange("");
  return {std::move(communicator), local.rank, local.size, job.timeout};
}

} // namespace

std::string hostIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  // The sockets through which ranks share memory belong to a network namespace.
  return concat(hostName(), " ", boot, " ", std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

Rendezvous meet(const Job &job, const std::string &host) {
  endWithLauncher();
  if (!job.mayBeSpread || job.size == 1)
    return {joinSharedMemory(job), job.rank, job.size, job.timeout};
  try {
    return meetAt(job, *(job.rendezvousStore ? job.rendezvousStore : openMasterStore(job)), host);
  } catch (const std::exception &error) {
    throw CommunicationError("the ranks could not meet",
                             job.rendezvousStore ? "" : concat(" at ", job.masterAddress, ":", job.masterPort), ": ",
                             messageOf(error));
  }
}

} // namespace fsdpc
