#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kAlgorithmRows{
    AlgorithmRow{one_stage, 1, "reduce_scatter_one_stage", Work::slice, Path::direct, Path::none,
                 any_length_for_each_rank},
    AlgorithmRow{push, 1, "reduce_scatter_push", Work::message}};
constexpr std::array kSharedRules{
    Rule{8, 64 * kKiB, push, 288, 512},     Rule{2, 1 * kMiB, push, 512, 512},
    Rule{4, 512 * kKiB, push, 512, 512},    Rule{8, 256 * kKiB, push, 512, 512},
    Rule{8, kAnySize, one_stage, 512, 512},
};

}  // namespace

const Operation kReduceScatter{Op::reduce_scatter,
                               "reduce_scatter",
                               kReducibleDTypes,
                               kReductions,
                               kAlgorithmRows,
                               usual_rules<one_stage, 1 * kMiB, kSharedRules, kAnySize>,
                               {.has_dtype = true, .has_reduction = true}};

}  // namespace jitccl
