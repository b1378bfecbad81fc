#pragma once

// Frames over Unix SOCK_SEQPACKET sockets. Names are in the abstract namespace, so they vanish with
// their socket and no file is left behind. No call here blocks past its deadline or raises SIGPIPE,
// and every descriptor is closed on exec. A refusal by the system is an Error{system}.

#include <chrono>
#include <span>
#include <string_view>
#include <utility>

#include "cache/unique_fd.hpp"
#include "runtime/base/deadline.hpp"
#include "runtime/bootstrap/wire.hpp"

namespace jitccl::bootstrap {

/// Empty if the name is taken.
UniqueFd try_listen(std::string_view name);
/// Empty if nobody listens there, or the listener has no room just now.
UniqueFd try_connect(std::string_view name);
/// Empty if nobody is waiting.
UniqueFd try_accept(const UniqueFd& listener);
std::pair<UniqueFd, UniqueFd> socket_pair();

/// Whether the kernel vouches that the other end belongs to this user.
bool is_same_user(const UniqueFd& socket);
/// Waits until one of the sockets has something to read, or has been closed by its other end,
/// but for at most kPollInterval. Returns whether one has.
bool await_any(std::span<const int> sockets, const Deadline& deadline);

/// A frame for an end that has closed is dropped: it is reading that finds out.
void send_frame(const UniqueFd& socket, const Frame& frame, const Deadline& deadline, int fd = -1);
/// Sends a failure frame if that can be done at once. Empty sockets are passed over.
void announce(std::span<const UniqueFd> sockets, const Frame& failure);

struct Received {
  enum class Status { nothing_yet, frame, closed, garbage };
  Status status = Status::nothing_yet;
  Frame frame;
  UniqueFd fd;
};
/// Does not wait. Reports `closed` only after all that was sent before has been read.
Received try_receive(const UniqueFd& socket);

}  // namespace jitccl::bootstrap
