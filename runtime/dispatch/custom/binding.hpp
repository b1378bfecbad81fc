#pragma once

#include <jitccl/custom.hpp>

#include "runtime/device/device.hpp"
#include "runtime/dispatch/custom/code.hpp"
#include "templates/custom_abi.cuh"

namespace jitccl::custom {

/// The library's way in to the public handles.
struct Access {
  /// Null if the handle has no code.
  template <class Self>
  static CodeRef code(const CustomCode<Self>& handle) {
    return {handle.code_};
  }
  template <class Self>
  static std::span<const Argument> arguments(const CustomCode<Self>& handle) {
    return {handle.arguments_.data(), handle.count_};
  }
  template <class Self>
  static Self handle(const CodeRef& code) {
    Self made;
    made.code_ = code;
    return made;
  }
  static const auto& value(const Argument& argument) { return argument.value_; }
};

/// A call's arguments, checked against the code's parameters and laid out for the device.
struct Binding {
  /// Throws Error{invalid_argument}, naming the argument.
  Binding(const Code& code, std::span<const Argument> arguments, DType dtype);

  /// Adds those of the collective that an epilogue ends. Throws if it would overwrite a tensor.
  void add_buffers(const Code& code, Extent input, Extent output);

  Slots slots{};
  std::array<Extent, kMaxSlots + 2> extents{};  ///< By parameter, then the added buffers.
  u64 shape = 0;                                ///< A fingerprint of the tensors' lengths.
  u64 scalars = 0;                              ///< A fingerprint of the scalars' values.
};

[[noreturn]] void refuse_argument(const Code& code, std::size_t index, std::string_view problem);

}  // namespace jitccl::custom
