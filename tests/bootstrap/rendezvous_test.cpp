#include "runtime/bootstrap/rendezvous.hpp"

#include <sys/socket.h>

#include <array>

#include "tests/bootstrap/ranks.hpp"
#include "tests/support/skip.hpp"

namespace jitccl::bootstrap {
namespace {

using test::error_of;
using test::expect;
using test::in_threads;
using test::kBrief;
using test::kPatient;
using Status = Received::Status;

Error join_error(const std::string& group, int rank, int world, Mesh::Timeout timeout = kPatient) {
  return error_of([&] { const Mesh mesh(group, rank, world, timeout); });
}

bool joins(const std::string& group, int rank, int world) {
  return Mesh(group, rank, world, kPatient).exchange("talk", "hi", kPatient).back().bytes == "hi";
}

/// Connects once somebody listens.
UniqueFd call(const std::string& name) {
  for (const Deadline deadline(kPatient); !deadline.passed(); std::this_thread::yield()) {
    if (UniqueFd socket = try_connect(name)) return socket;
  }
  return {};
}

void await(const UniqueFd& socket) {
  const Deadline deadline(kPatient);
  while (!await_any(std::array{socket.get()}, deadline)) REQUIRE_FALSE(deadline.passed());
}

Received next(const UniqueFd& socket) {
  await(socket);
  return try_receive(socket);
}

void send(const UniqueFd& socket, const Frame& frame) {
  send_frame(socket, frame, Deadline(kPatient));
}

TEST_CASE("a frame survives the wire, and a damaged one is refused") {
  const Frame frame{.kind = FrameKind::message,
                    .rank = 3,
                    .ranks = 0b101,
                    .step = "step",
                    .bytes = {'a', '\0', 'b'}};
  const std::string packet = encode(frame);
  const Frame back = decode(packet).value();
  CHECK(back.step == frame.step);
  CHECK(back.bytes == frame.bytes);
  CHECK(encode(back) == packet);

  for (std::size_t size = 0; size < kHeaderBytes + frame.step.size(); ++size)
    CHECK_FALSE(decode(packet.substr(0, size)));
  CHECK_FALSE(decode("x" + packet));
  for (const Frame& bad :
       {Frame{.kind = FrameKind{5}}, Frame{.rank = -1}, Frame{.rank = 2, .world = 2},
        Frame{.world = 9}, Frame{.kind = FrameKind::link, .rank = 8}, Frame{.ranks = 256},
        Frame{.step = std::string(Mesh::kMaxStepBytes + 1, 'x')},
        Frame{.bytes = std::string(Mesh::kMaxMessageBytes + 1, 'x')}}) {
    CHECK_FALSE(decode(encode(bad)));
  }
}

TEST_CASE("what was sent before a close is delivered, though the sender left a packet unread") {
  auto [mine, theirs] = socket_pair();
  send(mine, {.bytes = "never read"});
  send(theirs, {.bytes = "last words"});
  theirs.reset();
  CHECK(next(mine).frame.bytes == "last words");
  CHECK(next(mine).status == Status::closed);
  CHECK_NOTHROW(send(mine, {}));
}

TEST_CASE("an impossible rank or world size is refused") {
  expect(join_error("g", 0, 9), ErrorCode::unsupported, -1, "1 to 8 ranks");
  expect(join_error("g", 0, 0), ErrorCode::invalid_argument, -1, "1 to 8 ranks");
  expect(join_error("g", 2, 2), ErrorCode::invalid_argument, -1, "from 0 to 1");
  expect(join_error("g", -1, 2), ErrorCode::invalid_argument, -1, "from 0 to 1");
}

TEST_CASE("a group's name, which may be any text, can be used again at once") {
  const std::string group = unique_group() + std::string(500, '/') + '\0';
  in_threads(8, [&](int rank) {
    for (int round = 0; round < 40; ++round) {
      Mesh mesh(group, rank, 8, kPatient);
      // Mostly with no exchange, so that fast ranks run ahead into the next join.
      if (round % 8 != 7) continue;
      const std::string text = std::to_string(round);
      for (const Message& message : mesh.exchange("round", text, kPatient))
        CHECK(message.bytes == text);
    }
  });
}

TEST_CASE("a duplicate rank and a differing world size are errors on both sides") {
  const std::string group = unique_group();
  const auto before = test::open_descriptors();
  in_threads(2, [&](int) {
    expect(join_error(group, 1, 3), ErrorCode::mismatch, 1, "two ranks claim to be rank 1");
  });
  in_threads(2, [&](int rank) {
    const Error error = join_error(group, rank, 2 + rank);
    CHECK(error.rank() >= 0);
    expect(error, ErrorCode::mismatch, error.rank(), "world size");
  });
  CHECK(test::open_descriptors() == before);
}

TEST_CASE("a rank that never comes is named") {
  expect(join_error(unique_group(), 1, 3, kBrief), ErrorCode::timeout, 0,
         "rank 1 waited 50 ms for rank 0, rank 2.");
}

TEST_CASE("a guest that gives up names the rank that the host's roster lacks") {
  const std::string group = unique_group();
  const UniqueFd listener = try_listen(meeting_place(group));
  const std::jthread guest([&] {
    expect(join_error(group, 1, 4, std::chrono::seconds(1)), ErrorCode::timeout, 3, "for rank 3.");
  });
  await(listener);
  const UniqueFd socket = try_accept(listener);
  CHECK(next(socket).frame.rank == 1);
  send(socket, {.kind = FrameKind::roster, .rank = 2, .ranks = 0b0111});
  CHECK(to_error(next(socket).frame).rank() == 3);
}

TEST_CASE("the host names a guest that leaves, and passes on what a guest reports") {
  const std::string group = unique_group();
  Error expected(ErrorCode::peer_failed, "lost rank 1", 1);
  SUBCASE("it leaves") {}
  SUBCASE("it gives up") { expected = Error(ErrorCode::timeout, "waited for rank 3", 3); }
  const auto check = [&](const Error& error) {
    expect(error, expected.code(), expected.rank(), expected.what());
  };

  const std::jthread host([&] { check(join_error(group, 0, 4)); });
  const UniqueFd witness = call(meeting_place(group));
  send(witness, {.rank = 2, .world = 4});
  CHECK(next(witness).frame.ranks == 0b0101);
  UniqueFd guest = call(meeting_place(group));
  send(guest, {.rank = 1, .world = 4});
  CHECK(next(witness).frame.ranks == 0b0111);
  if (expected.code() == ErrorCode::timeout) send(guest, to_failure(expected, 1));
  guest.reset();
  check(to_error(next(witness).frame));
}

TEST_CASE("another version of the protocol is reported") {
  const std::string group = unique_group();
  const std::jthread host(
      [&] { expect(join_error(group, 0, 2), ErrorCode::mismatch, -1, "versions 2 and 99"); });
  send(call(meeting_place(group)), {.version = 99});
}

TEST_CASE("silent and babbling callers do not disturb the rendezvous") {
  const std::string group = unique_group();
  const std::jthread host([&] { CHECK(joins(group, 0, 2)); });
  std::array<UniqueFd, 50> callers;
  for (UniqueFd& caller : callers) caller = call(meeting_place(group));
  CHECK(::send(callers.back().get(), "", 0, 0) == 0);
  for (const std::string& noise :
       {std::string("GET /"), std::string(100'000, 'x'), encode({.kind = FrameKind::failure})}) {
    const UniqueFd caller = call(meeting_place(group));
    CHECK(::send(caller.get(), noise.data(), noise.size(), 0) == std::ssize(noise));
    CHECK(next(caller).status == Status::closed);
  }
  CHECK(joins(group, 1, 2));
}

TEST_SUITE("other user") {
  constexpr uid_t kOtherUser = 65534;

  bool can_switch_user() {
    if (::geteuid() == 0 && test::Child([] { return ::setuid(kOtherUser) == 0; }).succeeded())
      return true;
    test::skip("only root can act as another user");
    return false;
  }

  TEST_CASE("another user's hello is not heard") {
    if (!can_switch_user()) return;
    const std::string group = unique_group();
    const std::string name = meeting_place(group);
    test::Child stranger([&] {
      if (::setuid(kOtherUser) != 0 || meeting_place(group) == name) return false;
      const UniqueFd socket = call(name);
      send(socket, {.rank = 1, .world = 2});
      return next(socket).status == Status::closed;
    });
    const std::jthread host([&] { CHECK(joins(group, 0, 2)); });
    CHECK(stranger.succeeded());
    CHECK(joins(group, 1, 2));
  }

  TEST_CASE("ranks say nothing to another user who holds their name, and meet elsewhere") {
    if (!can_switch_user()) return;
    const std::string group = unique_group();
    const std::string name = meeting_place(group);
    const auto [ours, theirs] = socket_pair();
    test::Child stranger([&, &parent = theirs] {
      if (::setuid(kOtherUser) != 0) return false;
      const UniqueFd listener = try_listen(name);
      send(parent, {});
      next(parent);
      return next(try_accept(listener)).status == Status::closed &&
             next(try_accept(listener)).status == Status::closed;
    });
    next(ours);
    in_threads(2, [&](int rank) { CHECK(joins(group, rank, 2)); });
    send(ours, {});
    CHECK(stranger.succeeded());
  }
}

}  // namespace
}  // namespace jitccl::bootstrap
