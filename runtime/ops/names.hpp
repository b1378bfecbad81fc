#pragma once

// The public enumerations as text. Parsing accepts the usual spellings, and throws
// Error{invalid_argument} with the valid values.

#include <jitccl/types.hpp>
#include <string_view>

namespace jitccl {

std::string_view name(DType dtype);
std::string_view name(ReduceOp reduce);
std::string_view name(Algorithm algorithm);
std::string_view name(Transport transport);

DType parse_dtype(std::string_view text);
ReduceOp parse_reduce(std::string_view text);
Algorithm parse_algorithm(std::string_view text);
Transport parse_transport(std::string_view text);

}  // namespace jitccl
