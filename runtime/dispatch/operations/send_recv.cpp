#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

constexpr Algorithm kPush = Algorithm::push;
constexpr Algorithm kWrite = Algorithm::write;

constexpr std::array kAlgorithmRows{
    AlgorithmRow{kWrite, 1, "send_recv_write", Work::message, Path::none, Path::direct, any_length,
                 kMaxLinkBlocks, /*has_batch=*/true},
    AlgorithmRow{kPush, 1, "send_recv_push", Work::message, Path::mailbox, Path::none, a_row_each,
                 kMaxLinkBlocks}};
constexpr std::array kSharedRules{
    Rule{8, 8 * kKiB, kPush, 96, 512},
    Rule{8, 32 * kKiB, kPush, 160, 512},
    Rule{2, 1 * kMiB, kPush, 288, 512},
    Rule{8, 64 * kKiB, kPush, 288, 512},
    Rule{4, 512 * kKiB, kPush, 512, 512},
    Rule{8, 256 * kKiB, kPush, 512, 512},
    Rule{8, 1 * kMiB, kWrite, 160, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, kWrite, 256, 512, BufferKind::registered_in_place},
    Rule{8, kAnySize, kWrite, 512, 512},
};

}  // namespace

const Operation kSendRecv{Op::send_recv,
                          "send_recv",
                          kAllDTypes,
                          {},
                          kAlgorithmRows,
                          usual_rules<kWrite, 256 * kKiB, kSharedRules>,
                          {.args_type = "LinkArgs", .has_world = false}};

}  // namespace jitccl
