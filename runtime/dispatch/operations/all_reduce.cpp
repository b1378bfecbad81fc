#include <algorithm>

#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

/// A call uses the mailbox twice, and each rank's slice is whole groups of rows.
std::size_t mailed_slices(const Room& room) {
  return room.mailbox_rows / kRowGroup / 2 * kRowGroup * room.world;
}

std::size_t staged_and_mailed_slices(const Room& room) {
  const std::size_t unit = kRowGroup * room.world;
  return std::min(mailed_slices(room), room.staging / unit * unit);
}

std::size_t published_stripes(const Room& room) {
  return std::min(room.outbox_rows * room.world, room.staging);
}

constexpr std::array kAlgorithmRows{
    AlgorithmRow{one_stage, 1, "all_reduce_one_stage", Work::message, Path::direct_unless_in_place,
                 Path::none, any_length, kMaxBlocks, false, /*has_long_pieces=*/true},
    AlgorithmRow{two_stage, 2, "all_reduce_two_stage", Work::slice, Path::direct, Path::direct,
                 any_length},
    AlgorithmRow{Algorithm::write, 2, "all_reduce_write", Work::slice, Path::staging, Path::direct,
                 any_length},
    AlgorithmRow{push, 1, "all_reduce_push", Work::message},
    AlgorithmRow{push_two_stage, 2, "all_reduce_push_two_stage", Work::message, Path::mailbox,
                 Path::none, mailed_slices},
    AlgorithmRow{read_push, 2, "all_reduce_read_push", Work::message, Path::direct, Path::mailbox,
                 staged_and_mailed_slices},
    AlgorithmRow{pull_two_stage, 2, "all_reduce_pull_two_stage", Work::message, Path::direct,
                 Path::outbox, published_stripes, kMaxOutboxBlocks},
};

// Rule{up to this many ranks, up to this size, algorithm, threads, most blocks, buffers needed}
constexpr std::array kNvidiaRules{
    Rule{2, 1 * kMiB, push, 512, 36},
    Rule{2, kAnySize, one_stage, 512, 36, BufferKind::registered},
    Rule{2, kAnySize, two_stage, 512, 36, BufferKind::registered_in_place},
    Rule{2, kAnySize, one_stage, 512, 36},
    Rule{4, 512 * kKiB, push, 512, 36},
    Rule{8, 256 * kKiB, push, 512, 36},
    Rule{8, 1 * kMiB, push_two_stage, 512, 36},
    Rule{8, kAnySize, two_stage, 512, 36},
};
// 160 and 288 threads leave a wave without data when a power of two fills the grid.
constexpr std::array kSharedNvidiaRules{
    Rule{2, 64 * kKiB, push, 128, 512},
    Rule{2, 128 * kKiB, push, 160, 512},
    Rule{2, 512 * kKiB, push, 288, 512},
    Rule{2, 4 * kMiB, one_stage, 512, 512, BufferKind::registered},
    Rule{2, 1 * kMiB, push, 512, 512},
    Rule{2, kAnySize, two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{2, 4 * kMiB, push, 512, 512},
    Rule{2, kAnySize, one_stage, 512, 512},
    Rule{8, 16 * kKiB, push, 128, 512},
    Rule{4, 128 * kKiB, push, 160, 512},
    Rule{8, 64 * kKiB, push_two_stage, 256, 512},
    Rule{4, 256 * kKiB, pull_two_stage, 288, 512, BufferKind::registered_in_place},
    Rule{4, 2 * kMiB, pull_two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{8, 256 * kKiB, pull_two_stage, 384, 512, BufferKind::registered_in_place},
    Rule{8, 512 * kKiB, pull_two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{8, 1 * kMiB, pull_two_stage, 384, 512, BufferKind::registered_in_place},
    Rule{8, 2 * kMiB, pull_two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{4, kAnySize, two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{8, 4 * kMiB, two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{8, 16 * kMiB, two_stage, 384, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, two_stage, 256, 512, BufferKind::registered_in_place},
    Rule{4, 1 * kMiB, push_two_stage, 512, 512},
    Rule{8, 512 * kKiB, push_two_stage, 512, 512},
    Rule{8, 2 * kMiB, pull_two_stage, 512, 512},
    Rule{4, kAnySize, one_stage, 512, 512},
    Rule{8, kAnySize, two_stage, 512, 512},
};
constexpr std::array kCdnaRules{
    Rule{4, 160 * kKiB - 1, one_stage, 512, 80},
    Rule{8, 80 * kKiB - 1, one_stage, 512, 80},
    Rule{2, kAnySize, one_stage, 512, 80, BufferKind::registered},
    Rule{2, kAnySize, two_stage, 512, 80, BufferKind::registered_in_place},
    Rule{2, kAnySize, one_stage, 512, 80},
    Rule{7, kAnySize, two_stage, 512, 80},
    Rule{8, 4 * kMiB, two_stage, 512, 80},
    Rule{8, kAnySize, Algorithm::write, 512, 80},
};
constexpr std::array kGfx1250Rules{
    Rule{8, 64 * kKiB - 1, push, 512, 512},
    Rule{4, 4 * kMiB, push, 256, 512},
    Rule{2, kAnySize, one_stage, 256, 512, BufferKind::registered},
    Rule{2, kAnySize, two_stage, 256, 512, BufferKind::registered_in_place},
    Rule{2, kAnySize, one_stage, 256, 512},
    Rule{8, 1 * kMiB, push_two_stage, 256, 512},
    Rule{8, kAnySize, two_stage, 256, 512},
};

// A second trip costs about as much as 64 KiB on a link. Beyond two ranks, a plain push sends
// W - 1 - 2 (W - 1) / W times the message more than two stages do.
constexpr std::array kPcieRules{on_pcie(2, 1 * kMiB, push), on_pcie(4, 32 * kKiB, push),
                                on_pcie(8, 8 * kKiB, push), on_pcie(8, 1 * kMiB, push_two_stage),
                                on_pcie(8, kAnySize, Algorithm::write)};

RuleTable rules(const Topology& topology) {
  static constexpr FamilyRules kNvidia{
      {kNvidiaRules, "vLLM's, FlashInfer's and MSCCL++'s published thresholds"},
      kSharedNvidiaRules};
  static constexpr FamilyRules kCdna{{kCdnaRules, "AITER's published thresholds"}};
  static constexpr jit::ByFamily<FamilyRules> kAll{
      kNvidia, kNvidia, kCdna, kCdna,
      FamilyRules{{kGfx1250Rules, "AITER's and MSCCL++'s published thresholds"}}};
  return kAll[topology.family].table_for(topology, kPcieRules);
}

}  // namespace

const Operation kAllReduce{Op::all_reduce,
                           "all_reduce",
                           kReducibleDTypes,
                           kReductions,
                           kAlgorithmRows,
                           rules,
                           {.has_dtype = true, .has_reduction = true, .finishes_for_peers = true}};

}  // namespace jitccl
