#pragma once

#include "runtime/include/fsdpc/error_codes.h"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace fsdpc {

template <typename... Parts> std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// "[2, 3]"
inline std::string formatShape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return concat("[", text, "]");
}

/// For names that come from a file or a model, and must not steer the terminal.
inline std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; }, '?');
  return text;
}

/// Indented lines, of which the first few stand for a long list.
inline std::string formatList(std::span<const std::string> items) {
  constexpr size_t kMaxShown = 12;
  std::string text;
  for (const std::string &item : items.first(std::min(items.size(), kMaxShown)))
    text += "\n  " + item;
  return items.size() > kMaxShown ? concat(text, "\n  and ", items.size() - kMaxShown, " more") : text;
}

/// A failure on this rank. The message is for the user, and names the cause.
class Error : public std::runtime_error {
public:
  template <typename... Parts>
  explicit Error(const std::string &first, const Parts &...rest) : std::runtime_error(concat(first, rest...)) {}
  template <typename... Parts>
  Error(fsdpc_error_code code, const Parts &...parts) : std::runtime_error(concat(parts...)), code_(code) {}

  fsdpc_error_code code() const { return code_; }

private:
  fsdpc_error_code code_ = FSDPC_CODE_NONE;
};

/// A failure that every rank throws at the same point, so that they stay in step.
class AgreedError : public Error {
public:
  using Error::Error;
};

/// A rank died, left, or fell out of step. The communicator is of no further use.
class CommunicationError : public Error {
public:
  using Error::Error;
};

/// The process lacks a right or a resource. That says nothing about the file that it was for.
class AccessError : public Error {
public:
  using Error::Error;
};

/// Throws for a failed system call, adding the meaning of `errno`.
template <typename... Parts> [[noreturn]] void throwSystemError(const Parts &...parts) {
  const std::error_code code(errno, std::generic_category());
  for (const int lack : {EACCES, EPERM, EMFILE, ENFILE, ENOMEM})
    if (code.value() == lack)
      throw AccessError(concat(parts...), ": ", code.message());
  throw Error(concat(parts...), ": ", code.message());
}

inline fsdpc_error_code codeOf(const std::exception &error) {
  const auto *own = dynamic_cast<const Error *>(&error);
  return own != nullptr ? own->code() : FSDPC_CODE_NONE;
}

/// The message of an exception, without the C++ stack that ATen appends. Messages.cpp defines it.
std::string messageOf(const std::exception &error);

} // namespace fsdpc
