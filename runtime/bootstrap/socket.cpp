#include "runtime/bootstrap/socket.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <system_error>

namespace jitccl::bootstrap {
namespace {

// Non-blocking sockets never sleep, so only poll can be interrupted by a signal.
constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

[[noreturn]] void refused(std::string_view action, int error = errno) {
  throw Error(ErrorCode::system, fmt::format("cannot {} to reach the other ranks: {}", action,
                                             std::generic_category().message(error)));
}

/// Makes a socket and binds or connects it. Empty if that fails with one of the `expected` errors.
UniqueFd open_at(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t),
                 std::initializer_list<int> expected) {
  UniqueFd socket(::socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0));
  if (!socket) refused("create a socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  // The leading zero byte selects the abstract namespace.
  const std::size_t size = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size);
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) == 0) return socket;
  if (std::ranges::find(expected, errno) == expected.end()) refused("open a socket");
  return {};
}

void await(std::span<pollfd> sockets, const Deadline& deadline) {
  const auto patience = static_cast<int>(std::min(deadline.left(), kPollInterval).count());
  if (::poll(sockets.data(), sockets.size(), patience) < 0 && errno != EINTR) {
    refused("wait on a socket");
  }
  deadline.check_interrupt();
}

/// One packet, with room for one descriptor.
struct Envelope {
  // Not the padded size, which would let a second descriptor in.
  static constexpr std::size_t kControlBytes = CMSG_LEN(sizeof(int));

  explicit Envelope(std::string& packet) : data{packet.data(), packet.size()} {}
  Envelope(const Envelope&) = delete;

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = kControlBytes};
};

/// Returns 0 or errno.
int try_send(const UniqueFd& socket, std::string& packet, int fd) {
  Envelope envelope(packet);
  if (fd < 0) {
    envelope.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  return ::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0 ? errno : 0;
}

}  // namespace

UniqueFd try_listen(std::string_view name) {
  UniqueFd socket = open_at(name, ::bind, {EADDRINUSE});
  if (socket && ::listen(socket.get(), SOMAXCONN) < 0) refused("listen on a socket");
  return socket;
}

UniqueFd try_connect(std::string_view name) {
  return open_at(name, ::connect, {ECONNREFUSED, EAGAIN});
}

UniqueFd try_accept(const UniqueFd& listener) {
  UniqueFd socket(::accept4(listener.get(), nullptr, nullptr, kFlags));
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) refused("accept a connection");
  return socket;
}

std::pair<UniqueFd, UniqueFd> socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | kFlags, 0, ends.data()) < 0) refused("create sockets");
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

bool is_same_user(const UniqueFd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

bool await_any(std::span<const int> sockets, const Deadline& deadline) {
  std::vector<pollfd> states;
  for (const int socket : sockets) states.push_back({.fd = socket, .events = POLLIN});
  await(states, deadline);
  return std::ranges::any_of(states, &pollfd::revents);
}

void send_frame(const UniqueFd& socket, const Frame& frame, const Deadline& deadline, int fd) {
  std::string packet = encode(frame);
  int error = try_send(socket, packet, fd);
  while (error == EAGAIN && !deadline.passed()) {
    pollfd state{.fd = socket.get(), .events = POLLOUT};
    await({&state, 1}, deadline);
    error = try_send(socket, packet, fd);
  }
  if (error != 0 && error != EPIPE && error != ECONNRESET) refused("send a message", error);
}

void announce(std::span<const UniqueFd> sockets, const Frame& failure) {
  std::string packet = encode(failure);
  for (const UniqueFd& socket : sockets) {
    if (socket) try_send(socket, packet, -1);
  }
}

Received try_receive(const UniqueFd& socket) {
  std::string packet(kMaxFrameBytes, '\0');
  Envelope envelope(packet);
  ssize_t size = 0;
  // A close can be reported ahead of the last packet: as one ECONNRESET, if that end had packets
  // unread, and as the end of file, if it came just after the kernel had looked at the queue.
  for (int attempt = 0; attempt < 3 && size == 0; ++attempt) {
    envelope.header.msg_controllen = Envelope::kControlBytes;
    size = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    if (size < 0 && errno == ECONNRESET) size = 0;
  }
  if (size < 0 && errno == EAGAIN) return {};
  if (size == 0) return {.status = Received::Status::closed};
  if (size < 0) refused("receive a message");

  Received received{.status = Received::Status::garbage};
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    received.fd = UniqueFd(fd);
  }
  packet.resize(static_cast<std::size_t>(size));
  std::optional<Frame> frame = decode(packet);
  if (!frame || (envelope.header.msg_flags & MSG_TRUNC) != 0) return received;
  // The kernel drops a descriptor for which the receiver's table has no room.
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0 && !received.fd)
    refused("take a descriptor", EMFILE);
  received.status = Received::Status::frame;
  received.frame = std::move(*frame);
  return received;
}

}  // namespace jitccl::bootstrap
