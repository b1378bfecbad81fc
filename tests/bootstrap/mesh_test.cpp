#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <latch>

#include "tests/bootstrap/ranks.hpp"

namespace jitccl::bootstrap {
namespace {

using test::error_of;
using test::expect;
using test::in_mesh;
using test::kBrief;
using test::kPatient;

/// Every rank sends a file that holds its rank, and reads those of the others.
bool files_arrive(Mesh& mesh) {
  const int rank = mesh.rank();
  const UniqueFd file(::memfd_create("rank", MFD_CLOEXEC));
  bool right = ::write(file.get(), &rank, sizeof rank) == sizeof rank;
  const auto messages = mesh.exchange("share", "", kPatient, file.get());
  for (int peer = 0; peer < mesh.world(); ++peer) {
    if (peer == rank) continue;
    int content = -1;
    right &= ::pread(messages[peer].fd.get(), &content, sizeof content, 0) > 0 && content == peer;
    right &= ::fcntl(messages[peer].fd.get(), F_GETFD) == FD_CLOEXEC;
  }
  return right && !messages[rank].fd;
}

TEST_CASE("1 to 8 ranks get each other's messages, from empty to the largest, in rank order") {
  for (int world = 1; world <= kMaxWorld; ++world) {
    in_mesh(world, [&](Mesh& mesh) {
      for (const std::size_t size :
           {Mesh::kMaxMessageBytes, std::size_t{0}, Mesh::kMaxMessageBytes, std::size_t{7}}) {
        const auto text = [&](int rank) { return std::string(size, static_cast<char>(rank)); };
        const auto messages = mesh.exchange("talk", text(mesh.rank()), kPatient);
        CHECK(messages.size() == world);
        for (int peer = 0; peer < world; ++peer) CHECK(messages[peer].bytes == text(peer));
      }
    });
  }
}

TEST_CASE("descriptors pass between threads, and none is leaked") {
  const auto before = test::open_descriptors();
  in_mesh(8, [](Mesh& mesh) { CHECK(files_arrive(mesh)); });
  CHECK(test::open_descriptors() == before);
}

TEST_CASE("descriptors pass between processes, and none survives an exec") {
  const std::string group = unique_group();
  std::deque<test::Child> children;
  for (int rank = 1; rank < 5; ++rank) {
    children.emplace_back([&] {
      Mesh mesh(group, rank, 5, kPatient);
      return files_arrive(mesh);
    });
  }
  const auto before = test::open_descriptors();
  Mesh mesh(group, 0, 5, kPatient);
  CHECK(test::open_descriptors().size() == before.size() + 4);
  for (const int fd : test::open_descriptors()) {
    if (!std::ranges::binary_search(before, fd)) CHECK(::fcntl(fd, F_GETFD) == FD_CLOEXEC);
  }
  CHECK(files_arrive(mesh));
  for (test::Child& child : children) CHECK(child.succeeded());
}

TEST_CASE("pairs exchange on their own, and then all together") {
  in_mesh(5, [](Mesh& mesh) {
    const int rank = mesh.rank();
    if (rank < 4) {
      const auto messages = mesh.exchange("pair", std::to_string(rank), kPatient, -1,
                                          mask_of(rank) | mask_of(rank ^ 1));
      CHECK(messages[rank ^ 1].bytes == std::to_string(rank ^ 1));
      CHECK(messages[rank ^ 2].bytes.empty());
    }
    for (const Message& message : mesh.exchange("all", "x", kPatient)) CHECK(message.bytes == "x");
  });
}

TEST_CASE("ranks that disagree on who takes part are told so") {
  std::latch done(2);
  in_mesh(3, [&](Mesh& mesh) {
    if (mesh.rank() == 2) {
      done.wait();
      return;
    }
    const RankMask ranks = mesh.rank() == 0 ? 0b011 : 0b111;
    expect(error_of([&] { mesh.exchange("pair", "", kPatient, -1, ranks); }), ErrorCode::mismatch,
           mesh.rank() ^ 1, "with other ranks");
    done.count_down();
  });
}

TEST_CASE("a bad argument is refused and the mesh stays usable") {
  in_mesh(2, [](Mesh& mesh) {
    const auto refused = [&](const std::string& step, const std::string& bytes, int fd,
                             RankMask ranks, const char* words) {
      expect(error_of([&] { mesh.exchange(step, bytes, kPatient, fd, ranks); }),
             ErrorCode::invalid_argument, -1, words);
    };
    refused("a", std::string(Mesh::kMaxMessageBytes + 1, 'x'), -1, kEveryRank, "32 KiB");
    refused(std::string(Mesh::kMaxStepBytes + 1, 'x'), "", -1, kEveryRank, "1 KiB");
    refused("a", "", 1 << 20, kEveryRank, "not open");
    refused("a", "", -1, 0b111, "beyond the world size");
    refused("a", "", -1, mask_of(mesh.rank() ^ 1), "include the caller");
    CHECK(mesh.exchange("a", "fine", Mesh::Timeout::max())[1].bytes == "fine");
  });
}

TEST_CASE("a rank at another step is named, and the mesh refuses further work") {
  in_mesh(4, [](Mesh& mesh) {
    const bool odd = mesh.rank() == 2;
    const Error error = error_of([&] { mesh.exchange(odd ? "free" : "allocate", "", kPatient); });
    CHECK(error.code() == ErrorCode::mismatch);
    if (!odd) expect(error, ErrorCode::mismatch, 2, "rank 2 is at \"free\"");
    expect(error_of([&] { mesh.exchange("next", "", kPatient); }), error.code(), error.rank(),
           error.what());
  });
}

TEST_CASE("a killed rank is named without waiting for the deadline") {
  const std::string group = unique_group();
  const test::Child victim([&] {
    const Mesh mesh(group, 2, 3, kPatient);
    return ::raise(SIGKILL) == 0;
  });
  test::in_threads(2, [&](int rank) {
    Mesh mesh(group, rank, 3, kPatient);
    expect(error_of([&] { mesh.exchange("load", "", kPatient); }), ErrorCode::peer_failed, 2,
           "lost rank 2");
  });
}

TEST_CASE("those who wait for a rank that gave up name the culprit, not the messenger") {
  std::latch done(3);
  in_mesh(3, [&](Mesh& mesh) {
    const auto meet = [&](Mesh::Timeout timeout, RankMask ranks) {
      expect(error_of([&] { mesh.exchange("pair", "", timeout, -1, ranks); }), ErrorCode::timeout,
             2, "pair: rank 1 waited 50 ms for rank 2");
    };
    if (mesh.rank() == 0) meet(kPatient, 0b011);
    if (mesh.rank() == 1) meet(kBrief, 0b110);
    done.arrive_and_wait();
  });
}

TEST_CASE("signals do not break a wait") {
  struct sigaction quiet{};
  struct sigaction previous{};
  quiet.sa_handler = [](int) {};
  ::sigaction(SIGUSR1, &quiet, &previous);
  const std::string group = unique_group();
  const pthread_t waiter = ::pthread_self();
  const auto pester = [&] {
    for (int count = 0; count < 20; ++count) {
      ::pthread_kill(waiter, SIGUSR1);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  };
  std::jthread other([&] {
    pester();
    Mesh mesh(group, 1, 2, kPatient);
    pester();
    mesh.exchange("talk", "late", kPatient);
  });
  CHECK(Mesh(group, 0, 2, kPatient).exchange("talk", "", kPatient)[1].bytes == "late");
  other.join();
  ::sigaction(SIGUSR1, &previous, nullptr);
}

}  // namespace
}  // namespace jitccl::bootstrap
