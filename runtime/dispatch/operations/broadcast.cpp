#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kAlgorithmRows{
    AlgorithmRow{push, 1, "broadcast_push", Work::message},
    AlgorithmRow{two_stage, 2, "broadcast_two_stage", Work::slice_of_a_peer, Path::direct,
                 Path::direct, any_length, kMaxBlocks, false, /*has_long_pieces=*/true}};
constexpr std::array kSharedRules{
    Rule{8, 16 * kKiB, push, 96, 512},
    Rule{8, 128 * kKiB, push, 288, 512},
    Rule{4, 1 * kMiB, push, 384, 512},
    Rule{8, 256 * kKiB, push, 384, 512},
    Rule{8, kAnySize, two_stage, 256, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, two_stage, 512, 512},
};

}  // namespace

const Operation kBroadcast{Op::broadcast,
                           "broadcast",
                           kAllDTypes,
                           {},
                           kAlgorithmRows,
                           usual_rules<two_stage, 256 * kKiB, kSharedRules, 16 * kKiB>,
                           {}};

}  // namespace jitccl
