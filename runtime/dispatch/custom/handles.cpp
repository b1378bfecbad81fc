#include <fmt/core.h>

#include <algorithm>
#include <jitccl/custom.hpp>
#include <jitccl/error.hpp>

#include "runtime/dispatch/custom/code.hpp"

namespace jitccl {
namespace {

template <class Self>
constexpr custom::Role kRole =
    std::same_as<Self, Epilogue> ? custom::Role::epilogue : custom::Role::kernel;

[[noreturn]] void refuse_empty(custom::Role role) {
  throw Error(ErrorCode::invalid_argument, fmt::format("this {} has no code", name(role)));
}

}  // namespace

template <class Self>
CustomCode<Self>::CustomCode(std::string_view text, CodeOrigin origin)
    : code_(custom::make_code(
          kRole<Self>, text,
          // The bound keeps the sums of line numbers from overflowing.
          {std::string(origin.file), std::clamp(origin.line, 1, 1 << 30), jit::Origin::stated})) {}

template <class Self>
CustomCode<Self>::CustomCode(std::string_view text, std::source_location call, bool call_is_at_end)
    : code_(custom::make_code(kRole<Self>, text,
                              {call.file_name(), static_cast<int>(call.line()),
                               call_is_at_end ? jit::Origin::call_end : jit::Origin::call_start})) {
}

template <class Self>
Self CustomCode<Self>::from_file(const std::filesystem::path& file) {
  Self handle;
  handle.code_ = custom::read_code(kRole<Self>, file);
  return handle;
}

template <class Self>
Self CustomCode<Self>::bind(std::span<const Argument> arguments) const {
  if (!code_) refuse_empty(kRole<Self>);
  if (arguments.size() > kMaxArguments) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} was given {} arguments; the limit is {}", code_->describe(),
                            arguments.size(), kMaxArguments));
  }
  Self bound;
  bound.code_ = code_;
  bound.count_ = arguments.size();
  std::ranges::copy(arguments, bound.arguments_.begin());
  return bound;
}

template class CustomCode<Epilogue>;
template class CustomCode<CustomKernel>;

CustomKernel CustomKernel::with(std::string_view constant, int value) const {
  if (!code_) refuse_empty(custom::Role::kernel);
  CustomKernel changed = *this;
  changed.code_ = custom::with_constant(*code_, constant, value);
  return changed;
}

}  // namespace jitccl
