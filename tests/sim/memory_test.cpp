// Litmus tests of the simulator's memory: what it must show, and what it must never show.

#include "tests/sim/rig.hpp"

namespace jitccl::test {
namespace {

using Outcomes = std::set<u64>;

/// The options of the kernels, as bits.
constexpr u64 kFirst = 1;
constexpr u64 kSecond = 2;
constexpr u64 kBoth = kFirst | kSecond;

constexpr std::string_view kSource = R"(
#define RESULT (args.words + 0)
#define DATA (args.words + 2)
#define FLAG (args.words + 4)
#define FIRST (args.option & 1)
#define SECOND (args.option & 2)

inline void await(const u64* flag) { while (load_relaxed(flag) == 0) pause(); }

KERNEL(message) {
  if (args.device == 0) {
    store(DATA, u64{1});
    if (FIRST) fence_release();
    store_relaxed(FLAG, 1);
    return;
  }
  while ((SECOND ? load_acquire(FLAG) : load_relaxed(FLAG)) == 0) pause();
  store(RESULT, load(DATA));
}

KERNEL(message_for_a_block) {
  if (args.device == 0) {
    if (thread_index() == 1) store(DATA, u64{1});
    if (FIRST) block_sync();
    if (thread_index() != 0) return;
    fence_release();
    store_relaxed(FLAG, 1);
    return;
  }
  if (thread_index() == 0) {
    await(FLAG);
    fence_acquire();
  }
  SECOND ? block_sync() : await(FLAG);
  if (thread_index() == 1) store(RESULT, load(DATA));
}

KERNEL(local_message) {
  if (args.device + block_index() == 0) {
    store(DATA, u64{1});
    local_fence();
    store_relaxed(FLAG, 1);
    return;
  }
  await(FLAG);
  fence_acquire();
  store(RESULT, load(DATA));
}

KERNEL(relaxed_pair) {
  if (args.device == 0) {
    store_relaxed(DATA, 1);
    store_relaxed(FLAG, 1);
    return;
  }
  await(FLAG);
  store(RESULT, load_relaxed(DATA));
}

KERNEL(one_address) {
  if (args.device == 0) {
    for (u64 value = 1; value <= 20; ++value) store_relaxed(DATA, value);
    return;
  }
  for (u64 last = 0; last != 20; pause()) {
    const u64 value = load_relaxed(DATA);
    if (value < last) store(RESULT, u64{1});
    last = value;
  }
}

KERNEL(tearing) {
  Pack* const pack = reinterpret_cast<Pack*>(DATA);
  if (args.device == 0) {
    FIRST ? store_relaxed(pack, Pack{{1, 1, 1, 1}}) : store_relaxed(DATA, 0x100000001);
    return;
  }
  Pack seen;
  while (seen = load_relaxed(pack), (seen.word[0] | seen.word[1]) == 0) pause();
  store(RESULT, u64{seen.word[0] + seen.word[1]});
}

KERNEL(stray) { store(reinterpret_cast<u64*>(reinterpret_cast<u8*>(args.words) + args.option), u64{1}); }

KERNEL(sharing) {
  JITCCL_SHARED u32 values[64];
  const u32 name = (args.device * block_count() + block_index()) * 64 + thread_index();
  if (FIRST) values[thread_index()] = name;
  load(DATA);
  if (SECOND) block_sync();
  store(args.words + name, u64{values[63 - thread_index()]});
}
)";

}  // namespace

TEST_SUITE_BEGIN("model");

TEST_CASE("a message arrives with its flag only under both a release and an acquire") {
  Rig rig(kSource);
  CHECK(rig.outcomes("message", kBoth, {}) == Outcomes{1});
  for (const u64 fences : {u64{0}, kFirst, kSecond}) {
    CAPTURE(fences);
    CHECK(rig.outcomes("message", fences, {}) == Outcomes{0, 1});
  }
}

TEST_CASE("a release or an acquire covers another thread only across a block barrier") {
  Rig rig(kSource);
  CHECK(rig.outcomes("message_for_a_block", kBoth, {.threads = 2}) == Outcomes{1});
  CHECK(rig.outcomes("message_for_a_block", kFirst, {.threads = 2}) == Outcomes{0, 1});
  CHECK(rig.outcomes("message_for_a_block", kSecond, {.threads = 2}) == Outcomes{0, 1});
}

TEST_CASE("a local fence reaches another block, but not another device") {
  Rig rig(kSource);
  CHECK(rig.outcomes("local_message", 0, {.devices = 1, .blocks = 2}) == Outcomes{1});
  CHECK(rig.outcomes("local_message", 0, {}) == Outcomes{0, 1});
}

TEST_CASE("relaxed stores overtake each other, but not at one address") {
  Rig rig(kSource);
  CHECK(rig.outcomes("relaxed_pair", 0, {}) == Outcomes{0, 1});
  CHECK(rig.outcomes("one_address", 0, {}) == Outcomes{0});
}

TEST_CASE("a relaxed pack may arrive word by word, and a 64-bit word may not") {
  Rig rig(kSource);
  CHECK(rig.outcomes("tearing", kFirst, {}) == Outcomes{1, 2});
  CHECK(rig.outcomes("tearing", 0, {}) == Outcomes{2});
}

TEST_CASE("an access outside a buffer, or a misaligned one, is reported with its place") {
  const Rig::Shape shape{.devices = 1, .words = 8};
  CHECK(Rig(kSource).run("stray", 56, shape)[7] == 1);

  const Error beyond = Rig(kSource).failure("stray", 64, shape);
  INFO(beyond.what());
  CHECK(beyond.code() == ErrorCode::device);
  CHECK(mentions(beyond, "device 0, stray, block 0, thread 0: the store of 8 bytes at rig.cuh:"));
  CHECK(mentions(beyond, "outside every buffer: offset 64 of a buffer of the call (64 bytes)"));
  CHECK(mentions(Rig(kSource).failure("stray", 4, shape), "misaligned"));
}

TEST_CASE("each block has shared memory of its own, which starts as junk and needs a barrier") {
  Rig rig(kSource);
  const Rig::Shape shape{.blocks = 4, .threads = 64};
  std::vector<u64> mirrored(Rig::kWords);
  for (std::size_t i = 0; i < mirrored.size(); ++i) mirrored[i] = i ^ 63;
  for (int run = 0; run < 20; ++run) CHECK(rig.run("sharing", kBoth, shape) == mirrored);
  CHECK(rig.run("sharing", kFirst, shape) != mirrored);
  CHECK(rig.run("sharing", kSecond, shape) == std::vector<u64>(Rig::kWords, 0xFFFF'FFFF));
}

TEST_SUITE_END();

}  // namespace jitccl::test
