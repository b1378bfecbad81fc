#pragma once

#include <array>
#include <jitccl/types.hpp>
#include <span>

#include "jit/target.hpp"
#include "templates/abi.cuh"

namespace jitccl {

inline constexpr std::array kAllDTypes{DType::f32,     DType::f16,     DType::bf16, DType::i32,
                                       DType::f8_e4m3, DType::f8_e5m2, DType::i8,   DType::u8,
                                       DType::i16,     DType::i64,     DType::f64};
inline constexpr std::span kReducibleDTypes = std::span(kAllDTypes).first<4>();
inline constexpr std::span kFloatDTypes = std::span(kAllDTypes).first<3>();

/// An output of a call, with the byte that makes it implausible on this family.
inline Poison poison_of(jit::Family family, const void* data, std::size_t bytes, DType dtype) {
  // All ones is a NaN of every floating-point type but FNUZ, which has only one.
  const bool is_fnuz =
      family == jit::Family::gfx942 && (dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2);
  return {const_cast<void*>(data), data != nullptr ? bytes : 0, is_fnuz ? u8{0x80} : u8{0xFF}};
}

}  // namespace jitccl
