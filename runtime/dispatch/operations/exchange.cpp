// All-gather and all-to-all, which differ only in what each peer is sent.

#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

constexpr Algorithm kPush = Algorithm::push;
constexpr Algorithm kWrite = Algorithm::write;

constexpr std::array kGatherRows{AlgorithmRow{kWrite, 1, "exchange_write", Work::message,
                                              Path::none, Path::direct, any_length_for_each_rank},
                                 AlgorithmRow{kPush, 1, "exchange_push", Work::copy_per_rank}};
constexpr std::array kSharedGatherRules{
    Rule{2, 128 * kKiB, kPush, 288, 512},
    Rule{2, 512 * kKiB, kPush, 512, 512},
    Rule{4, 32 * kKiB, kPush, 288, 512},
    Rule{4, 256 * kKiB, kPush, 512, 512},
    Rule{8, 8 * kKiB, kPush, 288, 512},
    Rule{8, 64 * kKiB, kPush, 512, 512},
    Rule{8, kAnySize, kWrite, 384, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, kWrite, 512, 512},
};

constexpr std::array kAllToAllRows{
    AlgorithmRow{kWrite, 1, "exchange_write", Work::slice, Path::none, Path::direct_unless_in_place,
                 any_length_for_each_rank},
    AlgorithmRow{kPush, 1, "exchange_push", Work::message}};
constexpr std::array kSharedAllToAllRules{
    Rule{8, 8 * kKiB, kPush, 160, 512},
    Rule{2, 128 * kKiB, kPush, 160, 512},
    Rule{2, 256 * kKiB, kPush, 288, 512},
    Rule{8, 64 * kKiB, kPush, 288, 512},
    Rule{4, 1 * kMiB, kPush, 512, 512},
    Rule{8, 512 * kKiB, kPush, 512, 512},
    Rule{2, kAnySize, kWrite, 384, 512, BufferKind::registered_in_place},
    Rule{7, kAnySize, kWrite, 288, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, kWrite, 512, 512},
};

}  // namespace

const Operation kAllGather{Op::all_gather,
                           "all_gather",
                           kAllDTypes,
                           {},
                           kGatherRows,
                           usual_rules<kWrite, 256 * kKiB, kSharedGatherRules>,
                           {.pattern = "AllGather"}};
const Operation kAllToAll{Op::all_to_all,
                          "all_to_all",
                          kAllDTypes,
                          {},
                          kAllToAllRows,
                          usual_rules<kWrite, 1 * kMiB, kSharedAllToAllRules>,
                          {.pattern = "AllToAll"}};

}  // namespace jitccl
