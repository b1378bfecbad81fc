#pragma once

// The public enumerations as text. Parsing accepts the usual spellings, and throws
// Error{invalid_argument} with the valid values.

#include <array>
#include <jitccl/gemm.hpp>
#include <jitccl/types.hpp>
#include <string_view>

namespace jitccl {

inline constexpr std::array kActivations{Activation::none, Activation::gelu, Activation::gelu_tanh,
                                         Activation::silu};

std::string_view name(DType dtype);
std::string_view name(ReduceOp reduce);
std::string_view name(Algorithm algorithm);
std::string_view name(Transport transport);
std::string_view name(WeightLayout layout);
std::string_view name(Activation activation);

DType parse_dtype(std::string_view text);
ReduceOp parse_reduce(std::string_view text);
Algorithm parse_algorithm(std::string_view text);
Transport parse_transport(std::string_view text);
WeightLayout parse_layout(std::string_view text);
Activation parse_activation(std::string_view text);

}  // namespace jitccl
