#pragma once

#include "runtime/support/File.h"

#include <chrono>
#include <functional>
#include <optional>

namespace fsdpc {

/// Bytes, and perhaps a file descriptor, on their way to another process.
struct Parcel {
  std::string bytes;
  File file;
};

/// A Unix socket between two processes of one user. Its name is abstract, so it leaves no file.
class LocalSocket {
public:
  /// Called every so often during a wait. It ends the wait by throwing.
  using Check = std::function<void()>;
  static constexpr std::chrono::milliseconds kCheckInterval{100};

  static LocalSocket listen(const std::string &name);
  /// Waits until something listens under the name.
  static LocalSocket connect(const std::string &name, const Check &check);
  LocalSocket accept(const Check &check) const;

  /// These report a closed peer by their result.
  [[nodiscard]] bool send(std::string_view bytes, int descriptor, const Check &check) const;
  std::optional<Parcel> receive(const Check &check) const;

private:
  explicit LocalSocket(File socket) : socket_(std::move(socket)) {}
  void waitFor(short events, const Check &check) const;
  bool sendBytes(std::span<const std::byte> bytes, int descriptor, const Check &check) const;
  bool receiveBytes(std::span<std::byte> bytes, File &file, const Check &check) const;
  bool isSameUser() const;

  File socket_;
};

} // namespace fsdpc
