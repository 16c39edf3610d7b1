#include "runtime/comm/LocalSocket.h"

#include "runtime/support/Error.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <thread>

namespace fsdpc {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

File newSocket() {
  File socket(::socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0), "a socket");
  if (socket.descriptor() < 0)
    throwSystemError("cannot create a socket");
  return socket;
}

/// Calls `bind` or `connect` with the abstract address for `name`.
int callWithAddress(decltype(::connect) call, const File &socket, const std::string &name) {
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  const std::string path = concat("fsdpc/", ::geteuid(), "/", std::hash<std::string>()(name));
  path.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.descriptor(), reinterpret_cast<const sockaddr *>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + path.size());
}

/// A message of some bytes, with room for one file descriptor.
struct Envelope {
  Envelope(const std::byte *data, size_t size) : bytes{const_cast<std::byte *>(data), size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

bool shouldRetry() { return errno == EAGAIN || errno == EINTR; }

} // namespace

LocalSocket LocalSocket::listen(const std::string &name) {
  File socket = newSocket();
  if (callWithAddress(::bind, socket, name) != 0 || ::listen(socket.descriptor(), SOMAXCONN) != 0)
    throwSystemError("cannot wait for the other ranks (is another job using the same MASTER_PORT?)");
  return LocalSocket(std::move(socket));
}

LocalSocket LocalSocket::connect(const std::string &name, const Check &check) {
  LocalSocket link(newSocket());
  while (callWithAddress(::connect, link.socket_, name) != 0) {
    if (errno != ECONNREFUSED && !shouldRetry())
      throwSystemError("cannot reach rank 0");
    check();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (!link.isSameUser())
    throw Error("another user's process listens under this job's name");
  return link;
}

LocalSocket LocalSocket::accept(const Check &check) const {
  while (true) {
    waitFor(POLLIN, check);
    LocalSocket link(File(::accept4(socket_.descriptor(), nullptr, nullptr, kSocketFlags), "a socket"));
    if (link.socket_.descriptor() < 0 && !shouldRetry() && errno != ECONNABORTED)
      throwSystemError("cannot accept another rank");
    if (link.isSameUser())
      return link;
  }
}

bool LocalSocket::isSameUser() const {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return ::getsockopt(socket_.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

void LocalSocket::waitFor(short events, const Check &check) const {
  pollfd request = {socket_.descriptor(), events, 0};
  while (::poll(&request, 1, kCheckInterval.count()) <= 0)
    check();
}

bool LocalSocket::send(std::string_view bytes, int descriptor, const Check &check) const {
  const uint64_t size = bytes.size();
  return sendBytes(std::as_bytes(std::span(&size, 1)), descriptor, check) &&
         sendBytes(std::as_bytes(std::span(bytes)), -1, check);
}

std::optional<Parcel> LocalSocket::receive(const Check &check) const {
  Parcel parcel;
  uint64_t size = 0;
  if (!receiveBytes(std::as_writable_bytes(std::span(&size, 1)), parcel.file, check))
    return std::nullopt;
  parcel.bytes.resize(size);
  if (!receiveBytes(std::as_writable_bytes(std::span(parcel.bytes)), parcel.file, check))
    return std::nullopt;
  return parcel;
}

bool LocalSocket::sendBytes(std::span<const std::byte> bytes, int descriptor, const Check &check) const {
  while (!bytes.empty()) {
    Envelope envelope(bytes.data(), bytes.size());
    if (cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header); descriptor >= 0) {
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
    } else {
      envelope.header.msg_controllen = 0;
    }
    const ssize_t sent = ::sendmsg(socket_.descriptor(), &envelope.header, MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(sent);
      descriptor = -1;
    } else if (shouldRetry()) {
      waitFor(POLLOUT, check);
    } else if (errno == EPIPE || errno == ECONNRESET) {
      return false;
    } else {
      throwSystemError("cannot send to another rank");
    }
  }
  return true;
}

bool LocalSocket::receiveBytes(std::span<std::byte> bytes, File &file, const Check &check) const {
  while (!bytes.empty()) {
    Envelope envelope(bytes.data(), bytes.size());
    const ssize_t received = ::recvmsg(socket_.descriptor(), &envelope.header, MSG_CMSG_CLOEXEC);
    if (received < 0 && shouldRetry()) {
      waitFor(POLLIN, check);
      continue;
    }
    if (received <= 0)
      return false;
    if ((envelope.header.msg_flags & MSG_CTRUNC) != 0)
      throw Error("cannot receive another rank's memory: too many files are open (see ulimit -n)");
    if (const cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
      file = File(descriptor, "another rank's memory");
    }
    bytes = bytes.subspan(received);
  }
  return true;
}

} // namespace fsdpc
