// Jobs that scripts start with the same variables, as real processes.

#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>

#include "tests/bootstrap/ranks.hpp"
#include "tests/support/skip.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::bootstrap {
namespace {

using namespace std::chrono_literals;

/// A process of rank.cpp.
class Rank {
 public:
  /// A shell runs `command`, which has the program in $0.
  explicit Rank(std::string command) {
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    socket_ = UniqueFd(ends[0]);
    UniqueFd theirs(ends[1]);
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO})
      ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), fd);
    std::array<std::string, 4> words{"/bin/sh", "-c", std::move(command), RANK_PROGRAM};
    const std::array<char*, 5> arguments{words[0].data(), words[1].data(), words[2].data(),
                                         words[3].data()};
    const std::array<char*, 1> no_variables{};
    const int error = ::posix_spawn(&shell_, arguments[0], &actions, nullptr, arguments.data(),
                                    no_variables.data());
    ::posix_spawn_file_actions_destroy(&actions);
    REQUIRE(error == 0);
    theirs.reset();
    name_ = "process " + answer();
  }
  Rank(const Rank&) = delete;
  ~Rank() { end(); }

  void end() {
    socket_.reset();
    if (shell_ > 0) ::waitpid(std::exchange(shell_, 0), nullptr, 0);
  }
  void join(std::string_view job, Mesh::Timeout timeout = test::kPatient) const {
    tell(fmt::format("join {} {}", timeout.count(), job));
  }
  void obey(const std::string& order) const {
    tell(order);
    CHECK(answer() == "done");
  }
  [[nodiscard]] std::string answer() const {
    std::string line;
    for (char next = 0; ::read(socket_.get(), &next, 1) == 1 && next != '\n';) line += next;
    return line;
  }
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  void tell(std::string order) const {
    order += '\n';
    REQUIRE(::send(socket_.get(), order.data(), order.size(), MSG_NOSIGNAL) == std::ssize(order));
  }

  UniqueFd socket_;
  pid_t shell_ = 0;
  std::string name_;
};

constexpr std::string_view kAsChild = R"(exec "$0")";
constexpr std::string_view kAsGrandchild = R"("$0"; exit)";

struct Jobs {
  /// The command that starts a rank of two.
  [[nodiscard]] std::string rank(int rank, std::string_view how = kAsChild) const {
    return fmt::format("export RANK={} WORLD_SIZE=2 MASTER_PORT={} {}; {}", rank, port, more, how);
  }
  void set_inside(const Rank& process, int rank) const {
    process.obey(fmt::format("set RANK {}", rank));
    process.obey("set WORLD_SIZE 2");
    process.obey("set MASTER_PORT " + port);
  }

  std::string port = unique_group();
  std::string more;
};

void expect_met(const Rank& first, const Rank& second) {
  first.join("a");
  second.join("b");
  CHECK(first.answer() == "ab");
  CHECK(second.answer() == "ab");
}

void expect_words(const std::string& answer, std::initializer_list<std::string_view> words) {
  CAPTURE(answer);
  for (const std::string_view word : words) CHECK(answer.find(word) != std::string::npos);
}

/// For a rank 0 and a rank 1 of different jobs, whose other ranks do not come.
void expect_refused(const Rank& first, const Rank& second) {
  first.join("a", 2s);
  second.join("b");
  for (const Rank* rank : {&first, &second})
    expect_words(rank->answer(), {"may belong to two jobs", "JITCCL_JOB"});
}

TEST_CASE_FIXTURE(Jobs, "ranks of two jobs with one port do not pair, whichever come first") {
  SUBCASE("under a script") {}
  SUBCASE("under a torchrun with no folder") { more = "TORCHELASTIC_RUN_ID=none"; }
  const Rank a0(rank(0));
  const Rank a1(rank(1));
  const Rank b0(rank(0));
  const Rank b1(rank(1));
  expect_refused(a0, b1);
}

