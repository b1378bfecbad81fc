#include "runtime/dispatch/custom/binding.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <jitccl/error.hpp>
#include <utility>

#include "runtime/base/dtypes.hpp"
#include "runtime/base/fingerprint.hpp"
#include "runtime/dispatch/arguments.hpp"

namespace jitccl::custom {
namespace {

static_assert(Epilogue::kMaxArguments == kMaxSlots);

template <class Integer>
bool fits(Integer number, const Type& type) {
  const std::size_t spare_bits = 64 - (type.kind == Type::truth ? 1 : 8 * type.bytes);
  if (type.kind == Type::signed_integer) {
    return std::cmp_greater_equal(number, INT64_MIN >> spare_bits) &&
           std::cmp_less_equal(number, INT64_MAX >> spare_bits);
  }
  return std::cmp_greater_equal(number, 0) && std::cmp_less_equal(number, UINT64_MAX >> spare_bits);
}

/// Makes a slot of whatever the caller passed for one parameter.
struct Conversion {
  Slot operator()(TensorRef tensor) const {
    if (parameter.kind == Parameter::scalar) refuse("is a tensor, but must be a number");
    if (tensor.count == 0) return {};
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    if (tensor.count > kMaxCount) refuse("is above the limit of 2^40 elements");
    if (address == 0) refuse("is a null pointer");
    if (address % element_bytes != 0) refuse("is not aligned to its elements");
    return {tensor.data, tensor.count};
  }

  template <class Number>
  Slot operator()(Number number) const {
    if (parameter.kind != Parameter::scalar) refuse("is a number, but must be a TensorRef");
    if (parameter.type->kind == Type::real) {
      const auto value = static_cast<float>(number);
      if (std::isinf(value) && !std::isinf(number)) refuse_range(number);
      return {nullptr, std::bit_cast<u32>(value)};
    }
    if constexpr (std::floating_point<Number>) {
      refuse("is a floating-point number, but must be an integer");
    } else {
      if (!fits(number, *parameter.type)) refuse_range(number);
      return {nullptr, static_cast<u64>(number)};
    }
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    refuse_argument(code, index, problem);
  }
  [[noreturn]] void refuse_range(auto number) const {
    refuse(fmt::format("is {}, which does not fit", number));
  }

  const Code& code;
  std::size_t index;
  const Parameter& parameter;
  std::size_t element_bytes;
};

[[noreturn]] void refuse_count(const Code& code, std::size_t given) {
  std::vector<std::string_view> list;
  list.reserve(code.parameters.size());
  for (const Parameter& parameter : code.parameters) {
    list.push_back(parameter.declaration);
  }
  const std::size_t wanted = code.parameters.size();
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{} takes {} argument{} ({}), but was given {}", code.describe(), wanted,
                          wanted == 1 ? "" : "s", fmt::join(list, ", "), given));
}

}  // namespace

void refuse_argument(const Code& code, std::size_t index, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("argument {} ({}) of {} {}", index + 1,
                          code.parameters[index].declaration, code.describe(), problem));
}

Binding::Binding(const Code& code, std::span<const Argument> arguments, DType dtype) {
  if (arguments.size() != code.parameters.size()) refuse_count(code, arguments.size());
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Parameter& parameter = code.parameters[index];
    const std::size_t bytes = parameter.type->bytes != 0 ? parameter.type->bytes : size_of(dtype);
    const Slot slot =
        std::visit(Conversion{code, index, parameter, bytes}, Access::value(arguments[index]));
    slots.of[index] = slot;
    if (parameter.kind == Parameter::scalar) {
      scalars = fingerprint({scalars, slot.value});
    } else {
      shape = fingerprint({shape, slot.value});
      extents[index] = {slot.data, slot.value * bytes};
    }
  }
}

void Binding::add_buffers(const Code& code, Extent input, Extent output) {
  for (std::size_t index = 0; index < code.parameters.size(); ++index) {
    const auto [data, bytes] = extents[index];
    // Element i of the output is written only after the epilogue has run for it.
    const bool is_output = data == output.data && bytes == output.bytes;
    if (output.bytes != 0 && !is_output && overlap(data, bytes, output.data, output.bytes)) {
      refuse_argument(code, index, "overlaps the output, but is not the output itself");
    }
  }
  extents[kMaxSlots] = input;
  extents[kMaxSlots + 1] = output;
}

}  // namespace jitccl::custom
