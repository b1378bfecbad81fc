#pragma once

// The one table of dtypes, and what follows from it.

#include <algorithm>
#include <array>
#include <jitccl/types.hpp>
#include <string_view>

#include "jit/target.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// An enumerator's name, then its other spellings.
using Spellings = std::array<std::string_view, 6>;

struct DTypeFacts {
  enum Kind { real, integer, fp8, boolean };

  DType dtype;
  std::size_t bytes;
  Kind kind;
  bool is_usual;  ///< Users' code can take it, and `jitccl warm` covers it without being asked.
  Spellings spellings;
};

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wmissing-field-initializers"
inline constexpr std::array kDTypeTable{
    DTypeFacts{DType::f32, 4, DTypeFacts::real, true, {"f32", "fp32", "float32", "float"}},
    DTypeFacts{DType::f16, 2, DTypeFacts::real, true, {"f16", "fp16", "float16", "half"}},
    DTypeFacts{DType::bf16, 2, DTypeFacts::real, true, {"bf16", "bfloat16"}},
    DTypeFacts{DType::i32, 4, DTypeFacts::integer, true, {"i32", "int32", "int", "s32"}},
    DTypeFacts{DType::f8_e4m3,
               1,
               DTypeFacts::fp8,
               false,
               {"f8_e4m3", "fp8", "e4m3", "fp8e4m3", "float8e4m3fn", "f8"}},
    DTypeFacts{
        DType::f8_e5m2, 1, DTypeFacts::fp8, false, {"f8_e5m2", "e5m2", "fp8e5m2", "float8e5m2"}},
    DTypeFacts{DType::i8, 1, DTypeFacts::integer, false, {"i8", "int8"}},
    DTypeFacts{DType::u8, 1, DTypeFacts::integer, false, {"u8", "uint8", "byte"}},
    DTypeFacts{DType::i16, 2, DTypeFacts::integer, false, {"i16", "int16"}},
    DTypeFacts{DType::i64, 8, DTypeFacts::integer, false, {"i64", "int64"}},
    DTypeFacts{DType::f64, 8, DTypeFacts::real, false, {"f64", "fp64", "float64", "double"}},
    DTypeFacts{DType::u16, 2, DTypeFacts::integer, false, {"u16", "uint16"}},
    DTypeFacts{DType::u32, 4, DTypeFacts::integer, false, {"u32", "uint32"}},
    DTypeFacts{DType::u64, 8, DTypeFacts::integer, false, {"u64", "uint64"}},
    DTypeFacts{DType::boolean, 1, DTypeFacts::boolean, false, {"boolean", "bool"}},
};
#pragma GCC diagnostic pop

/// Throws Error{invalid_argument} for a number that is no dtype.
const DTypeFacts& facts_of(DType dtype);

/// The dtypes whose rows pass a test.
template <auto Test>
inline constexpr auto kDTypesThat = [] {
  std::array<DType, std::ranges::count_if(kDTypeTable, Test)> chosen{};
  std::size_t count = 0;
  for (const DTypeFacts& row : kDTypeTable) {
    if (Test(row)) chosen.at(count++) = row.dtype;
  }
  return chosen;
}();

constexpr bool is_any(const DTypeFacts& /*row*/) { return true; }
constexpr bool is_reducible(const DTypeFacts& row) { return row.kind != DTypeFacts::fp8; }
constexpr bool is_usual(const DTypeFacts& row) { return row.is_usual; }
constexpr bool is_usual_real(const DTypeFacts& row) {
  return row.is_usual && row.kind == DTypeFacts::real;
}
inline constexpr auto kAllDTypes = kDTypesThat<is_any>;
inline constexpr auto kReducibleDTypes = kDTypesThat<is_reducible>;
inline constexpr auto kUsualDTypes = kDTypesThat<is_usual>;
/// These are computed with in fp32.
inline constexpr auto kFloatDTypes = kDTypesThat<is_usual_real>;

constexpr bool is_bitwise(ReduceOp reduce) {
  return reduce == ReduceOp::bit_and || reduce == ReduceOp::bit_or || reduce == ReduceOp::bit_xor;
}

/// Whether the reduction means anything for the dtype.
inline bool is_defined(ReduceOp reduce, DType dtype) {
  const DTypeFacts::Kind kind = facts_of(dtype).kind;
  if (reduce == ReduceOp::premul_sum) return kind == DTypeFacts::real;
  if (reduce == ReduceOp::avg) return kind != DTypeFacts::boolean;
  return !is_bitwise(reduce) || kind != DTypeFacts::real;
}

/// An output of a call, with the byte that makes it implausible on this family.
inline Poison poison_of(jit::Family family, const void* data, std::size_t bytes, DType dtype) {
  // All ones is a NaN of every floating-point type but FNUZ, which has only one.
  const bool is_fnuz = facts_of(dtype).kind == DTypeFacts::fp8 && has_fnuz(family);
  return {const_cast<void*>(data), data != nullptr ? bytes : 0, is_fnuz ? u8{0x80} : u8{0xFF}};
}

}  // namespace jitccl