TEST_CASE_FIXTURE(Jobs, "an orphan and the rank that replaces it are both named") {
  const Rank orphan(rank(0));
  const Rank new0(rank(0));
  const Rank new1(rank(1));
  orphan.join("old");
  new1.join("new");
  // The pause only makes it likely that the set is full before the rival comes.
  std::this_thread::sleep_for(300ms);
  new0.join("new");
  for (const Rank* each : {&orphan, &new0})
    expect_words(each->answer(), {"two ranks claim", orphan.name(), new0.name(), "JITCCL_JOB"});
  expect_words(new1.answer(), {"set-up: "});
}

TEST_CASE_FIXTURE(Jobs, "ranks meet as soon as their rival has ended") {
  Rank stray(rank(0));
  const Rank a0(rank(0));
  const Rank a1(rank(1));
  const std::jthread ending([&] { std::this_thread::sleep_for(300ms), stray.end(); });
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs, "jobs with names of their own share a port") {
  more = "JITCCL_JOB=a";
  const Rank a0(rank(0));
  const Rank a1(rank(1));
  more = "JITCCL_JOB=b";
  const Rank b0(rank(0));
  const Rank b1(rank(1));
  b1.join("y");
  expect_met(a0, a1);
  b0.join("x");
  CHECK(b0.answer() == "xy");
}

TEST_CASE_FIXTURE(Jobs, "a job that has met is no rival of a later one, and never mixes with it") {
  const Rank a0(rank(0));
  const Rank a1(rank(1));
  expect_met(a0, a1);
  const Rank b0(rank(0));
  const Rank b1(rank(1));
  expect_met(a0, a1);
  expect_met(b0, b1);
  expect_refused(a0, b1);
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs, "a rank that came too early can try again") {
  const Rank a0(rank(0));
  const Rank a1(rank(1));
  a0.join("a", test::kBrief);
  expect_words(a0.answer(), {"for rank 1"});
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs, "wrappers and forked children are no rivals") {
  const Rank a0(rank(0, kAsGrandchild));
  const Rank a1(rank(1, kAsGrandchild));
  a0.obey("fork");
  a1.obey("fork");
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs, "a Python that runs another script is no rival") {
  const test::TempDir folder;
  std::filesystem::copy_file(RANK_PROGRAM, folder / "python3");
  const std::string python = fmt::format("exec '{}' -u ", (folder / "python3").native());
  const Rank monitor(rank(0, python + "monitor.py"));
  const Rank a0(rank(0, python + "train.py"));
  const Rank a1(rank(1, python + "train.py"));
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs, "ranks that set their own variables meet, unless another could be meant") {
  const Rank child0{std::string(kAsChild)};
  const Rank far1{std::string(kAsGrandchild)};
  set_inside(child0, 0);
  set_inside(far1, 1);
  SUBCASE("from two terminals") { expect_met(child0, far1); }
  SUBCASE("from two parents") {
    const Rank child1{std::string(kAsChild)};
    set_inside(child1, 1);
    expect_refused(child0, far1);
    expect_met(child0, child1);
  }
  SUBCASE("beside a rank that has come for another job") {
    const Rank other{std::string(kAsChild)};
    Jobs().set_inside(other, 0);
    other.join("c", test::kBrief);
    expect_met(child0, far1);
  }
}

TEST_CASE_FIXTURE(Jobs, "workers that one MPI task starts are a job of their own") {
  const auto worker = [&](int index) {
    return fmt::format(
        R"(export OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0; exec /bin/sh -c '{}' "$0")",
        rank(index, kAsGrandchild));
  };
  const Rank a0(worker(0));
  const Rank a1(worker(1));
  expect_met(a0, a1);
}

TEST_CASE_FIXTURE(Jobs,
                  "ranks in PID namespaces of their own meet" * doctest::test_suite("other user")) {
  constexpr std::string_view kContained = R"(exec /usr/bin/unshare --pid --fork "$0")";
  const Rank a0(rank(0, kContained));
  if (a0.name() != "process 1") {
    test::skip("only root can make a PID namespace");
    return;
  }
  SUBCASE("both") { expect_met(a0, Rank(rank(1, kContained))); }
  SUBCASE("one") { expect_met(a0, Rank(rank(1))); }
}

}  // namespace
}  // namespace jitccl::bootstrap
