#include "runtime/base/names.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "runtime/base/dtypes.hpp"

namespace jitccl {
namespace {

// A table has a row for each enumerator, in their order.
constexpr auto kDTypes = [] {
  std::array<Spellings, kDTypeTable.size()> all;
  for (const DTypeFacts& row : kDTypeTable)
    all.at(static_cast<std::size_t>(row.dtype)) = row.spellings;
  return all;
}();
static_assert(std::ranges::is_sorted(kDTypeTable, {}, &DTypeFacts::dtype));
constexpr std::array kReductions{
    Spellings{"sum", "add"},          Spellings{"avg", "average", "mean"},
    Spellings{"max", "maximum"},      Spellings{"min", "minimum"},
    Spellings{"product", "prod"},     Spellings{"bit_and", "band", "and"},
    Spellings{"bit_or", "bor", "or"}, Spellings{"bit_xor", "bxor", "xor"},
    Spellings{"premul_sum"},
};
constexpr std::array kAlgorithms{
    Spellings{"auto", "automatic"},
    Spellings{"push", "ll", "lowlatency", "lowlatencypush"},
    Spellings{"push_two_stage", "push2stage", "push2", "ll2"},
    Spellings{"one_stage", "1stage", "oneshot"},
    Spellings{"two_stage", "2stage", "twoshot"},
    Spellings{"write", "writemode"},
    Spellings{"fused"},
    Spellings{"unfused", "plain"},
    Spellings{"read_push"},
    Spellings{"pull_two_stage"},
};
constexpr std::array kLayouts{Spellings{"nk", "nxk"}, Spellings{"kn", "kxn"}};
constexpr std::array kActivationNames{
    Spellings{"none", "identity"},
    Spellings{"gelu"},
    Spellings{"gelu_tanh", "gelunew", "gelupytorchtanh"},
    Spellings{"silu", "swish"},
};
constexpr std::array kTransports{
    Spellings{"auto", "automatic"},
    Spellings{"ipc"},
    Spellings{"vmm"},
    Spellings{"nvshmem"},
};

template <class Enum>
std::size_t row_of(Enum value, std::size_t rows, std::string_view what) {
  const auto row = static_cast<std::size_t>(value);
  if (row < rows) return row;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{} is no {}", static_cast<int>(value), what));
}

template <class Enum, std::size_t N>
Enum parse(const std::array<Spellings, N>& table, std::string_view text, std::string_view what) {
  const std::string wanted = text::fold(text);
  const auto matches = [&](std::string_view word) {
    return !word.empty() && text::fold(word) == wanted;
  };
  std::array<std::string_view, N> valid;
  for (std::size_t row = 0; row < N; ++row) {
    if (std::ranges::any_of(table[row], matches)) return static_cast<Enum>(row);
    valid[row] = table[row][0];
  }
  throw Error(ErrorCode::invalid_argument, fmt::format("unknown {} '{:.80}'. Valid values: {}",
                                                       what, text, fmt::join(valid, ", ")));
}

}  // namespace

const DTypeFacts& facts_of(DType dtype) {
  return kDTypeTable[row_of(dtype, kDTypeTable.size(), "dtype")];
}
std::size_t size_of(DType dtype) { return facts_of(dtype).bytes; }

std::string_view name(DType dtype) { return kDTypes[row_of(dtype, kDTypes.size(), "dtype")][0]; }
std::string_view name(ReduceOp reduce) {
  return kReductions[row_of(reduce, kReductions.size(), "reduction")][0];
}
std::string_view name(Algorithm algorithm) {
  return kAlgorithms[row_of(algorithm, kAlgorithms.size(), "algorithm")][0];
}
std::string_view name(WeightLayout layout) {
  return kLayouts[row_of(layout, kLayouts.size(), "layout")][0];
}
std::string_view name(Activation activation) {
  return kActivationNames[row_of(activation, kActivationNames.size(), "activation")][0];
}
std::string_view name(Transport transport) {
  return kTransports[row_of(transport, kTransports.size(), "transport")][0];
}

DType parse_dtype(std::string_view text) { return parse<DType>(kDTypes, text, "dtype"); }
ReduceOp parse_reduce(std::string_view text) {
  return parse<ReduceOp>(kReductions, text, "reduction");
}
Algorithm parse_algorithm(std::string_view text) {
  return parse<Algorithm>(kAlgorithms, text, "algorithm");
}
WeightLayout parse_layout(std::string_view text) {
  return parse<WeightLayout>(kLayouts, text, "layout");
}
Activation parse_activation(std::string_view text) {
  return parse<Activation>(kActivationNames, text, "activation");
}
Transport parse_transport(std::string_view text) {
  return parse<Transport>(kTransports, text, "transport");
}

}  // namespace jitccl
